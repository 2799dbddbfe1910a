"""The scheduler's side on the V2 runner: it sets each step's length, and the worker drafts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.scheduler import Scheduler

from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import lengths
from galley.server.engine.features.drafts.ledger import Ledger


class Proposal(NamedTuple):
    """The drafts of one step. The next step's output brings them, as `galley_proposal`."""

    names: list[str]
    tokens: NDArray[np.int64]  # [requests, length]
    origins: NDArray[np.int32]


class StepLedger(Ledger):
    def install(self) -> None:
        super().install()
        if not self.with_mtp:  # which has a schedule of its own
            wrap(Scheduler, "_update_after_schedule", self.set_length)

    def set_length(self, stock: Any, scheduler: Scheduler, step: Any) -> None:
        """The length of the drafts that are made at the end of this step, for the next."""
        widest = lengths.widest_step(scheduler.vllm_config)
        hit_rates = self.hit_rates(step.num_scheduled_tokens)
        step.num_spec_tokens_to_schedule = lengths.choose(hit_rates, lengths.GPU, widest)
        stock(scheduler, step)

    def settle(self, scheduled: dict[str, list[int]], output: Any) -> tuple[bytearray, bytearray]:
        # Only a step that sampled has one.
        if (proposal := getattr(output, "galley_proposal", None)) is not None:
            origins, width = proposal.origins.astype(np.uint8).tobytes(), proposal.origins.shape[1]
            rows = zip(proposal.names, proposal.tokens[:, 0].tolist(), strict=True)
            for row, (name, first) in enumerate(rows):
                if track := self.tracks.get(name):
                    track.first, track.origins = first, origins[row * width : (row + 1) * width]
        return super().settle(scheduled, output)
