"""What must be settled in a process before vLLM or prometheus-client is imported."""

import logging
import os
from pathlib import Path

from galley.server import logs
from galley.server.settings import Settings


def set_environment(settings: Settings, scratch: Path) -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Forking a process that has threads, as the frontend has while it loads, is not safe.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    # Large models take longer than vLLM's ten minutes. A process that dies is noticed at once.
    os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", "14400")
    if (settings.api_server_count or 1) > 1:
        # Always a new folder: counters left in an old one would be added to ours.
        (scratch / "metrics").mkdir()
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(scratch / "metrics")


def configure_logs(settings: Settings) -> None:
    logs.configure(settings.log_format)
    access = logging.getLogger("galley.access")
    level = settings.uvicorn_log_level.replace("trace", "debug").upper()
    access.setLevel("WARNING" if settings.disable_uvicorn_access_log else level)
    routes = settings.disable_access_log_for_endpoints.replace(",", " ").split()
    if routes:
        access.addFilter(lambda record: getattr(record, "fields", {}).get("route") not in routes)
