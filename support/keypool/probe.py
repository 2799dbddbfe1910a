"""A second vLLM plugin, through which tests look into a served model's worker.

The test writes an order into a folder. Before its next step the worker carries it out and answers.
"""

import json
import os
from pathlib import Path

import torch
from torch.autograd import DeviceType

from support import plugins

VARIABLE = "KEYPOOL_PROBE"


class Probe:
    """The test's end."""

    def __init__(self, folder, *, audit=False):
        self.folder = folder
        settings = json.dumps({"folder": str(folder), "audit": audit})
        self.env = plugins.environment(folder, __name__) | {VARIABLE: settings}

    def ask(self, server, order):
        (self.folder / "next").write_text(order)
        (self.folder / "next").rename(self.folder / "order")
        server.client.completions.create(model=server.model, prompt=[5], max_tokens=1)
        return json.loads((self.folder / f"{order}.json").read_text())


def register():
    from galley.server.engine.features import plugin

    install_worker = plugin.install_worker

    def then_attach():
        install_worker()
        attach(**json.loads(os.environ[VARIABLE]))

    plugin.install_worker = then_attach


def attach(folder, audit):
    from vllm.v1.worker.gpu_worker import Worker

    from support.keypool import audit as auditing

    execute_model, orders, pending = Worker.execute_model, Orders(), Path(folder, "order")

    def obey_first(worker, *args, **kwargs):
        if pending.exists():
            order = pending.read_text()
            pending.unlink()
            Path(folder, f"{order}.json").write_text(json.dumps(getattr(orders, order)(worker)))
        return execute_model(worker, *args, **kwargs)

    Worker.execute_model = obey_first
    if audit:
        auditing.attach()


class Orders:
    def model(self, worker):
        model = worker.get_model()
        ops = [op for name, op in model.named_modules() if name.endswith("indexer_op")]
        return {
            "operators": [type(op).__name__ for op in ops],
            "parameters": [name for name, _ in model.named_parameters()],
        }

    def start_trace(self, worker):
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.profiler.start()

    def stop_trace(self, worker):
        """Calls and GPU microseconds of each kernel, and of each CUDA call on the host."""
        torch.cuda.synchronize()
        self.profiler.stop()
        found, busy_until = {}, 0
        for event in sorted(self.profiler.events(), key=lambda e: e.time_range.start):
            entry, span = found.setdefault(event.key, [0, 0]), event.time_range
            entry[0] += 1
            # A chained kernel starts early and waits. That time belongs to the one before it.
            if event.device_type == DeviceType.CUDA and span.end > busy_until:
                entry[1] += span.end - max(span.start, busy_until)
                busy_until = span.end
        return found

    def tally(self, worker):
        from support.keypool import audit

        return audit.collect()

    def sabotage(self, worker):
        """Turn the sign of the prefill scores, and back the next time."""
        from galley.server.engine.features.keypool import step

        scorer = step.fp8_fp4_mqa_logits
        step.fp8_fp4_mqa_logits = lambda *args, **kwargs: scorer(*args, **kwargs).neg_()
