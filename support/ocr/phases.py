"""Where a worker's GPU time goes, from a request named `trace-on` to one named `trace-off`."""

import json
from collections import Counter

import torch

_MARK = "spin_kernel"
_KERNELS = {"experts": ("moe", "topk", "act_and_mul", "expert"), "attention": ("flash", "cache")}


class Phases:
    def __init__(self, runner, folder):
        self.runner, self.folder = runner, folder
        self.trace, self.marks, self.plain = None, [], []
        self.counts = Counter()

    def notice(self, request_id):
        if "trace-on" in request_id and not self.trace:
            self._start()
        elif "trace-off" in request_id and self.trace:
            self._stop()
        self.counts["pages"] += 1

    def _start(self):
        runner, self.marks = self.runner, []
        self._around(runner.model, "embed_multimodal", "encoder")
        self._around(runner.model, "compute_logits", "logits")
        self._around(runner, "sample_tokens", "sampling and drafting", after="decoder")
        self.trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.trace.start()
        self.counts.clear()

    def _around(self, owner, name, phase, after=None):
        """Graphs hide who launched a kernel, so a marker kernel goes ahead of each phase."""
        call = getattr(owner, name)

        def marked(*args, **named):
            before = self.marks[-1] if self.marks else "decoder"
            self._mark(phase)
            result = call(*args, **named)
            self._mark(after or before)
            return result

        self.plain.append((owner, name, call))
        setattr(owner, name, marked)

    def _mark(self, phase):
        self.marks.append(phase)
        torch.cuda._sleep(1)

    def _stop(self):
        torch.cuda.synchronize()
        self.trace.stop()
        while self.plain:
            setattr(*self.plain.pop())
        events = self.trace.profiler.kineto_results.events()
        on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
        spans = sorted((event.start_ns(), event.end_ns(), event.name()) for event in on_gpu)
        marks, phase, reached = iter(self.marks), "decoder", spans[0][0]
        phases, kernels = Counter(), Counter()
        for start, end, name in spans:
            # Streams overlap, and each moment counts once.
            own = max(end - max(start, reached), 0) / 1e6
            phases["idle"] += max(start - reached, 0) / 1e6
            reached = max(reached, end)
            if _MARK in name:
                phase = next(marks, phase)
                continue
            kinds = [kind for kind, words in _KERNELS.items() if any(w in name for w in words)]
            phases[kinds[0] if kinds and phase == "decoder" else phase] += own
            kernels[f"{phase}: {name[:100]}"] += own
        found = {"phases": phases, "kernels": kernels.most_common(60), **self.counts}
        (self.folder / "trace.json").write_text(json.dumps(found))
        self.trace = None
