"""A model's step as a list of kernel calls on fixed buffers: for the CPU what a CUDA graph is.

A small model spends a third of an eager step in Python, on modules, views and allocations. A
recording has none of those. Only known operators are recorded, and attention reads the step's
metadata for itself.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.forward_context import get_forward_context, override_forward_context

aten = torch.ops.aten
_ALLOCATE = {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty"}
# These write into their arguments. Attention may run twice in a step, and gives the same.
_IN_PLACE = {
    *("vllm::unified_kv_cache_update", "vllm::unified_attention_with_output"),
    *("_C::onednn_mm", "_C::rms_norm", "_C::fused_add_rms_norm", "_C::rotary_embedding"),
}
# Each operator, and its form that writes into `out`.
_WITH_OUT = {
    aten.add.Tensor: aten.add.out,
    aten.embedding.default: aten.embedding.out,
    aten.gelu.default: aten.gelu.out,
    aten.mean.dim: aten.mean.out,
    aten.mul.Tensor: aten.mul.out,
    aten.pow.Tensor_Scalar: aten.pow.Tensor_Scalar_out,
    aten.rsqrt.default: aten.rsqrt.out,
    aten.silu.default: aten.silu.out,
}

Call = tuple[Any, Sequence[Any], dict[str, Any]]


class Unrecordable(Exception):
    pass


class Recording:
    """Making one runs `step`, and stops it before any operator that is not known."""

    def __init__(self, step: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        # A model that looks at the step's metadata outside attention fails here.
        with _Recorder() as recorder, override_forward_context(None):
            output = step(*self._inputs)
        if not isinstance(output, torch.Tensor):
            raise Unrecordable(f"it returns a {type(output).__name__}")
        *calls, (_, (self._output,), _) = _share_buffers(
            [*recorder.calls, (None, [output], {})], set(recorder.made)
        )
        self._calls = [partial(op, *args, **keywords) for op, args, keywords in calls]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        for call in self._calls:
            call()
        return self._output.clone()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.made: dict[int, torch.Tensor] = {}  # Kept, so that no address is used twice.
        self._context = get_forward_context()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        name, keywords = op._schema.name, keywords or {}
        if not (op.is_view or op in _WITH_OUT or name in _IN_PLACE or name in _ALLOCATE):
            raise Unrecordable(f"it uses {op}")
        with override_forward_context(self._context):
            result = op(*args, **keywords)
        if name in _IN_PLACE:
            self.calls.append((op, args, keywords))
            return result
        if op in _WITH_OUT:
            self.calls.append((_WITH_OUT[op], args, keywords | {"out": result}))
        elif op.is_view:
            if not isinstance(result, torch.Tensor) or _address(result) == _address(args[0]):
                return result
            # `to`, `reshape` and `contiguous` copy when they must.
            self.calls.append((aten.copy_.default, (result.view(args[0].shape), args[0]), {}))
        self.made[_address(result)] = result
        return result


def _share_buffers(calls: list[Call], made: set[int]) -> Iterator[Call]:
    """Put each tensor in the memory of one that is no longer needed, which the cache still has."""
    used = [
        {_address(x): x.untyped_storage() for x in (*args, *keywords.values()) if _is_in(x, made)}
        for _, args, keywords in calls
    ]
    last_use = {address: index for index, each in enumerate(used) for address in each}
    free: dict[int, list[Any]] = defaultdict(list)
    homes: dict[int, Any] = {}

    def moved(x: Any) -> Any:
        if not _is_in(x, made):
            return x
        return x.new_empty(0).set_(homes[_address(x)], x.storage_offset(), x.shape, x.stride())

    for index, (op, args, keywords) in enumerate(calls):
        for address, storage in used[index].items():
            if address not in homes:
                spare = free[storage.nbytes()]
                homes[address] = spare.pop() if spare else storage
        yield op, [*map(moved, args)], {name: moved(x) for name, x in keywords.items()}
        for address, storage in used[index].items():
            if last_use[address] == index:
                free[storage.nbytes()].append(homes[address])


def _is_in(x: Any, addresses: set[int]) -> bool:
    return isinstance(x, torch.Tensor) and x.numel() > 0 and _address(x) in addresses


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
