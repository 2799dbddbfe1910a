"""The DeepSeek-OCR family through `galley serve`, with random weights.

The vision towers always have their real size. The decoder has it on a GPU, and is small elsewhere.
"""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from PIL import Image

from support import serving, shapes
from support.ocr import checkpoint
from support.ocr.chat import (
    AROUND_THE_IMAGE,
    LAUNCH_LINE,
    TASK,
    ask,
    blank,
    distance,
    image,
    image_tokens,
    recipe,
    said,
    text,
    tokenize,
)
from support.ocr.pages import picture, prose, report
from tests.conftest import HAS_GPU
from tests.engine.features.deepseek_ocr.test_modes import GOLDEN, UNTILED

pytestmark = pytest.mark.full

BOS, IMAGE, TD, END_TD = 0, 128815, 128821, 128822
ROOM = shapes.gpu_flags(cache_gb=1.0) if HAS_GPU else ["--enforce-eager"]
PART_OF_THE_CARD = shapes.gpu_flags(cache_gb=0.5, graphs=False) if HAS_GPU else []
STOCK_FLAGS = ["--no-enable-prefix-caching", "--mm-processor-cache-gb", "0", *PART_OF_THE_CARD]
SHAPE = "deepseek-ocr" if HAS_GPU else "deepseek-ocr-small"
ENGINES = {
    "ocr": (serving.serve, SHAPE, ROOM),
    "default": (serving.serve, SHAPE, ROOM[:-2]),
    "launch-line": (serving.serve, "deepseek-ocr-small", [*LAUNCH_LINE.split(), *PART_OF_THE_CARD]),
    "ocr-2": (serving.serve, "deepseek-ocr-2-small", ROOM),
    "stock": (serving.stock, "deepseek-ocr-small", ["--dtype", "float16", *STOCK_FLAGS]),
}


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    """Finds a server by name. On a GPU all load side by side; on the CPU one runs at a time."""
    folder = tmp_path_factory.mktemp("ocr")
    logs, running = Path(os.environ.get("SERVER_LOGS", folder)), {}

    def start(name):
        serve, shape, flags = ENGINES[name]
        model = folder / shape
        if not model.exists():
            checkpoint.write(shape, model)
        env = {"TRITON_ALLOW_NON_CONSTEXPR_GLOBALS": "1"} if name == "stock" else {}
        starting = serve(model, *flags, env=env, wait=False, log=logs / f"{name}.log")
        running[name] = stack.enter_context(starting)

    def find(name):
        if name not in running:
            stack.close()
            running.clear()
            start(name)
        running[name].wait_ready()
        return running[name]

    with contextlib.ExitStack() as stack:
        if HAS_GPU:
            tests = [item for item in request.session.items if item.module is request.module]
            for name in ENGINES:
                if any(name.replace("-", "_") in item.fixturenames for item in tests):
                    start(name)
        yield find
    shutil.rmtree(folder)


@pytest.fixture
def ocr(engine):
    return engine("ocr")


@pytest.fixture
def default(engine):
    return engine("default")


@pytest.fixture
def launch_line(engine):
    return engine("launch-line")


@pytest.fixture
def ocr_2(engine):
    return engine("ocr-2")


@pytest.fixture
def stock(engine):
    return engine("stock")


@pytest.fixture(scope="module")
def page():
    """A4 on a GPU. On the CPU, half of a smaller one: two tiles instead of six."""
    if HAS_GPU:
        return image(picture(report(1), dpi=150)), 903
    return image(picture(report(1), dpi=100).crop((0, 0, 827, 414))), 483


def test_the_specified_token_counts_hold(ocr):
    for size, (six, nine, *_) in GOLDEN.items():
        part = blank(*size)
        assert tokenize(ocr, part).count(IMAGE) == six
        assert tokenize(ocr, part, max_crops=9).count(IMAGE) == nine
        if HAS_GPU:
            assert image_tokens(ask(ocr, part, length=1)) == six
            assert image_tokens(ask(ocr, part, length=1, max_crops=9)) == nine


def test_the_prompt_is_raw_with_the_image_first(ocr):
    def prompt(*parts):
        tokens = tokenize(ocr, *parts, image_mode="tiny")
        assert tokens.count(BOS) == 1
        return ocr.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    part, start = blank(8, 8), shapes.BOS + "<image>" * 73 + "\n"
    assert prompt(part) == start + TASK
    assert prompt(text("Free OCR."), part) == prompt(part, text("Free OCR.")) == start + "Free OCR."
    assert prompt(*[part] * 8).count("<image>") == 8 * 73


def test_the_default_gives_the_same_bytes_as_gundam(ocr, page):
    part, tokens = page
    default, named = ask(ocr, part), ask(ocr, part, image_mode="gundam")
    assert image_tokens(default) == tokens
    assert said(default) == said(named)


def test_a_request_repeated_three_times_gives_the_same_bytes(ocr, page):
    options = {"length": 200} if HAS_GPU else {"image_mode": "tiny"}
    assert len({said(ask(ocr, page[0], **options)) for _ in range(3)}) == 1


def test_the_reply_depends_on_the_pixels(ocr):
    one, other = (image(picture(prose(seed), dpi=50)) for seed in (1, 2))
    assert said(ask(ocr, one, image_mode="tiny")) != said(ask(ocr, other, image_mode="tiny"))


def test_five_modes_at_once_are_all_answered(ocr, page):
    part, tiled = page
    expected = UNTILED | {"gundam": tiled}
    with ThreadPoolExecutor(len(expected)) as pool:
        replies = list(pool.map(lambda mode: ask(ocr, part, image_mode=mode), expected))
    assert [image_tokens(reply) for reply in replies] == list(expected.values())
    assert [reply.usage.completion_tokens for reply in replies] == [16] * 5
    assert len({said(reply) for reply in replies}) == 5


def test_the_blocker_is_on_spares_table_cells_and_can_be_turned_off(ocr):
    def tokens(favourite, **rule):
        extra = {"logit_bias": {favourite: 100}, "vllm_xargs": rule or None}
        return ask(ocr, text("x"), length=32, extra=extra).choices[0].token_ids

    blocked = tokens(300)
    assert blocked[:30] == [300] * 30
    assert blocked[30] != 300
    assert tokens(TD) == [TD] * 32
    assert tokens(END_TD) == [END_TD] * 32
    assert tokens(300, ngram_size=0) == [300] * 32


def test_markup_is_kept(ocr):
    reply = ask(ocr, text("x"), length=2, extra={"logit_bias": {TD: 100}})
    assert reply.choices[0].message.content == "<td><td>"


def test_the_default_length_is_the_room_left(ocr):
    if not HAS_GPU:
        assert recipe(ocr)["defaults.max_tokens"] == 8192
        return
    extra = {"repetition_detection": {"max_pattern_size": 0}, "ignore_eos": True}
    messages = [{"role": "user", "content": [blank(8, 8), text("x" * 7800)]}]
    reply = ocr.client.chat.completions.create(model=ocr.model, messages=messages, extra_body=extra)
    assert reply.usage.total_tokens == 8192


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ({"image_mode": "huge"}, "tiny.*small.*base.*large.*gundam"),
        ({"base_size": 512, "image_size": 512, "crop_mode": False}, "image_mode.*max_crops"),
        ({"max_crops": 10}, "2.*9"),
        ({"max_crops": True}, "2.*9"),
    ],
)
def test_other_options_get_a_400_with_the_choices(ocr, options, choices):
    with pytest.raises(openai.BadRequestError, match=choices):
        ask(ocr, blank(8, 8), **options)


def test_what_does_not_fit_gets_a_400(ocr):
    with pytest.raises(openai.BadRequestError, match="at most 8 images"):
        ask(ocr, *[blank(8, 8)] * 9)
    with pytest.raises(openai.BadRequestError, match="8192"):
        ask(ocr, *[blank(1400, 1400)] * 8, max_crops=9)
    cut = {"truncate_prompt_tokens": 5, "truncation_side": "left"}
    with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens"):
        ask(ocr, blank(8, 8), extra=cut)


def test_odd_images_are_answered(ocr):
    parts = [blank(1, 1), blank(1, 65_535)]
    reply = ask(ocr, *parts, image_mode="tiny")
    assert image_tokens(reply) == 2 * 73 + 1
    with pytest.raises(openai.APIStatusError, match="65,535"):
        ask(ocr, blank(1, 70_000), image_mode="tiny")


@pytest.mark.gpu
def test_no_image_stops_the_engine(ocr):
    halves = Image.new("RGB", (1280, 1280), "white")
    halves.paste("black", (0, 0, 640, 1280))  # Its pixels sum to zero, which stops vLLM.
    assert image_tokens(ask(ocr, image(halves))) == 693
    sizes = [(1, 1), (1, 641), (641, 1), (2, 9000), (639, 641), (8900, 8900)]
    asked = [(part, mode) for part in map(blank, *zip(*sizes, strict=True)) for mode in UNTILED]
    asked += [(blank(*size), "gundam") for size in sizes]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda each: ask(ocr, each[0], image_mode=each[1], max_crops=9), asked)
        assert {reply.usage.completion_tokens for reply in replies} == {16}
    assert ask(ocr, *[blank(1240, 1754)] * 8).usage.prompt_tokens == 8 * 904 - 1 + AROUND_THE_IMAGE


def test_the_engine_runs_as_the_recipe_says(ocr):
    values = recipe(ocr)
    assert values["engine.enable_prefix_caching"] is False
    assert values["engine.mm_processor_cache_gb"] == 0
    (worker,) = values["workers"]
    assert "blocker" in worker
    assert worker["deepseek_ocr"]["attention"] == ("galley" if HAS_GPU else "vllm")
    assert bool(worker["deepseek_ocr"]["graphs"]) == HAS_GPU


def test_the_documented_launch_line_works_with_our_blocker(launch_line):
    extra = {"logit_bias": {300: 100}, "vllm_xargs": {"ngram_size": 3, "window_size": 9}}
    reply = ask(launch_line, blank(300, 200), length=4, extra=extra, image_mode="tiny")
    assert image_tokens(reply) == 73
    assert [token == 300 for token in reply.choices[0].token_ids] == [True, True, True, False]


@pytest.mark.gpu
def test_a_page_reads_as_in_stock_vllm(launch_line, stock):
    page, other = (image(picture(each, dpi=150)) for each in (report(1), prose(1)))
    theirs = ask(stock, page, text(TASK), extra={"temperature": 0})
    ours = ask(launch_line, page)
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    near, far = distance(ours, theirs), distance(ask(launch_line, other), theirs)
    print(f"log-probabilities differ by {near:.4f}, and for another page by {far:.4f}")
    assert near < far / 4


def test_ocr_2_has_its_own_counts_and_values(ocr_2, page):
    for size, (*_, tokens) in GOLDEN.items():
        assert tokenize(ocr_2, blank(*size)).count(IMAGE) == tokens
    part, tokens = (page[0], 1121) if HAS_GPU else (blank(300, 200), 257)
    reply = ask(ocr_2, part, length=22, extra={"logit_bias": {300: 100}})
    assert image_tokens(reply) == tokens
    assert [token == 300 for token in reply.choices[0].token_ids[:21]] == [True] * 20 + [False]
    with pytest.raises(openai.BadRequestError, match="max_crops"):
        ask(ocr_2, part, image_mode="base")


@pytest.mark.gpu
def test_graphs_that_hold_prompts_give_the_same_replies(default, ocr):
    assert max(recipe(default)["engine.cudagraph_capture_sizes"]) == 8192
    assert "default MoE config" not in default.log()
    pages = [image(picture(report(seed), dpi=100)) for seed in range(12)]

    def replies(server):
        """Of unlike lengths, so that prompts join steps that decode."""
        with ThreadPoolExecutor(5) as pool:
            return list(pool.map(lambda n: ask(server, pages[n], length=8 + 5 * n), range(12)))

    compared = 0
    for pair in zip(replies(default), replies(ocr), strict=True):
        assert distance(*pair) < 0.1
        for ours, theirs in zip(*(each.choices[0].logprobs.content for each in pair), strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=0.3)
            compared += 1
            if ours.token != theirs.token:  # a near-tie, by the line above
                break
    assert compared > 100
