"""A vLLM plugin for tests. It writes down each round of drafting, which no reply shows."""

import os
import pickle
from contextlib import suppress

VARIABLE = "DRAFT_PROBE_FILE"


def environment(folder):
    """For a server that should write its rounds into `folder`."""
    package = folder / "draft_probe-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: draft-probe\nVersion: 0\n")
    entry = "[vllm.general_plugins]\ndraft_probe = tests.mtp.draft_probe:register\n"
    (package / "entry_points.txt").write_text(entry)
    root = os.path.abspath(f"{__file__}/../../..")
    path = filter(None, [str(folder), root, os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path), VARIABLE: str(folder / "rounds")}


def read(folder):
    """By the index of the last token before the draft: (tokens, logits, graphs replayed)."""
    rounds = {}
    # The engine may be writing one more round, past the end of an answer.
    with (folder / "rounds").open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            rounds |= pickle.load(file)
    return rounds


def register():
    import torch
    from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator

    drafter, graphs = speculator.TargetDependentARSpeculator, speculator.SpeculatorCudaGraphManager
    create, compute, propose = drafter.__init__, drafter.compute_draft_logits, drafter.propose
    replay = graphs.run_fullgraph
    replays = []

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
        replays.append(self)
        return replay(self, *args)

    def recorded(self, *args, **kwargs):
        replays.clear()
        drafts = propose(self, *args, **kwargs)
        if not kwargs.get("dummy_run"):
            last = self.sample_src_positions - (self.num_speculative_steps - 1)
            logits, used = self.logits.cpu().numpy(), len(set(replays))
            rows = enumerate(zip(last.tolist(), drafts.tolist(), strict=False))
            with open(os.environ[VARIABLE], "ab") as file:
                pickle.dump({at: (tokens, logits[:, i], used) for i, (at, tokens) in rows}, file)
        return drafts

    drafter.__init__, drafter.compute_draft_logits = __init__, compute_draft_logits
    drafter.propose, graphs.run_fullgraph = recorded, run_fullgraph
