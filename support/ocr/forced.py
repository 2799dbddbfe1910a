"""A vLLM plugin that makes random weights write given text, on the V2 runner of any server.

A request whose id ends in `textN` gets script N: the logit of the script's next token is raised
above all others, after the whole forward pass. Drafts are then accepted just where a model that
wrote that text would accept them. Any other request ends at once.
"""

import json
import os
import re
from pathlib import Path

from support import plugins

FOLDER = "FORCED_FOLDER"
_EOS = 1
# Galley adds the page's number to the id, and vLLM eight hex digits.
_SCRIPT = re.compile(r"text(\d+)(?:-0)?(?:-[0-9a-f]{8})?$")


def environment(folder: Path, scripts: list[list[int]]) -> dict[str, str]:
    """The variables under which a server loads this plugin."""
    (folder / "scripts.json").write_text(json.dumps(scripts))
    return plugins.environment(folder, __name__) | {FOLDER: str(folder)}


def register():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner

    if hasattr(Runner, "forcing"):
        return
    Runner.forcing = None
    add_requests, sample = Runner.add_requests, Runner.sample

    def adding(runner, scheduled):
        add_requests(runner, scheduled)
        runner.forcing = runner.forcing or _Forcing(runner)
        for request in scheduled.scheduled_new_reqs:
            runner.forcing.admit(request)

    def sampling(runner, hidden_states, batch, *rest, **named):
        if runner.forcing:
            runner.forcing.batch = batch
        return sample(runner, hidden_states, batch, *rest, **named)

    Runner.add_requests, Runner.sample = adding, sampling


class _Forcing:
    def __init__(self, runner):
        import torch

        from support.ocr.phases import Phases

        folder, states = Path(os.environ[FOLDER]), runner.req_states
        scripts, length = json.loads((folder / "scripts.json").read_text()), states.max_model_len
        self.slots, self.batch = states.req_id_to_index, None
        self.phases = Phases(runner, folder)
        rows = [(script + [_EOS] * length)[:length] for script in [*scripts, []]]
        self.scripts = torch.tensor(rows, device=runner.device)
        # By slot and position: the token that follows.
        self.following = self.scripts.new_full((states.max_num_reqs, length), _EOS)
        self.compute_logits = runner.model.compute_logits
        runner.model.compute_logits = self.logits

    def admit(self, request):
        self.phases.notice(request.req_id)
        found = _SCRIPT.search(request.req_id)
        row = self.following[self.slots[request.req_id], request.prompt_len - 1 :]
        row.copy_(self.scripts[int(found[1]) if found else -1, : len(row)])

    def logits(self, hidden_states):
        logits, batch, self.batch = self.compute_logits(hidden_states), self.batch, None
        if batch is not None:
            self.phases.counts.update(steps=1, rows=batch.num_reqs, tokens=batch.num_tokens)
            positions = batch.positions[batch.logits_indices]
            logits.scatter_(1, self.following[batch.expanded_idx_mapping, positions, None], 1e4)
        return logits
