"""vLLM's multimodal processor for the family: bytes and placeholders from one layout."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from transformers import BatchFeature
from typing_extensions import override
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
    PromptReplacement,
)
from vllm.platforms import current_platform

from galley.recipes.schema import MIN_CROPS
from galley.server.engine.base.feature import Options, enabled
from galley.server.engine.base.images import TakesArrays

from . import pixels
from .modes import MODES, OCR2_MODES, Layout, Mode, lay_out

PLACEHOLDER = "<image>"


def uses_kernels(options: Options) -> bool:
    return bool(options["kernels"] and current_platform.is_cuda())


class Info(BaseProcessingInfo, TakesArrays):
    modes: ClassVar[Mapping[str, Mode]] = MODES

    @cached_property
    def options(self) -> Options:
        return enabled()["deepseek_ocr"]

    @cached_property
    def placeholder_id(self) -> int:
        return int(self.get_tokenizer().convert_tokens_to_ids(PLACEHOLDER))

    @property
    def largest(self) -> Layout:
        """One column of tiles has the most row ends, and so the most tokens."""
        return Layout(self.modes["gundam"], 1, self.options["crop_limit"])

    @override
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    @override
    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        return {"image": self.largest.tokens}

    def layouts(self, items: Any, asked: Mapping[str, Any]) -> list[tuple[pixels.Page, Layout]]:
        """Checks `asked` again after the gateway, since a wrong token count crashes the engine."""
        choice = {key: self.options[key] for key in ("image_mode", "max_crops")} | dict(asked)
        name, crops = choice.pop("image_mode"), choice.pop("max_crops")
        allowed = range(MIN_CROPS, self.options["crop_limit"] + 1)
        if choice or name not in list(self.modes) or type(crops) is not int or crops not in allowed:
            raise ValueError(
                f"mm_processor_kwargs takes image_mode ({', '.join(self.modes)}) and "
                f"max_crops ({allowed[0]} to {allowed[-1]}), not {dict(asked)}."
            )
        images = items["image"].get_all() if "image" in items else []
        if not all(isinstance(image, Image.Image | np.ndarray) for image in images):
            raise ValueError("This model takes image files, not embeddings or references to them.")
        mode = self.modes[name]
        return [(image, lay_out(*pixels.size_of(image), mode, crops)) for image in images]


class Ocr2Info(Info):
    modes = OCR2_MODES


class DummyInputs(BaseDummyInputsBuilder):
    @override
    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return PLACEHOLDER * mm_counts.get("image", 0)

    @override
    def get_dummy_mm_data(self, seq_len: int, mm_counts: Any, mm_options: Any) -> dict[str, Any]:
        layout = self.info.largest
        size = (layout.columns * layout.mode.tile, layout.rows * layout.mode.tile)
        return {"image": [Image.new("RGB", size, "white")] * mm_counts.get("image", 0)}


class Processor(BaseMultiModalProcessor):
    @override
    def get_dummy_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """Memory is profiled with the most that a request may ask for, not with the default."""
        inputs = super().get_dummy_inputs(*args, **kwargs)
        inputs.hf_processor_mm_kwargs = {
            "image_mode": "gundam",
            "max_crops": self.info.largest.rows,
        }
        return inputs

    @override
    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        images = inputs.mm_data_items.get_count("image", strict=False)
        if (places := inputs.prompt.count(self.info.placeholder_id)) < images:
            raise ValueError(
                f"The prompt has {places} {PLACEHOLDER} placeholders for {images} images. "
                "Leave out truncate_prompt_tokens, or the chat template that drops them."
            )
        return super().apply(inputs, timing_ctx)

    @override
    def _apply_hf_processor_main(self, mm_items: Any, hf_kwargs: Mapping[str, object]) -> Any:
        packed = [
            pixels.pack(image, layout, worker_resizes=uses_kernels(self.info.options))
            for image, layout in self.info.layouts(mm_items, hf_kwargs)
        ]
        return BatchFeature(pixels.by_field(packed) if packed else {})

    @override
    def _get_mm_fields_config(self, hf_inputs: Any, hf_processor_mm_kwargs: Any) -> dict[str, Any]:
        # Items of unlike shapes reach the model as a list, so all modes share one batch.
        return {
            name: MultiModalFieldConfig.batched("image", keep_on_cpu=name == "sizes")
            for name in pixels.Packed._fields
        }

    @override
    def _get_prompt_updates(
        self, mm_items: Any, hf_processor_mm_kwargs: Mapping[str, object], out_mm_kwargs: Any
    ) -> Sequence[Any]:
        target = [self.info.placeholder_id]
        counts = [each.tokens for _, each in self.info.layouts(mm_items, hf_processor_mm_kwargs)]
        return [PromptReplacement("image", target, lambda index: target * counts[index])]
