"""Makes eager mode as quick on the CPU as torch.compile, with nothing to compile."""

import ctypes
import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from galley.server.engine.base.patching import wrap

from .recording import Recording

logger = logging.getLogger(__name__)

# In a longer step or a wider model, the kernels leave Python little of the time.
MAX_TOKENS, MAX_WIDTH = 64, 2048
# The norm's kernels take rows of whole vectors.
_VECTOR = 32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def install() -> None:
    wrap(RMSNorm, "forward_cpu", normalise)
    wrap(CPUModelRunner, "load_model", _load_model)


def _load_model(stock: Any, runner: Any, *args: Any, **keywords: Any) -> None:
    stock(runner, *args, **keywords)
    # glibc would give each layer's activations back to Linux, and fault them in for the next.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    # Adapters choose their work in Python, and a connector would send a layer's cache twice.
    plain = runner.lora_config is None and runner.vllm_config.kv_transfer_config is None
    if plain and runner.model_config.get_hidden_size() <= MAX_WIDTH:
        for module in runner.model.modules():
            # vLLM would trace such a module once, so its steps do not depend on its data.
            if isinstance(module, TorchCompileWithNoGuardsWrapper):
                module.forward = Replaying(module.forward)


class Replaying:
    """Stands in for a module's `forward`.

    A size of step is recorded when it comes a second time. The third time, with other data, the
    recording must give the same bits as the module. From then on it runs alone.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.proven: dict[Any, Recording] = {}
        self._trials: dict[Any, Recording | None] = {}
        self._forward = forward
        self._possible = True

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        values = [*args, *keywords.values()]
        tensors = [value for value in values if value is not None]
        if not (self._possible and tensors and all(map(_is_short, tensors)) and _is_real_step()):
            return self._forward(*args, **keywords)
        key = (*keywords, *(x if x is None else (x.shape, x.dtype) for x in values))
        if recording := self.proven.get(key):
            return recording(tensors)

        def step(*inputs: torch.Tensor) -> Any:
            given = iter(inputs)
            filled = [value if value is None else next(given) for value in values]
            named = dict(zip(keywords, filled[len(args) :], strict=True))
            return self._forward(*filled[: len(args)], **named)

        recording, replayed = self._trials.get(key), None
        try:
            if recording:
                replayed = recording(tensors)
            else:
                self._trials[key] = Recording(step, tensors) if key in self._trials else None
        except Exception as error:  # The plain step below raises it again, if it is the model's.
            self._give_up(str(error))
        output = step(*tensors)  # Last, since it may overwrite its inputs.
        if recording and replayed is not None:
            if torch.equal(output, replayed):
                self.proven[key] = recording
            else:
                self._give_up("a replay gave another result")
        return output

    def _give_up(self, reason: str) -> None:
        logger.info("This model's steps are not recorded, so they run more slowly: %s", reason)
        self._possible = False


def _is_short(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and len(value) <= MAX_TOKENS


def _is_real_step() -> bool:
    if not is_forward_context_available():
        return False
    context = get_forward_context()
    return context.attn_metadata is not None and not context.skip_compiled


def normalise(stock: Any, norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    """With a residual it overwrites both inputs, as vLLM's layer does on a GPU."""
    weight = norm.weight
    plain = norm.has_weight and norm.variance_size_override is None
    if not (plain and _fits(x, weight.dtype)):
        return stock(norm, x, residual)
    if residual is None:
        out = torch.empty_like(x)
        torch.ops._C.rms_norm.default(out, x, weight, norm.variance_epsilon)
        return out
    if residual is x or residual.shape != x.shape or not _fits(residual, x.dtype):
        return stock(norm, x, residual)
    torch.ops._C.fused_add_rms_norm.default(x, residual, weight, norm.variance_epsilon)
    return x, residual


def _fits(x: torch.Tensor, dtype: torch.dtype) -> bool:
    return x.dim() == 2 and x.dtype == dtype and x.is_contiguous() and not x.shape[1] % _VECTOR
