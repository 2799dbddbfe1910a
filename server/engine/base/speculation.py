"""What rules out every kind of draft that Galley turns on by itself."""

from collections.abc import Iterator

from vllm import envs
from vllm.triton_utils import HAS_TRITON

from galley.server.engine.base.launch import Launch

_FLAGS = (
    "kv_sharing_fast_prefill",
    "enable_trace_replay",
    "enable_dbo",
    "use_replayssm",
    "watermark_config",
)


def v2_runner() -> bool:
    """Predicts vLLM's choice before its config exists. Flags that would change it are conflicts."""
    forced = envs.VLLM_USE_V2_MODEL_RUNNER
    return bool(HAS_TRITON if forced is None else forced)


def conflicts(launch: Launch, k: int) -> Iterator[str]:
    args = launch.args
    for name in _FLAGS:
        if getattr(args, name):
            yield f"it cannot be combined with --{name.replace('_', '-')}"
    if args.ubatch_size > 1:
        yield "it cannot be combined with --ubatch-size"
    rows = (args.max_num_seqs or 0) * (k + 1)
    if args.enable_lora and (args.max_num_batched_tokens or rows) < rows:
        yield f"with --enable-lora it needs --max-num-batched-tokens of at least {rows}"


def support(launch: Launch) -> None:
    """Enable the fixes that any speculation needs, which are in the MTP feature."""
    launch.plugins.setdefault("mtp", {"step_advance": False})
