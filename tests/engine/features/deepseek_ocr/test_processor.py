"""From a file to the engine's inputs, through vLLM's processor machinery but with no engine."""

import asyncio
import contextlib
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import PreTrainedTokenizerFast
from vllm.config.multimodal import MultiModalConfig
from vllm.multimodal.cache.base import MultiModalProcessorOnlyCache
from vllm.multimodal.processing import InputProcessingContext
from vllm.transformers_utils.processors.deepseek_ocr import count_tiles
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from galley.kernels.bicubic_resize import reference
from galley.server.documents import encoding
from galley.server.engine.features.deepseek_ocr import frontend, pixels, processor
from galley.server.engine.features.deepseek_ocr.encoder import normalise
from galley.server.engine.features.deepseek_ocr.model import cut
from galley.server.engine.features.deepseek_ocr.modes import MODES, lay_out
from support.ocr.pages import saved
from support.ocr.towers import authors_inputs, noise
from support.shapes import byte_tokenizer

TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(512))


def build(kind=processor.Info, crop_limit=9):
    mm_config = MultiModalConfig()
    config = SimpleNamespace(
        model="ocr",
        max_model_len=8192,
        multimodal_config=mm_config,
        get_multimodal_config=lambda: mm_config,
    )
    info = kind(InputProcessingContext(config, TOKENIZER))
    info.options = {"image_mode": "gundam", "max_crops": 6, "crop_limit": crop_limit}
    info.options["kernels"] = True
    return processor.Processor(info, processor.DummyInputs(info))


def process(images, kind=processor.Info, cache=None, **asked):
    ours = build(kind)
    prompt = TOKENIZER.encode("<image>\n" * len(images) + "Go.")
    return ours(prompt, ours.info.parse_mm_data({"image": images}), None, asked, cache)


def counts(result):
    return [place.length for place in result["mm_placeholders"]["image"]]


@pytest.mark.parametrize(
    ("size", "mode", "crops"),
    [
        ((1240, 1754), "gundam", 6),
        ((1921, 1080), "gundam", 9),
        ((640, 333), "gundam", 6),
        ((1, 1), "gundam", 6),
        ((1100, 769), "ocr-2", 6),
        *(((701, 455), mode, 6) for mode in ("tiny", "small", "base", "large")),
        ((455, 702), "base", 6),
    ],
)
@pytest.mark.parametrize("resize", [None, reference.resize], ids=["frontend", "worker"])
def test_pixels_are_the_authors_bit_for_bit(size, mode, crops, resize, monkeypatch):
    monkeypatch.setattr(processor, "uses_kernels", lambda _: resize is not None)
    image = noise(*size)
    if mode == "ocr-2":
        result, tile = process([image], processor.Ocr2Info), 768
    else:
        result, tile = process([image], image_mode=mode, max_crops=crops), 640
    (item,) = result["mm_kwargs"]["image"]
    sent = MsgpackDecoder(type(item)).decode(MsgpackEncoder().encode(item)).get_data()
    assert sent["pages"].dtype == sent["sheets"].dtype == torch.uint8
    page, sheet = pixels.unpack(pixels.Packed(**sent), resize)

    expected = authors_inputs(image, mode, crops)
    assert torch.equal(normalise(page[None], torch.float32), expected["pixel_values"])
    if len(expected["images_crop"]):
        tiles = normalise(cut(sheet, tile), torch.float32)
        assert torch.equal(tiles, expected["images_crop"])
    else:
        assert len(sheet) == 0


@pytest.mark.parametrize("size", [(701, 455), (3, 400), (70_000, 3)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_drawn_page_reaches_the_engine_as_its_file_would(size, mode, on_gpu, monkeypatch):
    monkeypatch.setattr(processor, "uses_kernels", lambda _: on_gpu)
    image = noise(*size).convert(mode).convert("RGB")
    drawn, file = (process([page]) for page in (encoding.pixels(image, size), image))
    assert counts(drawn) == counts(file)
    sent = (result["mm_kwargs"]["image"][0].get_data() for result in (drawn, file))
    torch.testing.assert_close(*sent, atol=0, rtol=0)


def test_the_frontend_and_the_worker_resize_a_tall_image_alike():
    image, layout = noise(300, 900), lay_out(300, 900, MODES["tiny"], 6)
    early, _ = pixels.unpack(pixels.pack(image, layout, worker_resizes=False), None)
    late, _ = pixels.unpack(pixels.pack(image, layout, worker_resizes=True), reference.resize)
    assert torch.equal(early, late)


@pytest.mark.parametrize(("speck", "channels"), [((9, 9, 9), 1), ((9, 9, 8), 3), ((9, 8, 9), 3)])
def test_a_grey_image_travels_as_one_channel_and_gives_the_same_views(speck, channels):
    image = noise(700, 400).convert("L").convert("RGB")
    image.putpixel((699, 399), speck)
    layout = lay_out(*image.size, MODES["gundam"], 2)
    packed = pixels.pack(image, layout, worker_resizes=True)
    assert packed.pages.shape == (400, 700, channels)
    early = pixels.unpack(pixels.pack(image, layout, worker_resizes=False), None)
    torch.testing.assert_close(pixels.unpack(packed, reference.resize), early, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("size", "mode", "whole"),
    [
        ((2480, 3508), "gundam", True),
        ((2480, 3508), "base", False),
        ((3000, 4000), "gundam", False),
        ((20, 2100), "tiny", False),
    ],
)
def test_only_an_image_of_modest_size_travels_whole(size, mode, whole):
    packed = pixels.pack(
        Image.new("RGB", size, "red"), lay_out(*size, MODES[mode], 6), worker_resizes=True
    )
    assert (packed.pages.shape == (size[1], size[0], 3)) == whole


# Multiples of 80 make exact ties between grids common.
SIDES = st.integers(1, 6000) | st.integers(1, 60).map(lambda n: 80 * n)


@settings(max_examples=300)
@given(SIDES, SIDES, st.sampled_from([2, 3, 4, 6, 9, 32]))
def test_the_grid_is_the_authors(width, height, crops):
    layout = lay_out(width, height, MODES["gundam"], crops)
    expected = count_tiles(width, height, max_num=crops) if max(width, height) > 640 else (0, 0)
    assert (layout.columns, layout.rows) == expected


def test_each_image_gets_its_own_placeholders():
    result = process([noise(1280, 640), noise(64, 64)])
    assert counts(result) == [483, 273]
    first, second = (TOKENIZER.encode("<image>" * n + "\n") for n in (483, 273))
    assert result["prompt_token_ids"] == [*first, *second, *TOKENIZER.encode("Go.")]


def test_the_processor_cache_keeps_modes_apart():
    cache = MultiModalProcessorOnlyCache(build().info.ctx.model_config)
    one, other = noise(700, 350), noise(64, 64)
    for mode, tokens, side in [("tiny", 73, 512), ("base", 273, 1024), ("tiny", 73, 512)]:
        result = process([one], cache=cache, image_mode=mode)
        assert counts(result) == [tokens]
        assert result["mm_kwargs"]["image"][0]["sizes"].data[0] == side
    process([one], cache=cache)
    assert counts(process([other, one], cache=cache)) == [273, 483]
    assert cache.make_stats().hits == 2


def test_a_prompt_that_has_lost_a_placeholder_is_refused():
    ours = build()
    with pytest.raises(ValueError, match="0 <image> placeholders for 1 images"):
        ours(TOKENIZER.encode("Go."), ours.info.parse_mm_data({"image": [noise(8, 8)]}))


@pytest.mark.parametrize(
    ("size", "tokens"), [((1, 5000), 933), ((5000, 1), 883), ((1, 300_000), 933)]
)
def test_a_sliver_is_still_seen(size, tokens):
    result = process([Image.new("RGB", size, "black")])
    assert counts(result) == [tokens]
    assert int((result["mm_kwargs"]["image"][0]["pages"].data == 0).sum()) == 1024 * 3


@pytest.mark.parametrize(
    ("kind", "limit", "tokens"),
    [(processor.Info, 9, 1263), (processor.Info, 32, 3793), (processor.Ocr2Info, 6, 1121)],
)
def test_memory_is_profiled_with_the_largest_grid(kind, limit, tokens):
    ours = build(kind, limit)
    assert counts(ours.get_dummy_mm_inputs({"image": 1})) == [tokens]
    assert ours.info.get_mm_max_tokens_per_item(8192, {"image": 1}) == {"image": tokens}


@pytest.mark.parametrize(
    "asked",
    [
        {"base_size": 512},
        {"image_mode": "huge"},
        {"image_mode": ["tiny"]},
        {"max_crops": 10},
        {"max_crops": 1},
        {"max_crops": 6.0},
    ],
)
def test_options_that_slip_past_the_gateway_are_refused(asked):
    with pytest.raises(ValueError, match=r"tiny, small, base, large, gundam.*2 to 9"):
        process([noise(8, 8)], **asked)


def test_files_are_read_as_a_viewer_shows_them():
    read = frontend.PageReader().load_bytes
    deep = Image.fromarray(np.array([[0, 32896, 65535]], np.uint16))
    assert np.asarray(read(saved(deep, "PNG")))[0, :, 0].tolist() == [0, 128, 255]
    clear = Image.new("RGBA", (1, 1), (0, 0, 0, 0))
    assert read(saved(clear, "PNG")).getpixel((0, 0)) == (255, 255, 255)

    exif = Image.Exif()
    exif[0x0112] = 6
    turned = read(saved(Image.new("CMYK", (1280, 640)), "JPEG", exif=exif))
    assert counts(process([turned])) == [493]  # 1x2 tiles; lying down it has 483 tokens.
    with pytest.raises(ValueError, match="cut off"):
        read(saved(noise(64, 64), "PNG")[:2000])


def test_pages_are_resized_side_by_side_unless_a_cache_needs_their_order(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    cached = SimpleNamespace(mm_processor_cache=object(), _process_multimodal_async="vLLM's")
    frontend.resize_in_parallel(cached)
    assert cached._process_multimodal_async == "vLLM's"

    async def two_at_once():
        return await asyncio.gather(*(plain._process_multimodal_async(60) for _ in range(2)))

    with contextlib.ExitStack() as resources:
        meet = threading.Barrier(2).wait
        plain = SimpleNamespace(
            mm_processor_cache=None, _resources=resources, _process_multimodal=meet
        )
        plain._process_multimodal_async = "vLLM's"
        frontend.resize_in_parallel(plain)
        assert sorted(asyncio.run(two_at_once())) == [0, 1]
