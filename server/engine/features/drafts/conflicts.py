"""What look-up drafts cannot run with."""

from collections.abc import Iterator

from vllm.platforms import current_platform

from galley.server.core import attempt
from galley.server.engine.base import speculation
from galley.server.engine.base.launch import Launch
from galley.server.engine.features.drafts.lengths import LONGEST

# vLLM's warm-up runs several steps of full drafts.
_SHORTEST = 8 * (LONGEST + 1)


def with_any_lookup(launch: Launch) -> Iterator[str]:
    args = launch.args
    if failure := attempt.failure_with("drafts"):
        yield failure
    if not (current_platform.is_cpu() or current_platform.is_cuda_alike()):
        yield f"it runs on GPUs and CPUs, not on {current_platform.device_name}"
    if not (speculation.v2_runner() or current_platform.is_cpu()):
        yield "on a GPU it needs vLLM's V2 runner"
    for name in ("pipeline_parallel", "decode_context_parallel", "prefill_context_parallel"):
        if getattr(args, f"{name}_size") > 1:
            yield f"it cannot be combined with --{name.replace('_', '-')}-size"
    if args.enable_batch_sharded_sampling:
        yield "it cannot be combined with --enable-batch-sharded-sampling"


def without_mtp(launch: Launch) -> Iterator[str]:
    """MTP has checked these for its own, shorter drafts."""
    args, model = launch.args, launch.model_config
    yield from speculation.conflicts(launch, LONGEST)
    for name in ("return_sampling_mask", "enable_return_routed_experts", "enable_lora"):
        if getattr(args, name):
            yield f"it cannot be combined with --{name.replace('_', '-')}"
    if getattr(args.structured_outputs_config, "backend", None) == "lm-format-enforcer":
        yield "the lm-format-enforcer backend does not support it"
    if not speculation.v2_runner():
        if len(args.logits_processors or ()) > ("blocker" in launch.plugins):
            yield "vLLM's V1 runner cannot combine it with --logits-processors"
        if args.async_scheduling:
            yield "on a CPU it cannot be combined with --async-scheduling"
    if model.is_hybrid or model.is_attention_free:
        yield "this model has a recurrent state, of which each draft token would need a copy"
    if model.is_encoder_decoder or model.is_diffusion:
        yield "it needs a decoder that writes one token after another"
    if launch.checkpoint.text_config.get("index_topk"):
        yield "this model's sparse attention verifies only MTP's short drafts"
    if model.is_moe and args.data_parallel_size > 1:
        yield "data-parallel ranks that share experts must all draft the same length"
    if min(model.max_model_len, args.max_num_batched_tokens or _SHORTEST) < _SHORTEST:
        yield f"it needs --max-model-len and --max-num-batched-tokens of at least {_SHORTEST}"
