"""A vLLM plugin for tests. It writes down each round of drafting, which no reply shows.

It can also hand the drafting to vLLM's own eager loop, so that one engine gives both sides of a
comparison from the same target.
"""

import os
import pickle
from contextlib import suppress
from pathlib import Path

from support import plugins

VARIABLE = "DRAFT_PROBE_FOLDER"


class Probe:
    def __init__(self, folder):
        self.folder = folder
        self.environment = plugins.environment(folder, __name__) | {VARIABLE: str(folder)}
        self.begin("warm-up")

    def begin(self, name):
        """Later rounds go under this name. One that starts with "eager" runs vLLM's eager loop."""
        (self.folder / "next").write_text(name)
        (self.folder / "next").replace(self.folder / "current")

    def rounds(self, name):
        """By the index of the last token before the draft: (tokens, logits, graph kinds used)."""
        rounds = {}
        # The engine may be writing one more round, past the end of an answer.
        with (self.folder / name).open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                rounds |= pickle.load(file)
        return rounds


def register():
    import torch
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
    from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as loop

    drafter, graphs = loop.TargetDependentARSpeculator, loop.SpeculatorCudaGraphManager
    create, compute, propose = drafter.__init__, drafter.compute_draft_logits, drafter.propose
    launchers = {n: getattr(loop, n) for n in ("prepare_decode_inputs", "update_draft_inputs")}
    assert all(launcher.__module__ == loop.__name__ for launcher in launchers.values())
    replay, replayed = graphs.run_fullgraph, set()
    folder = Path(os.environ[VARIABLE])

    def __init__(self, *args, **kwargs):
        create(self, *args, **kwargs)
        shape = (self.num_speculative_steps, self.max_num_reqs, self.vocab_size)
        self.logits = torch.zeros(shape, device=self.device)

    def compute_draft_logits(self, *args, **kwargs):
        logits = compute(self, *args, **kwargs)
        # All on the device, so that a graph does it too.
        step = self.current_draft_step.view(1)
        self.logits[:, : len(logits)].index_copy_(0, step, logits[None].float())
        return logits

    def run_fullgraph(self, *args):
        replayed.add(self)
        return replay(self, *args)

    def recorded(self, *args, **kwargs):
        name = (folder / "current").read_text()
        if name.startswith("eager"):
            self.__class__ = MTPSpeculator
            vars(loop).update(launchers)
            for manager in (self.prefill_cudagraph_manager, self.decode_cudagraph_manager):
                manager._graphs_captured = False
        replayed.clear()
        drafts = propose(self, *args, **kwargs)
        if name != "warm-up":
            last = self.sample_src_positions - (self.num_speculative_steps - 1)
            logits, used = self.logits.cpu().numpy(), len(replayed)
            rows = enumerate(zip(last.tolist(), drafts.tolist(), strict=False))
            with (folder / name).open("ab") as file:
                pickle.dump({at: (tokens, logits[:, i], used) for i, (at, tokens) in rows}, file)
        return drafts

    drafter.__init__, drafter.compute_draft_logits = __init__, compute_draft_logits
    drafter.propose, graphs.run_fullgraph = recorded, run_fullgraph
