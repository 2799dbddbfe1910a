"""What an operator may have asked for that cannot run together with MTP."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from galley.server.core import attempt
from galley.server.engine.base import speculation
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.speculation import v2_runner
from galley.server.engine.features.mtp.draft import Draft

# Config keys that the draft is built from, too.
_SHAPE = re.compile(
    r"layers$|_size$|_dim$|_rank$|_heads$|experts|^rope_|^max_position|^index_topk$|_group$"
    r"|^first_k_dense|^architectures$|^model_type$|^quantization_config$"
)
# vLLM looks for these in the draft's path, and lets them override method="mtp".
_OTHER_DRAFTS = re.compile(r"eagle-|eagle3|dflash|dspark", re.IGNORECASE)
_TARGET_ONLY = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def with_any_mtp(launch: Launch, draft: Draft) -> Iterator[str]:
    args = launch.args
    if "anchored" in launch.plugins:
        yield "the anchored window is on"
    if "blocker" in launch.plugins and not v2_runner():
        yield "vLLM's V1 runner, the one in use here, cannot combine it with the n-gram blocker"
    if args.logits_processors and not v2_runner():
        yield "vLLM's V1 runner cannot combine it with --logits-processors"
    # On a CPU the engine would crash. On a GPU, V1 is reported to cache the wrong state.
    if draft.recurrent and not v2_runner() and args.enable_prefix_caching is not False:
        yield (
            "on vLLM's V1 runner, which a CPU uses, a model with a recurrent state drafts only "
            "with --no-enable-prefix-caching"
        )
    # Its earlier stages look for the drafter, which only the last one has.
    if draft.stages > 1 and not v2_runner():
        yield "vLLM's V1 runner cannot combine it with pipeline parallelism"
    if draft.stages > 1 and draft.facts and not draft.facts.pipeline:
        yield "vLLM cannot run this model's draft under pipeline parallelism"
    if getattr(args.structured_outputs_config, "backend", None) == "lm-format-enforcer":
        yield "the lm-format-enforcer backend does not support it"
    if isinstance(args.hf_overrides, Mapping):
        for key in _reshaped(args.hf_overrides, draft.target):
            yield f"--hf-overrides changes {key} in the model but not in its draft"
    if word := _OTHER_DRAFTS.search(args.model):
        yield f"vLLM takes a model with {word[0]!r} in its path for another kind of draft"


def with_our_config(launch: Launch, k: int) -> Iterator[str]:
    """An operator who writes the speculative config may know a workaround for these."""
    args = launch.args
    if failure := attempt.failure_with("mtp"):
        yield failure
    yield from speculation.conflicts(launch, k)
    if args.hf_config_path:  # It reaches only the target.
        yield "it cannot be combined with --hf-config-path"
    if args.load_format in _TARGET_ONLY:
        yield f"--load-format {args.load_format} reads a saved target, which holds no draft"
    sharded = args.decode_context_parallel_size * args.prefill_context_parallel_size > 1
    # Of the backends that vLLM picks, only that for sparse attention can do it.
    sparse = launch.checkpoint.text_config.get("index_topk")
    if sharded and (args.cp_kv_cache_interleave_size or 1) > 1 and not sparse:
        yield "it cannot be combined with --cp-kv-cache-interleave-size"


def _reshaped(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in overrides.items():
        if key == "text_config" and isinstance(value, Mapping):
            yield from _reshaped(value, config)
        elif _SHAPE.search(key) and config.get(key) != value:
            yield key
