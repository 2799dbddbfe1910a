import asyncio
import random
import re
from unittest import mock

import pytest

from galley.server.documents import jobs
from galley.server.documents.geometry import Box
from galley.server.documents.layer import Contents, Layer, Word
from galley.server.documents.pool import WorkerBugError
from galley.server.ocr import references
from galley.server.ocr.parsers import formats
from galley.server.ocr.references.scaffolds import SCAFFOLDS
from support.ocr import pages, replay

PROSE = "The surveyor counted the oak barrels in Bergen before dawn and wrote the sum down. " * 3
ROWS = [["Port", "Cargo", "Count"], ["Kyoto", "", "12"], ["Exeter", "oak barrels", "7"]]
every_format = pytest.mark.parametrize("name", formats.PARSERS)


def drawn(tmp_path, page):
    path = tmp_path / "page.pdf"
    path.write_bytes(pages.pdf([page]))
    drawing = jobs.PageRef(path, 0, 144, 10**8).draw(layer=True)
    return drawing.layer, Box(0, 0, *drawing.image.size)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    page = pages.Page()
    page.write(290, 810, "7")
    page.write(60, 120, "Notes on barrels", 18, "bold")
    y = page.paragraph(60, 150, 475, PROSE)
    y = page.paragraph(60, y, 475, "Another " + PROSE)
    page.write(60, y, "1. Weigh the first")
    page.write(60, y + 14, "2. Ship the second")
    page.table(60, 400, ROWS)
    return drawn(tmp_path_factory.mktemp("references"), page)


def written(name, layer, area):
    return references.write(name, layer, area).removesuffix(SCAFFOLDS[name])


def test_a_page_is_written_as_granite_docling_would(report):
    text = written("doctags", *report)
    assert re.sub(r"<loc_\d+>", "", text) == (
        "<doctag><section_header_level_1>Notes on barrels</section_header_level_1>\n"
        f"<text>{PROSE.strip()}</text>\n<text>Another {PROSE.strip()}</text>\n"
        "<unordered_list><list_item>1. Weigh the first</list_item>\n"
        "<list_item>2. Ship the second</list_item>\n</unordered_list>\n"
        "<otsl><ched>Port<ched>Cargo<ched>Count<nl><rhed>Kyoto<ecel><fcel>12<nl>"
        "<fcel>Exeter<fcel>oak barrels<fcel>7<nl></otsl>\n"
        "<page_footer>7</page_footer>\n</doctag><|end_of_text|>"
    )


@every_format
def test_each_format_is_one_that_its_parser_reads(report, name):
    layer, area = report
    blocks = formats.parse(name, written(name, layer, area), (area.width, area.height))
    assert [block.kind for block in blocks[:3]] == ["title", "text", "text"]
    assert blocks[1].content == PROSE.strip()
    assert "oak barrels" in next(block.content for block in blocks if block.kind == "table")
    if name not in ("markdown", "olmocr", "lighton"):
        assert blocks[0].box[:2] == pytest.approx((120, 212), abs=10)


def test_a_part_of_a_page_has_its_own_words_and_boxes(report):
    text = written("doctags", report[0], Box(120, 800, 820, 920))
    assert "Kyoto" in text
    assert "surveyor" not in text
    left, top, _, bottom = map(int, re.findall(r"<loc_(\d+)>", text))
    assert max(left, top, 500 - bottom) < 60


@every_format
def test_a_scan_gets_the_markup_and_its_hidden_text(tmp_path, name):
    page = pages.Page()
    page.commands.append("3 Tr")
    page.paragraph(60, 150, 475, PROSE)
    layer, area = drawn(tmp_path, page)
    assert not layer.text
    assert PROSE.strip() in references.write(name, layer, area)
    assert references.write(name, None, area) == SCAFFOLDS[name]


@pytest.mark.parametrize("name", ["doctags", "grounding", "dots", "chandra"])
def test_any_words_give_a_reference_of_bounded_size(name):
    rng = random.Random(0)
    texts = ["•", "$", "1.", "a", "Table 1", "word.", "x" * 300, "語"]
    words = []
    for at in range(references.MAX_WORDS + 100):
        left, top = at % 50 * 20, rng.choice([at // 50 * 5, at // 50 * 5, rng.randrange(900)])
        box = Box(left, top, left + rng.choice([0, 5, 900]), top + rng.choice([0, 4]))
        words.append(Word(rng.choice(texts), box, at // 2, at % 3, rng.choice([0, 4, 4, 500])))
    text = written(name, Layer.of(Contents(words), "hidden " * 50_000), Box(0, 0, 1000, 1000))
    assert len(text) == references.MAX_CHARACTERS


@pytest.mark.parametrize(
    ("drafts", "kind", "expected"),
    [
        (True, "pdf", "words"),
        (True, "png", "markup"),
        (True, "fault", "markup"),
        (False, "pdf", None),
    ],
)
def test_a_page_is_sent_with_its_reference(tmp_path, drafts, kind, expected):
    page, path = pages.Page(), tmp_path / "page"
    page.paragraph(60, 150, 475, PROSE)
    path.write_bytes(
        pages.saved(pages.picture(page), "PNG") if kind == "png" else pages.pdf([page])
    )
    content = f"<|ref|>text<|/ref|><|det|>[[90, 160, 900, 220]]<|/det|>\n{PROSE}"
    reply = {"choices": [{"finish_reason": "stop", "message": {"content": content}}]}
    ocr = replay.service("deepseek-ocr", None)
    ocr.gateway.read, run = mock.AsyncMock(return_value=reply), ocr.gateway.workers.run
    ocr.gateway.backend.takes_references = drafts

    async def failing(function, *arguments):
        if kind == "fault" and function is references.write:
            raise WorkerBugError("ValueError")
        return await run(function, *arguments)

    ocr.gateway.workers.run = failing
    read = asyncio.run(replay.first_page(ocr, path))
    assert (read.markdown, read.finish_reason) == (PROSE.strip(), "stop")
    sent = ocr.gateway.read.call_args_list[0].args[3]
    if expected == "words":
        assert f"<|/det|>\n{PROSE.strip()}" in sent
    else:
        assert sent == (expected and SCAFFOLDS["grounding"])
