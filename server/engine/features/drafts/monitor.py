"""Brings the counts of draft tokens, by source, from the engine core to the frontend's metrics."""

import itertools
from typing import Any

from vllm.v1.engine import EngineCoreOutput

from galley.server.core import metrics

SOURCES = ("reference", "context", "mtp")
# Sent in place of a request's id. vLLM adds a random suffix to those, so no client can send it.
_COUNTS = "drafts"


def message(pairs: list[tuple[int, int]]) -> EngineCoreOutput:
    """The last output of a step. `pairs` has the drafted and accepted tokens of each source."""
    return EngineCoreOutput(_COUNTS, list(itertools.chain(*pairs)))


def record(stock: Any, processor: Any, outputs: list[Any], *args: Any, **keywords: Any) -> Any:
    """Wraps `OutputProcessor.process_outputs`, which skips an output of no known request."""
    if outputs and outputs[-1].request_id == _COUNTS:
        counts = outputs[-1].new_token_ids
        for source, drafted, accepted in zip(SOURCES, counts[::2], counts[1::2], strict=False):
            metrics.DRAFTED_TOKENS.labels(source).inc(drafted)
            metrics.ACCEPTED_TOKENS.labels(source).inc(accepted)
    return stock(processor, outputs, *args, **keywords)
