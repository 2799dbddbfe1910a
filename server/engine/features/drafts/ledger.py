"""Follows the drafts in the scheduler: what was guessed, and how much of it was right."""

from itertools import repeat
from typing import Any

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from galley.kernels.lookup_draft import NONE, OWN, REFERENCE
from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import monitor, references
from galley.server.engine.features.drafts.tracks import Rows, Tracks

# The frontend ends a reply that loops at a multiple of this many tokens, and needs its counts then.
REPORT_EVERY = 32


class Ledger:
    """Each method that takes `stock` wraps the scheduler's method of the same name."""

    def __init__(self, *, longest: int, with_mtp: bool) -> None:
        self.with_mtp = with_mtp
        self.tracks = Tracks(longest)
        # The requests with a `prediction`, and those of them that have a stop string.
        self._counted: set[str] = set()
        self._stoppable: set[str] = set()
        # The counts that go out with this step's outputs.
        self._due: dict[str, RequestSpecDecodeMetrics] = {}

    def install(self) -> None:
        wrap(Scheduler, "add_request", self.add_request)
        wrap(Scheduler, "update_from_output", self.update_from_output)
        wrap(Scheduler, "_free_request", self.free_request)

    def add_request(self, stock: Any, scheduler: Scheduler, request: Any) -> None:
        name, params = request.request_id, request.sampling_params
        if params is not None and name not in self.tracks.rows:
            reference = references.receive(params)
            self.tracks.add(name, has_reference=len(reference.tokens) > 0)
            if reference.counted:
                self._counted.add(name)
                if params.stop:
                    self._stoppable.add(name)
        stock(scheduler, request)

    def free_request(
        self, stock: Any, scheduler: Scheduler, request: Any, *args: Any, **keywords: Any
    ) -> Any:
        self.forget(request.request_id)
        return stock(scheduler, request, *args, **keywords)

    def forget(self, name: str) -> None:
        self._report(name)
        self._counted.discard(name)
        self._stoppable.discard(name)
        self.tracks.remove(name)

    def update_from_output(self, stock: Any, scheduler: Scheduler, step: Any, output: Any) -> Any:
        by_origin = self.settle(step.scheduled_spec_decode_tokens, output)
        by_client = stock(scheduler, step, output)
        batches = [batch.outputs for batch in by_client.values() if batch.outputs]
        if self._due:
            for each in (
                each for batch in batches for each in batch if each.request_id in self._due
            ):
                each.spec_decode_metrics = self._due[each.request_id]
            self._due = {}
        if by_origin and batches:
            tried, kept = (counts.tolist() for counts in by_origin)
            sources = (REFERENCE, OWN, NONE) if self.with_mtp else (REFERENCE, OWN)
            batches[0].append(monitor.message([(tried[each], kept[each]) for each in sources]))
        return by_client

    def settle(self, scheduled: dict[str, list[int]], output: Any) -> list[Rows]:
        """Returns the tokens that were tried and kept, by origin, if the step had drafts."""
        names, sampled, tracks = output.req_ids, output.sampled_token_ids, self.tracks
        if not sampled:
            return []
        rows, written = tracks.find(names), np.fromiter(map(len, sampled), np.intp, len(names))
        lengths = np.fromiter(map(len, map(scheduled.get, names, repeat(()))), np.intp, len(names))
        live, by_origin = (rows > 0) & (written > 0), []
        if len(at := (live & (lengths > 0)).nonzero()[0]):
            counted = bool(self._counted)
            by_origin = tracks.verified(rows[at], lengths[at], written[at] - 1, for_usage=counted)
        if len(at := (live & (lengths == 0)).nonzero()[0]):
            # These guesses were not used, but they show whether drafts would pay.
            first = [sampled[index][0] for index in at.tolist()]
            tracks.judge(rows[at], tracks.table["first"][rows[at]] == first, 1)
        if self._counted:
            before = tracks.table["written"][rows]
            after = tracks.table["written"][rows] = before + written
            passed = (after // REPORT_EVERY > before // REPORT_EVERY).nonzero()[0]
            for name in self._stoppable.union(names[index] for index in passed.tolist()):
                self._report(name)
        return by_origin

    def _report(self, name: str) -> None:
        if name in self._counted:
            track = self.tracks.table[self.tracks.rows[name]]
            kept = track["kept"].tolist()
            self._due[name] = RequestSpecDecodeMetrics(len(kept) - 1, kept, int(track["tried"]))
