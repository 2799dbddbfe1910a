from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from galley.server.core.errors import StartupError
from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch

ORIGIN = "anchored window"
# The name under which our GPU backend is registered.
BACKEND = "TRITON_ATTN"
MAX_GPU_HEAD_SIZE = 256
_GPU_BACKEND = "galley.server.engine.features.anchored.gpu.GpuBackend"
_CPU_BACKEND = "galley.server.engine.features.anchored.cpu.CpuBackend"


class AnchoredWindow(Feature):
    def configure(self, launch: Launch) -> None:
        window, source = _window(launch)
        if window is None:
            return
        if type(window) is not int or window < 1:
            raise StartupError(f"--anchored-window must be a positive integer, not {window!r}.")
        _refuse(launch, list(_in_flags(launch, window)))

        args = launch.args
        # This makes vLLM's runners pass each request's prompt length to attention.
        launch.set("hf_overrides", {**(args.hf_overrides or {}), "rswa_window": window}, ORIGIN)
        if args.enable_prefix_caching is not False:
            launch.set("enable_prefix_caching", False, "off under the anchored window", log=True)
        if current_platform.is_cpu():
            if "vision_config" in launch.checkpoint.config and args.mm_encoder_attn_backend is None:
                # vLLM gives Unlimited-OCR's encoder FlashAttention even here.
                launch.set("mm_encoder_attn_backend", "TORCH_SDPA", "the only one on a CPU")
        elif args.attention_config.backend is None:
            launch.set("attention_backend", BACKEND, ORIGIN)
        launch.enable(self.name, window=window, kernels=launch.settings.kernels)
        launch.note("anchored_window", window, source)

    def check_config(self, launch: Launch, config: Any) -> None:
        model = config.model_config
        if self.name in launch.plugins:
            _refuse(launch, [*_in_model(config), *_in_engine(launch, config)])
        elif model.rswa_window is not None:
            raise StartupError(
                f"This model's config sets rswa_window to {model.rswa_window}, with which vLLM may "
                "free cache that its attention still reads. Galley serves that window only when "
                f"told to: add --anchored-window {model.rswa_window}."
            )

    def install(self, options: Options) -> None:
        # Not CUSTOM: the CPU platform ignores that choice, and some architectures refuse it.
        register_backend(AttentionBackendEnum.TRITON_ATTN, _GPU_BACKEND)
        register_backend(AttentionBackendEnum.CPU_ATTN, _CPU_BACKEND)

    def report(self, worker: Any, options: Options) -> dict[str, Any]:
        from .backend import report

        return report(worker, options["window"])


def _window(launch: Launch) -> tuple[int | None, str]:
    """The window, and what set it."""
    if (flag := launch.settings.anchored_window) is not None:
        return flag, "--anchored-window"
    return launch.recipe.anchored_window, launch.recipe.origin("anchored_window")


def _refuse(launch: Launch, reasons: list[str]) -> None:
    if reasons:
        window, source = _window(launch)
        raise StartupError(
            f"The anchored window of {window} tokens (set by {source}) cannot be served: "
            f"{'; '.join(reasons)}. Change that, or serve without the window."
        )


def _in_flags(launch: Launch, window: int) -> Iterator[str]:
    """The operator's choices that `configure` would otherwise override."""
    args = launch.args

    def chosen(name: str) -> Any:
        explicit = name in launch.given or launch.recipe.from_operator(f"engine.{name}")
        return getattr(args, name) if explicit else None

    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"it runs on NVIDIA GPUs and on CPUs, not on {current_platform.device_name}"
    if chosen("enable_prefix_caching"):
        yield (
            "--enable-prefix-caching would reuse, as a later prompt, cache that was computed "
            "under the window"
        )
    if isinstance(launch.settings.mtp, int):
        yield f"--mtp {launch.settings.mtp} asks for drafts, which are not made under the window"
    elif args.speculative_config or args.spec_method or args.spec_model or args.spec_tokens:
        yield "speculative decoding asks for drafts, which are not made under the window"
    attention = args.attention_config
    backends = (
        chosen("attention_backend"),
        attention.backend,
        *attention.backend_per_kind.values(),
    )
    for name in (str(getattr(backend, "name", backend)).upper() for backend in backends if backend):
        if name not in ("AUTO", BACKEND, "CPU_ATTN"):
            yield f"it brings its own attention backend, so {name} cannot be chosen"
    if (theirs := (args.hf_overrides or {}).get("rswa_window", window)) != window:
        yield f"--hf-overrides sets rswa_window to {theirs!r}"


def _in_model(vllm_config: Any) -> Iterator[str]:
    """Conflicts that the config shows. The backend refuses the rest as each layer is built."""
    model = vllm_config.model_config
    layer_types = getattr(model.hf_text_config, "layer_types", None)
    slides = "sliding_attention" in layer_types if layer_types else model.get_sliding_window()
    found = {
        "latent attention (MLA)": model.use_mla,
        "state-space or linear-attention layers": model.is_hybrid or model.is_attention_free,
        "an encoder and a decoder": model.is_encoder_decoder,
        "attention that looks ahead": (
            model.is_mm_prefix_lm
            or model.is_diffusion
            or vllm_config.attention_config.use_non_causal
        ),
        "a sliding window of its own": slides and not model.disable_sliding_window,
        "chunked attention": model.attention_chunk_size,
        "ALiBi": model.uses_alibi,
    }
    for what, present in found.items():
        if present:
            yield f"it needs plain causal attention, and this model has {what}"
    if (
        current_platform.is_cuda()
        and model.get_head_size() > MAX_GPU_HEAD_SIZE
        and not model.use_mla
    ):
        yield f"its kernel takes heads of up to {MAX_GPU_HEAD_SIZE}, not {model.get_head_size()}"


def _in_engine(launch: Launch, vllm_config: Any) -> Iterator[str]:
    cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
    dtype = str(vllm_config.model_config.dtype).removeprefix("torch.")
    if current_platform.is_cuda() and dtype not in ("float16", "bfloat16"):
        yield f"on a GPU it needs --dtype float16 or bfloat16, not {dtype}"
    if cache.cache_dtype not in ("auto", dtype):
        yield f"it needs a cache in the model's {dtype} (--kv-cache-dtype), not {cache.cache_dtype}"
    if cache.block_size % 16:
        yield f"it needs a --block-size that is a multiple of 16, not {cache.block_size}"
    conflicts = {
        "prefix caching": cache.enable_prefix_caching,
        "speculative decoding": vllm_config.speculative_config and "drafts" not in launch.plugins,
        "a KV connector or KV offloading": (
            cache.kv_offloading_size
            or getattr(vllm_config.kv_transfer_config, "kv_connector", None)
        ),
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "context parallelism": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        # vLLM drops the anchors when it splits a batch.
        "micro-batches (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    yield from (f"it does not run together with {what}" for what, on in conflicts.items() if on)
