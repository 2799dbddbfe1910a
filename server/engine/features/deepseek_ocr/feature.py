import math
from typing import Any, NamedTuple

from vllm import ModelRegistry
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON, tl

from galley.server.core.errors import StartupError
from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import patch

from .modes import MODES, OCR2_MODES, Mode

_RECIPE_KEYS = {"image_mode": "default_mode", "max_crops": "max_crops"}
_GRAPH_SIZES = (*(1, 2, 4, 8, 16, 32), *range(64, 512, 64), *range(512, 2048, 128))
# Up to the widest step: one outside a graph would compile the experts' kernel for its own size.
_GRAPH_SIZES += (*range(2048, 6144, 256), *range(6144, 8192 + 1, 512))
# Flags with which the operator has chosen the graphs, or may have ruled out FlashAttention 3.
_OWN_GRAPHS = {
    *("enforce_eager", "compilation_config", "optimization_level", "performance_mode"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size", "kv_cache_dtype"),
    *("attention_backend", "attention_config", "speculative_config", "spec_method"),
}


class Member(NamedTuple):
    model: str  # the class in model.py
    modes: dict[str, Mode]


ARCHITECTURES = {
    "DeepseekOCRForCausalLM": Member("DeepseekOcr", MODES),
    "DeepseekOCR2ForCausalLM": Member("DeepseekOcr2", OCR2_MODES),
    "UnlimitedOCRForCausalLM": Member("UnlimitedOcr", MODES),
}


class DeepseekOcrModes(Feature):
    for_any_model = True

    def configure(self, launch: Launch) -> None:
        if self.name not in launch.recipe.plugins:
            return
        names = launch.checkpoint.architectures
        if (architecture := next((name for name in names if name in ARCHITECTURES), None)) is None:
            raise StartupError(
                f"The recipe loads the {self.name} plugin, which serves only "
                f"{', '.join(ARCHITECTURES)}; this model is {', '.join(names)}. Use another recipe."
            )
        _check_tensor_parallel(launch)
        _adopt_processor_defaults(launch)
        if "anchored" not in launch.plugins:  # Its graphs hold only decoding.
            _capture_whole_steps(launch)
        if (launch.args.media_io_kwargs or {}).get("image"):
            raise StartupError(
                "For this model Galley decodes images itself, to RGB on white, so the `image` "
                "settings of --media-io-kwargs would do nothing. Leave them out."
            )
        ocr = launch.recipe.ocr
        if ocr is None or ocr.max_crops is None:
            raise StartupError(
                f"The {self.name} plugin needs `max_crops` and `max_crops_limit` under `ocr:` in "
                "the recipe. Put them back, or serve the model with --recipe none."
            )
        known = ARCHITECTURES[architecture].modes
        if unknown := [mode for mode in ocr.modes if mode not in known]:
            raise StartupError(
                f"The recipe offers the mode {unknown[0]}, but the encoder of {architecture} has "
                f"only {', '.join(known)}. Take it out of `ocr.modes`."
            )
        launch.enable(
            self.name,
            architecture=architecture,
            image_mode=ocr.default_mode or "gundam",
            max_crops=ocr.max_crops,
            crop_limit=ocr.max_crops_limit,
            kernels=launch.settings.kernels,
        )

    def check_config(self, launch: Launch, config: Any) -> None:
        if self.name in launch.plugins and config.compilation_config.cudagraph_mm_encoder:
            raise StartupError(
                "vLLM's encoder graphs (cudagraph_mm_encoder) know only one resolution mode. Leave "
                "that setting out: Galley captures its own, for every mode."
            )

    def install(self, options: Options) -> None:
        from . import frontend, model

        # Given a class's name, vLLM would start a child process to inspect it.
        name = options["architecture"]
        ModelRegistry.register_model(name, getattr(model, ARCHITECTURES[name].model))
        frontend.install()

    def install_worker(self, options: Options) -> None:
        from vllm.model_executor.models import deepencoder

        # vLLM's own attention kernel reads this global, which Triton takes only as a constexpr.
        if HAS_TRITON and isinstance(deepencoder.LOG2E, float):
            patch(deepencoder, "LOG2E", tl.constexpr(deepencoder.LOG2E))

    def report(self, worker: Any, options: Options) -> dict[str, Any]:
        from .model import Pages

        if not isinstance(model := worker.get_model(), Pages):
            raise RuntimeError(
                f"the worker runs {type(model).__module__}.{type(model).__name__}, "
                "which knows no resolution modes"
            )
        attention = "galley" if model.fused else "vllm"
        return {"attention": attention, "graphs": len(model.encoder.graphs)}


def _check_tensor_parallel(launch: Launch) -> None:
    size, config = launch.args.tensor_parallel_size, launch.checkpoint.text_config
    names = {"num_attention_heads": "attention heads", "intermediate_size": "MLP columns"}
    shared = {what: config[key] for key, what in names.items() if isinstance(config.get(key), int)}
    for what, count in shared.items():
        if size > 0 and count % size:
            most = math.gcd(*shared.values())
            sizes = " or ".join(str(n) for n in range(1, most + 1) if most % n == 0)
            raise StartupError(
                f"--tensor-parallel-size {size} does not divide the model's {count} {what}. "
                f"Use {sizes}; to put more GPUs to work, use --data-parallel-size."
            )


def _capture_whole_steps(launch: Launch) -> None:
    """The decoder is so small that launching a step takes longer than running it.

    FlashAttention 3 lets a graph hold prompts too, which leaves torch.compile nothing to gain.
    """
    on_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    if on_hopper and not _OWN_GRAPHS & (launch.given | launch.recipe.engine.keys()):
        compilation = launch.args.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.FULL
        reason = "whole steps in CUDA graphs, prompts too, without torch.compile"
        launch.set("cudagraph_capture_sizes", list(_GRAPH_SIZES), reason)


def _adopt_processor_defaults(launch: Launch) -> None:
    """Every request carries the recipe's mode, which would override the flag's."""
    given = launch.args.mm_processor_kwargs or {}
    if unknown := given.keys() - _RECIPE_KEYS.keys():
        raise StartupError(
            f"For this model --mm-processor-kwargs takes only {' and '.join(_RECIPE_KEYS)}; "
            f"got {', '.join(sorted(unknown))}. Choose the resolution with image_mode."
        )
    if given:
        values = {_RECIPE_KEYS[key]: value for key, value in given.items()}
        launch.override_recipe({"ocr": values}, "--mm-processor-kwargs")
