"""The look-up on a CPU. Steps do not overlap there, so the scheduler drafts between them.

Each request has a length of its own: its draft ends where a token is too unlikely to pay.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds

from galley.kernels.lookup_draft import CERTAIN, NONE, STATE_WIDTH
from galley.kernels.lookup_draft.reference import Draft, draft_one
from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import costs, lengths, references
from galley.server.engine.features.drafts.ledger import Ledger
from galley.server.engine.features.drafts.tracks import Rows

PROPOSER = f"{__name__}.NoProposer"
# The weight that the record of a request's chances keeps from one step to the next.
MEMORY = 0.98


class NoProposer:
    """vLLM verifies drafts only if its worker has a proposer."""

    def __init__(self, vllm_config: Any) -> None:
        pass

    def load_model(self, model: Any) -> None:
        pass

    def propose(self, sampled: list[list[int]], *_: Any, **__: Any) -> list[list[int]]:
        return [[] for _ in sampled]


@dataclass
class Reader:
    """One request's place in its texts, and how well the look-up's chances have held for it."""

    reference: NDArray[np.int32]
    tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    state: NDArray[np.int32] = field(default_factory=lambda: np.zeros(STATE_WIDTH, np.int32))
    expected: float = 0.0
    accepted: float = 0.0
    last: Draft = field(default_factory=lambda: Draft([], [], []))

    @property
    def trust(self) -> float:
        """A high temperature, or a misleading reference, makes the chances too hopeful."""
        return min((self.accepted + 1) / (self.expected + 1), 1)

    def draft(self, all_tokens: Any, length: int, floor: float) -> Draft:
        """Up to `length` tokens, each with a chance of at least `floor`."""
        new = np.array(all_tokens[len(self.tokens) :], np.int32)
        self.tokens = np.concatenate([self.tokens, new])
        pairs = enumerate(zip(self.last.tokens, new.tolist(), strict=False))
        hits = next((n for n, (a, b) in pairs if a != b), min(len(new), len(self.last.tokens)))
        self.accepted = self.accepted * MEMORY + hits
        self.expected = self.expected * MEMORY + sum(self.last.chances) / CERTAIN
        least = int(CERTAIN * floor / self.trust)
        self.last = draft_one(self.tokens, self.reference, self.state, length, least)
        return self.last

    def gain(self, floor: float) -> float:
        """The tokens that the last draft should yield, beyond `floor` for each of its own."""
        return sum(chance * self.trust / CERTAIN - floor for chance in self.last.chances)

    def withdraw(self) -> None:
        """The next token will still show whether the first guess was right."""
        self.last = Draft(*(part[:1] for part in self.last))


class RequestLedger(Ledger):
    def __init__(self, *, longest: int, with_mtp: bool) -> None:
        super().__init__(longest=longest, with_mtp=with_mtp)
        self._readers: dict[str, Reader] = {}
        self._stepped: list[str] = []

    def install(self) -> None:
        super().install()
        wrap(Scheduler, "update_draft_token_ids", self.update_draft_token_ids)
        if not self.with_mtp:
            wrap(EngineCore, "post_step", self.post_step)

    def settle(self, scheduled: dict[str, list[int]], output: Any) -> list[Rows]:
        self._stepped = output.req_ids
        return super().settle(scheduled, output)

    def post_step(self, stock: Any, core: EngineCore, model_executed: bool) -> None:
        """vLLM would ask the worker for its drafts, and wait to hear that it has none."""
        if model_executed:
            names = self._stepped
            core.scheduler.update_draft_token_ids(DraftTokenIds(names, [[] for _ in names]))

    def forget(self, name: str) -> None:
        super().forget(name)
        self._readers.pop(name, None)

    def update_draft_token_ids(self, stock: Any, scheduler: Scheduler, given: Any) -> None:
        # A token pays if its chance is above what the step yields for a token's cost.
        floor = costs.CPU.token * max(
            lengths.speeds(self.tracks.hit_rates(given.req_ids), costs.CPU)
        )
        vocabulary = scheduler.vllm_config.model_config.get_vocab_size()
        drafts, readers = [], []
        for name, tokens in zip(given.req_ids, given.draft_token_ids, strict=True):
            request = scheduler.requests.get(name)
            if name in self.tracks.rows and not request.is_prefill_chunk:
                # A prompt's placeholder for an image may have an id that the model cannot embed.
                tokens = [min(t, vocabulary - 1) for t in self._draft(request, tokens, floor)]
                readers.append(self._readers[name])
            drafts.append(tokens)
        verifying = floor * costs.CPU.verifying_step / costs.CPU.token
        if not self.with_mtp and sum(reader.gain(floor) for reader in readers) < verifying:
            drafts = [[] for _ in drafts]
            for reader in readers:
                reader.withdraw()
        stock(scheduler, DraftTokenIds(given.req_ids, drafts))

    def _draft(self, request: Any, mtp: list[int], floor: float) -> list[int]:
        name = request.request_id
        if name not in self._readers:
            self._readers[name] = Reader(references.read(request.sampling_params).tokens)
        length = min(lengths.LONGEST, request.max_tokens - request.num_output_tokens - 1)
        if self.with_mtp:
            length, floor = len(mtp), lengths.BETTER_THAN_MTP ** len(mtp)
        found = self._readers[name].draft(request.all_token_ids, length, floor)
        if self.with_mtp and len(found.tokens) < length:
            found = Draft(mtp, [], [NONE] * length)
        self.tracks.table["origins"][self.tracks.rows[name], : len(found.origins)] = found.origins
        return found.tokens
