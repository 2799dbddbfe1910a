"""Follows each request's drafts in the scheduler: what was guessed, and how much was right."""

import copy
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from galley.kernels.lookup_draft import NONE, OWN, REFERENCE
from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import monitor, references

# The weight that a request's record keeps from one step to the next.
MEMORY = 0.9


@dataclass(slots=True)
class Track:
    hits: float
    guesses: float = 2.0
    # The latest draft: its first token, and where each of its tokens came from.
    first: int = -1
    origins: bytes = b""


class Ledger:
    """Each method that takes `stock` wraps the scheduler's method of the same name."""

    def __init__(self, *, with_mtp: bool) -> None:
        self.with_mtp = with_mtp
        self.tracks: dict[str, Track] = {}
        # For requests with a `prediction`: the counts of the tokens that were drafted from it.
        self._usage: dict[str, RequestSpecDecodeMetrics] = {}

    def install(self) -> None:
        wrap(Scheduler, "add_request", self.add_request)
        wrap(Scheduler, "update_from_output", self.update_from_output)
        wrap(Scheduler, "_free_request", self.free_request)

    def add_request(self, stock: Any, scheduler: Scheduler, request: Any) -> None:
        if request.sampling_params is not None:
            reference = references.receive(request.sampling_params)
            self.tracks[request.request_id] = Track(hits=1.5 if len(reference.tokens) else 1.0)
            if reference.counted:
                counts = RequestSpecDecodeMetrics.new(scheduler.num_spec_tokens)
                self._usage[request.request_id] = counts
        stock(scheduler, request)

    def free_request(
        self, stock: Any, scheduler: Scheduler, request: Any, *args: Any, **keywords: Any
    ) -> Any:
        self.forget(request.request_id)
        return stock(scheduler, request, *args, **keywords)

    def forget(self, name: str) -> None:
        self.tracks.pop(name, None)
        self._usage.pop(name, None)

    def update_from_output(self, stock: Any, scheduler: Scheduler, step: Any, output: Any) -> Any:
        drafted, accepted = self.settle(step.scheduled_spec_decode_tokens, output)
        usage = dict(self._usage)  # Those that finish now are forgotten in `stock`.
        by_client = stock(scheduler, step, output)
        batches = [batch for batch in by_client.values() if batch.outputs]
        # The frontend may end a reply at any output, so each carries the counts.
        for each in (each for batch in batches for each in batch.outputs) if usage else ():
            if counts := usage.get(each.request_id):
                each.spec_decode_metrics = copy.copy(counts)
                each.spec_decode_metrics.histogram = list(counts.histogram)
        if drafted and batches:
            sources = (REFERENCE, OWN, NONE) if self.with_mtp else (REFERENCE, OWN)
            pairs = [(drafted.count(source), accepted.count(source)) for source in sources]
            batches[0].outputs.append(monitor.message(pairs))
        return by_client

    def settle(self, scheduled: dict[str, list[int]], output: Any) -> tuple[bytearray, bytearray]:
        """Returns the origins of the tokens that were put to the model, and of those it kept."""
        drafted, accepted = bytearray(), bytearray()
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            if not tokens or (track := self.tracks.get(name)) is None:
                continue
            if name in scheduled:
                length, hits = len(scheduled[name]), len(tokens) - 1
                guesses = min(hits + 1, length)
                tried, kept = track.origins[:length], track.origins[:hits]
                drafted += tried
                accepted += kept
                if counts := self._usage.get(name):
                    counts.observe(tried.count(REFERENCE), kept.count(REFERENCE))
            else:  # The guess was not used, but it shows whether drafts would pay.
                hits, guesses = tokens[0] == track.first, 1
            track.hits = track.hits * MEMORY + hits
            track.guesses = track.guesses * MEMORY + guesses
        return drafted, accepted

    def hit_rates(self, names: Any) -> list[float]:
        return [track.hits / track.guesses for track in map(self.tracks.get, names) if track]
