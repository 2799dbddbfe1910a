"""Metrics, and the probes that the acceptor cannot see: under TLS, or on a reused connection."""

import asyncio
import os

import prometheus_client
from fastapi import APIRouter, Request, Response
from prometheus_client import multiprocess

from galley.server.http.acceptor import passes
from galley.server.http.replies import json_reply, route_path
from galley.server.http.state import state_of

router = APIRouter(tags=["Operations"])

METRICS_TYPE = "text/plain; version=0.0.4"


@router.get("/health/live", description="Passes from the moment the port opens until a failure.")
@router.get("/health/ready", description="Passes after a warm-up, until a failure or a drain.")
@router.get("/health", description="The same as /health/ready.")
@router.get("/ping", description="The same, under SageMaker's name.")
@router.post("/ping", include_in_schema=False)
async def probe(request: Request) -> Response:
    status = state_of(request).status
    return json_reply(
        {"status": status}, status=200 if passes(route_path(request.scope), status) else 503
    )


@router.get("/metrics", response_class=Response)
async def metrics() -> Response:
    return Response(await asyncio.to_thread(scrape), media_type=METRICS_TYPE)


def scrape() -> bytes:
    registry = prometheus_client.REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = prometheus_client.CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus_client.generate_latest(registry)
