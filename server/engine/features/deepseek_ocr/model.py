"""vLLM's three models, changed to take uint8 pixels of any mode."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import override
from vllm.model_executor.models.deepseek_ocr import DeepseekOCRForCausalLM
from vllm.model_executor.models.deepseek_ocr2 import DeepseekOCR2ForCausalLM
from vllm.model_executor.models.unlimited_ocr import UnlimitedOCRForCausalLM
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms import current_platform

from galley.server.engine.base.feature import enabled

from . import pixels
from .encoder import Encoder
from .modes import MODES, OCR2_MODES, PIXELS_PER_TOKEN, Mode
from .processor import DummyInputs, Info, Ocr2Info, Processor, uses_kernels


class Pages(torch.nn.Module):
    """A mixin, which must come before vLLM's class among a model's bases."""

    modes: ClassVar[dict[str, Mode]]

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        on_gpu = current_platform.is_cuda()
        dtype = vllm_config.model_config.dtype
        if current_platform.is_cpu() and not _native_on_this_cpu(dtype):
            dtype = torch.float32
            for name, child in self.named_children():
                if name != "language_model":
                    child.float()

        self.fused = uses_kernels(enabled()["deepseek_ocr"])
        sam: Callable[[torch.Tensor], torch.Tensor] = self.sam_model
        self.resize: pixels.Resize | None = None
        if self.fused:
            from galley.kernels.bicubic_resize.kernel import resize

            from .sam import FusedSam

            sam, self.resize = FusedSam(self.sam_model), resize
        self.encoder = Encoder(
            lambda views: self.projector(self.describe(views, sam(views))),
            {side for mode in self.modes.values() for side in (mode.side, mode.tile) if side},
            dtype,
            # A sharded tower talks to other workers, which only vLLM's own graphs may do.
            capture=on_gpu
            and not vllm_config.model_config.enforce_eager
            and vllm_config.parallel_config.tensor_parallel_size == 1,
            fused=sam if self.fused else None,
        )

    def describe(self, views: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        """The second tower: SAM's output [n, channels, g, g] to [n, g * g, features]."""
        semantic = self.vision_model(views, patches)[:, 1:]
        return torch.cat([semantic, patches.flatten(2).transpose(1, 2)], dim=-1)

    @override
    def embed_multimodal(
        self, *, pages: Sequence[torch.Tensor], sheets: Sequence[torch.Tensor], sizes: Any
    ) -> list[torch.Tensor]:
        """For each image: its tiles, the whole page, a separator."""
        tile = self.modes["gundam"].tile
        packed = map(pixels.Packed, pages, sheets, sizes)
        pages, sheets = zip(*(pixels.unpack(each, self.resize) for each in packed), strict=True)
        tiled = [cut(sheet, tile) for sheet in sheets if len(sheet)]
        features = self.encoder([*(page[None] for page in pages), *tiled])
        of_tiles = iter(features[len(pages) :])
        embeddings = []
        for page, sheet, whole in zip(pages, sheets, features, strict=False):
            parts = [self._sequence(next(of_tiles), tile, len(sheet) // tile)] if len(sheet) else []
            parts += [self._sequence(whole, len(page), 1), self.view_seperator[None]]
            embeddings.append(torch.cat(parts))
        return embeddings

    def _sequence(self, features: torch.Tensor, side: int, rows: int) -> torch.Tensor:
        """Flatten a grid of views: line by line if the mode has row ends, else view by view."""
        features = features.to(self.view_seperator.dtype)
        if not self.modes["gundam"].row_ends:
            return features.flatten(0, 1)
        tokens, width = side // PIXELS_PER_TOKEN, features.shape[-1]
        grid = features.view(rows, -1, tokens, tokens, width)
        lines = grid.transpose(1, 2).reshape(rows * tokens, -1, width)
        ends = self.image_newline.expand(len(lines), 1, width)
        return torch.cat([lines, ends], dim=1).flatten(0, 1)


def cut(sheet: torch.Tensor, tile: int) -> torch.Tensor:
    rows = len(sheet) // tile
    return sheet.view(rows, tile, -1, tile, 3).transpose(1, 2).reshape(-1, tile, tile, 3)


def _native_on_this_cpu(dtype: torch.dtype) -> bool:
    """Emulated 16-bit products are five to ten times slower than float32 ones."""
    if dtype == torch.float16:
        return bool(torch.cpu._is_amx_fp16_supported())
    return bool(torch.cpu._is_avx512_bf16_supported())


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=DummyInputs)
class DeepseekOcr(Pages, DeepseekOCRForCausalLM):
    modes = MODES


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=DummyInputs)
class UnlimitedOcr(Pages, UnlimitedOCRForCausalLM):
    modes = MODES


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Ocr2Info, dummy_inputs=DummyInputs)
class DeepseekOcr2(Pages, DeepseekOCR2ForCausalLM):
    modes = OCR2_MODES

    def describe(self, views: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        return self.qwen2_model(patches)
