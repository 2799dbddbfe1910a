"""Gives a reply that ends on a stop string its counts of accepted and rejected draft tokens.

vLLM sends them with a request's last output. Stop strings are found in the frontend, so the
scheduler cannot know which output is the last; for such requests, every output carries them.
"""

import copy
from typing import Any


def add_counts(stock: Any, scheduler: Any, *args: Any, **keywords: Any) -> Any:
    by_client = stock(scheduler, *args, **keywords)
    for batch in by_client.values() if scheduler.spec_decode_metrics_level != "none" else ():
        for output in batch.outputs:
            request = scheduler.requests.get(output.request_id)
            if request and request.sampling_params and request.sampling_params.stop:
                output.spec_decode_metrics = _snapshot(request.spec_decode_metrics)
    return by_client


def _snapshot(counts: Any) -> Any:
    """Another thread serialises the output while the next step goes on counting."""
    if counts is not None:
        counts = copy.copy(counts)
        counts.histogram = list(counts.histogram)
    return counts
