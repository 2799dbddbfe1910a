"""Does at the start what the first document would otherwise wait for."""

import asyncio
import logging

import numpy as np

from galley.server.core.errors import ApiError
from galley.server.documents import worker
from galley.server.documents.pool import default_count
from galley.server.gateway import Gateway
from galley.server.ocr.parsers import formats

logger = logging.getLogger(__name__)

# The modules whose functions the workers run, besides the parser.
JOBS = ("galley.server.documents.jobs", "galley.server.ocr.checks.page", formats.__name__)
_A4 = (1684, 1190)
# Enough for the recipe's blocker to have an n-gram to look for.
_TOKENS = 48


async def warm_up(gateway: Gateway, *, engine: bool) -> None:
    """With `engine`, a page runs too, so that a GPU compiles the kernels of the recipe."""
    if (recipe := gateway.recipe.ocr) is None:
        return
    modules = (*JOBS, formats.parser_name(recipe.format))
    # Each call finds the other workers busy, and so starts its own.
    steps = [gateway.workers.run(worker.load, modules) for _ in range(default_count())]
    if engine:
        steps.append(_read_a_page(gateway))
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        # A short context or a slow disk is no reason not to serve.
        if isinstance(outcome, ApiError) and outcome.status < 500:
            logger.info("A part of the warm-up was left out: %s", outcome.message)
        elif isinstance(outcome, BaseException):
            raise outcome


async def _read_a_page(gateway: Gateway) -> None:
    body = {"model": gateway.model_names[0], "max_tokens": _TOKENS, "ignore_eos": True}
    await gateway.read(body, "warm-up", np.full((*_A4, 1), 255, np.uint8))
