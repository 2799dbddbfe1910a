"""Which way a scan is up, and whether it is blank."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from galley.server.documents.pixels.page import examine, orientation, turned
from support.ocr import pages

SIZE = (1240, 1754)


def scan_of(page, seed=0):
    return Image.open(io.BytesIO(pages.scanned(page, seed))).convert("RGB")


def line(text="Received with thanks, 4 May", y=400):
    page = pages.Page()
    page.write(100, y, text)
    return pages.picture(page, 150).convert("L").resize(SIZE)


def on_paper(*layers, grain=4):
    """Each layer is a picture and the contrast that its black gets."""
    values = np.random.default_rng(0).normal(238, grain, SIZE[::-1])
    for layer, contrast in layers:
        values -= (255 - np.asarray(layer.resize(SIZE))) / 255 * contrast
    grey = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    return Image.open(io.BytesIO(pages.saved(grey, "JPEG", quality=70))).convert("RGB")


def drawn(draw):
    draw(ImageDraw.Draw(layer := Image.new("L", SIZE, 255)))
    return layer


def back(blur=0.8):
    page = pages.picture(pages.prose(1), 150).convert("L")
    return ImageOps.mirror(page).filter(ImageFilter.GaussianBlur(blur))


def dust(draw):
    rng = random.Random(0)
    for _ in range(300):
        x, y, side = rng.randrange(SIZE[0]), rng.randrange(SIZE[1]), rng.randint(0, 2)
        draw.rectangle((x, y, x + side, y + side), 0)


def holes(draw):
    draw.rectangle((0, 0, 14, SIZE[1]), 0)
    draw.line((700, 0, 700, SIZE[1]), 90, 2)
    for y in (640, 1110):
        draw.ellipse((50, y, 86, y + 36), 0)


def signature(draw):
    along = np.linspace(0, 40, 400)
    points = zip(600 + 7 * along + 18 * np.cos(along), 1200 + 25 * np.sin(1.3 * along), strict=True)
    draw.line(list(points), 0, 3)


UPRIGHT = {
    "prose": lambda: scan_of(pages.prose(0)),
    "small print": lambda: scan_of(pages.columns(1)),
    "a table and a chart": lambda: scan_of(pages.report(2)),
    "one line": lambda: on_paper((line(), 200)),
    "a fax": lambda: scan_of(pages.prose(3)).convert("L").point(lambda v: 255 * (v > 170)),
    "72 dpi": lambda: pages.picture(pages.prose(4), 72),
    "400 dpi": lambda: pages.picture(pages.prose(5), 400),
    "a negative": lambda: ImageOps.invert(scan_of(pages.prose(6))),
}


def cases(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.mark.parametrize("name", cases(UPRIGHT, "prose", "one line", "72 dpi"))
def test_a_scan_is_set_upright_from_every_turn(name):
    image = UPRIGHT[name]()
    assert [examine(turned(image, -turns)).turns for turns in range(4)] == [0, 1, 2, 3]


def test_a_page_without_letters_is_neither_turned_nor_doubted():
    page = pages.Page()
    page.chart(150, 200)
    scan = examine(scan_of(page))
    assert (scan.blank, scan.turns) == (False, 0)
    assert {finding.status for finding in orientation(scan)} <= {"checked"}


def test_a_mirrored_page_is_in_doubt():
    (finding,) = orientation(examine(ImageOps.mirror(scan_of(pages.prose(0)))))
    assert (finding.status, finding.kind) == ("doubt", "orientation")


BLANK = {
    "grain": lambda: on_paper(grain=10),
    "dust": lambda: on_paper((drawn(dust), 230)),
    "holes, a shadow and a streak": lambda: on_paper((drawn(holes), 230)),
    "uneven light": lambda: on_paper((Image.radial_gradient("L"), 70)),
    "show-through": lambda: on_paper((back(), 40)),
    "blurred show-through": lambda: on_paper((back(3), 40)),
    "show-through, upside down": lambda: on_paper((back().rotate(180), 40)),
}
WRITTEN = {
    "one faint line": lambda: on_paper((line(), 35)),
    "one faint line, sideways": lambda: turned(on_paper((line(), 35)), 1),
    "a faint line at the foot": lambda: on_paper((line(y=815), 50)),
    "a faint line among dust": lambda: on_paper((line(), 60), (drawn(dust), 230)),
    "a faint line over show-through": lambda: on_paper((line(y=700), 60), (back(), 40)),
    "one digit": lambda: on_paper((line("7"), 220)),
    "a signature in pencil": lambda: on_paper((drawn(signature), 60)),
    "yellow on white": lambda: ImageOps.colorize(drawn(signature), "yellow", "white"),
}


@pytest.mark.parametrize("name", cases(BLANK | WRITTEN, "dust", "one faint line", "one digit"))
def test_only_a_page_with_nothing_of_its_own_is_blank(name):
    assert examine((BLANK | WRITTEN)[name]()).blank == (name in BLANK)
