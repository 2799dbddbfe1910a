"""Draws sheets of upright text, and of marks that are no text, as a scanner would give them."""

import gettext
import io
import math
import random
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SIDE = 400
EM = 26
# Debian's packages, each unpacked into a folder of its name.
PRINT = (
    "liberation2 liberation2 urw-base35 urw-base35 urw-base35 cmu cmu dejavu-core "
    "crosextra-carlito ebgaramond oldstandard gnutypewriter ocr-b blankenburg"
)
HAND = (
    "dkg-handwriting breip bwht dancingscript ecolier-court femkeklaver humor-sans kaushanscript "
    "kristi levien-typoscript rufscript sjfonts comic-neue"
)
_NOTO = {
    "ar": "Arabic", "fa": "Arabic", "he": "Hebrew", "th": "Thai", "hi": "Devanagari",
    "bn": "Bengali", "ta": "Tamil", "te": "Telugu",
}  # fmt: skip
# The share of the sheets, the languages, the packages, and the names of the fonts in them.
_KINDS = [
    (34, "en en en de fr es it", PRINT, "*"),
    (16, "en", HAND, "*"),
    (8, "digits", PRINT, "*"),
    (7, "ru ru uk el vi pl", "liberation2 dejavu-core crosextra-carlito", "*"),
    (19, "zh_CN zh_CN zh_TW ja ja ko", "noto-cjk", "*"),
    (3, "zh_CN zh_TW", "arphic-ukai", "*"),
    *((1.7, language, "noto-core", f"Noto*{name}-*") for language, name in _NOTO.items()),
]
_SYMBOLS = ("D050000L", "StandardSymbols", "Initials", "ocrb10", "ocrb5", "ocrb6")


def text(fonts: Path, rng: random.Random) -> Image.Image:
    """White on black, EM pixels high."""
    _, languages, packages, names = rng.choices(_KINDS, [kind[0] for kind in _KINDS])[0]
    language = rng.choice(languages.split())
    font = _font(rng.choice(_files(fonts / f"fonts-{rng.choice(packages.split())}", names)))
    sheet = Image.new("L", (SIDE, SIDE))
    draw = ImageDraw.Draw(sheet)
    square = language[:2] in ("zh", "ja", "ko")
    capitals, ruled, columns = (rng.random() < share for share in (0.15, 0.15, 0.15 * square))
    for at in range(0, SIDE, int(EM * rng.choice((1.05, 1.15, 1.2, 1.3, 1.5, 2, 2.6)))):
        line = _line(language, rng)[: 20 if square else 42]
        if columns:
            draw.text((at, -rng.randrange(EM)), line, 255, font, direction="ttb")
        else:
            draw.text((-rng.randrange(EM), at), line.upper() if capitals else line, 255, font)
        if ruled:
            draw.line((0, at, SIDE, at), rng.randint(80, 255), rng.randint(1, 2))
            draw.line((x := rng.randrange(SIDE), 0, x, SIDE), 255, 2)
    return _wobbled(sheet, rng) if packages == HAND else sheet


def marks(rng: random.Random) -> Image.Image:
    """Specks, rules, curves, shapes or grain."""
    if rng.random() < 0.3:
        noise = np.random.default_rng(rng.getrandbits(32))
        layers = [noise.random((side, side)) ** 3 * 255 for side in rng.sample(range(4, 200), 3)]
        big = [Image.fromarray(layer.astype(np.uint8)).resize((SIDE, SIDE)) for layer in layers]
        return Image.fromarray(np.array(big).mean(0).astype(np.uint8))
    sheet = Image.new("L", (SIDE, SIDE))
    draw, kinds, reach = ImageDraw.Draw(sheet), rng.sample(range(6), 2), rng.choice((40, 150, 400))
    for _ in range(rng.randint(10, 120)):
        x, y, shade, width = *rng.sample(range(SIDE), 2), rng.randint(60, 255), rng.randint(1, 4)
        box = (x, y, x + rng.randint(12, reach), y + rng.randint(12, reach))
        match rng.choice(kinds):
            case 0:
                draw.ellipse((x, y, x + rng.randint(1, 8), y + rng.randint(1, 8)), shade)
            case 1:
                draw.rectangle(box, rng.choice((None, None, shade)), shade, width)
            case 2:
                start, end = rng.sample(range(360), 2)
                draw.arc(box, start, end, shade, width)
            case 3:
                draw.line(box, shade, width)
            case 4:
                draw.polygon(rng.sample(range(SIDE), 6), shade)
            case _:
                for dot in range(x, box[2], 3 * width + 2):
                    draw.ellipse((dot, y, dot + width, y + width), shade)
    return sheet


def scanned(sheet: Image.Image, em: float, rng: random.Random, blur: float = 0) -> Image.Image:
    """Dark on light, skewed, blurred, noisy and compressed, with letters of `em` pixels."""
    slant, skew = rng.gauss(0, 0.05), math.radians(rng.gauss(0, 3))
    matrix = (1, slant + skew, 0, -skew, 1, 0)
    sheet = sheet.transform(sheet.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    size = (int(SIDE * em / EM * rng.uniform(0.85, 1.15)), int(SIDE * em / EM))
    sheet = sheet.resize(size).filter(ImageFilter.GaussianBlur(blur or rng.random() ** 2 * em / 20))
    noise = np.random.default_rng(rng.getrandbits(32))
    ink = np.asarray(sheet) / max(np.asarray(sheet).max(), 1)
    if not blur and em > 14 and rng.random() < 0.25:  # A fax, or a copy in black and white.
        ink = 1.0 * (ink + noise.normal(0, 0.08, ink.shape) > rng.uniform(0.22, 0.45))
    contrast = rng.choice((25, 60, 150, 220, 220))
    grain = noise.normal(0, rng.choice((0, 0, 0.03, 0.08, 0.16)), ink.shape)
    grey = 235 - contrast * (ink ** rng.uniform(0.6, 1.4) + grain)
    file = io.BytesIO()
    Image.fromarray(grey.clip(0, 255).astype(np.uint8)).save(
        file, "JPEG", quality=rng.choice((50, 75, 90, 100))
    )
    return Image.open(file)


def _wobbled(sheet: Image.Image, rng: random.Random) -> Image.Image:
    """No hand writes a letter the same way twice."""
    noise = np.random.default_rng(rng.getrandbits(32))
    coarse = [noise.normal(0, 1.5, (24, 24)).astype(np.float32) for _ in range(2)]
    shifts = np.array([Image.fromarray(field).resize(sheet.size) for field in coarse])
    rows, columns = (np.indices(sheet.size) + shifts).round().clip(0, SIDE - 1).astype(int)
    return Image.fromarray(np.asarray(sheet)[rows, columns])


def _line(language: str, rng: random.Random) -> str:
    if language != "digits":
        return " ".join(rng.choices(_sentences(language), k=5))
    forms = ("{:,.0f}", "{:.2f}", "${:,.2f}", "({:.0f})", "{:.1f}%", "{:02.0f}/07/20", "-{:.3f}")
    gap = " " * rng.randint(1, 5)
    return gap.join(rng.choice(forms).format(10 ** rng.uniform(0, 5)) for _ in range(9))


@cache
def _sentences(language: str) -> list[str]:
    """GTK's messages, which Debian's libgtk-3-common has in many languages."""
    wanted = ["de" if language == "en" else language]  # Its keys are English.
    catalog = gettext.translation("gtk30-properties", "/usr/share/locale", wanted)
    messages: dict[str, str] = catalog._catalog  # type: ignore[attr-defined]
    lines = messages if language == "en" else messages.values()
    return [" ".join(line.split()) for line in lines if 10 < len(str(line)) < 200]


@cache
def _files(folder: Path, names: str) -> list[Path]:
    files = sorted(folder.rglob(f"{names}.[ot]t[fc]"))
    return [file for file in files if not any(name in file.name for name in _SYMBOLS)]


@cache
def _font(path: Path) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, EM)
