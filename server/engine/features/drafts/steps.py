"""The scheduler's side on the V2 runner: it sets each step's length, and the worker drafts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.scheduler import Scheduler

from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import costs, lengths
from galley.server.engine.features.drafts.ledger import Ledger
from galley.server.engine.features.drafts.tracks import Rows


class Proposal(NamedTuple):
    """The drafts of one step. The next step's output brings them, as `galley_proposal`."""

    names: list[str]
    tokens: NDArray[np.int64]  # [requests, length]
    origins: NDArray[np.int32]


class StepLedger(Ledger):
    _budget: tuple[costs.Costs, int] | None = None

    def install(self) -> None:
        super().install()
        if not self.with_mtp:  # which has a schedule of its own
            wrap(Scheduler, "_update_after_schedule", self.set_length)

    def set_length(self, stock: Any, scheduler: Scheduler, step: Any) -> None:
        """The length of the drafts that are made at the end of this step, for the next."""
        if self._budget is None:
            config = scheduler.vllm_config
            self._budget = costs.on_gpu(config), lengths.widest_step(config)
        hit_rates = self.tracks.hit_rates(step.num_scheduled_tokens)
        step.num_spec_tokens_to_schedule = lengths.choose(hit_rates, *self._budget)
        stock(scheduler, step)

    def settle(self, scheduled: dict[str, list[int]], output: Any) -> list[Rows]:
        # Only a step that sampled has one.
        if (proposal := getattr(output, "galley_proposal", None)) is not None:
            rows, table = self.tracks.find(proposal.names), self.tracks.table
            table["first"][rows] = proposal.tokens[:, 0]
            table["origins"][rows, : proposal.origins.shape[1]] = proposal.origins
        return super().settle(scheduled, output)
