"""PDFs of known text, written from a seed, for the tests and the benchmarks."""

import io
import random
import textwrap
from dataclasses import dataclass, field

import pypdfium2
from PIL import Image, ImageFilter

A4 = (595.28, 841.89)
MARGIN = 60
FONTS = {"serif": "Times-Roman", "bold": "Helvetica-Bold", "sans": "Helvetica"}

WHO = "council, harbour master, night shift, surveyor, library, orchard, printer, ferry company"
DID = "ordered, inspected, returned, counted, repaired, shipped, weighed, insured, misplaced"
WHAT = "copper valves, oak barrels, ledgers, glass jars, survey maps, brass hinges, lanterns"
WHERE = "Lisbon, Quebec, Nairobi, Zagreb, Kyoto, Bergen, Valparaiso, Adelaide, Gdansk, Exeter"
WHEN = "before dawn, in March, after the flood, during the audit, last autumn, without delay"


@dataclass
class Page:
    """Drawing commands and the text that they show. Positions are points from the top left."""

    size: tuple[float, float] = A4
    commands: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    entries: str = ""
    resources: str = ""

    @property
    def text(self):
        return " ".join(self.lines)

    def write(self, x, y, text, size=11, font="serif"):
        literal = text.replace("\\", "\\\\").replace("(", "\\(").replace(")", "\\)")
        self.commands.append(f"BT /{font} {size} Tf {x} {self.size[1] - y} Td ({literal}) Tj ET")
        self.lines.append(text)

    def paragraph(self, x, y, width, text, size=11):
        """Returns where the next paragraph starts."""
        for line in textwrap.wrap(text, int(width / (size * 0.44)), break_on_hyphens=False):
            self.write(x, y, line, size)
            y += size * 1.3
        return y + size

    def rectangle(self, x, y, width, height, fill=None):
        shape = f"{x} {self.size[1] - y - height} {width} {height} re"
        paint = f"{' '.join(map(str, fill))} rg {shape} f" if fill else f"0.5 w {shape} S"
        self.commands.append(f"q {paint} Q")

    def table(self, x, y, rows, cell_width=115):
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                left = x + column * cell_width
                self.rectangle(left, y, cell_width, 20)
                self.write(left + 5, y + 14, cell, 10, "sans" if number else "bold")
            y += 20
        return y + 30

    def chart(self, x, y, heights=(60, 110, 80, 140, 100)):
        self.rectangle(x, y, 300, 170)
        for number, height in enumerate(heights):
            self.rectangle(x + 25 + number * 54, y + 170 - height, 34, height, (0.1, 0.3, 0.8))
        return y + 190


def pdf(pages, trailer="", catalog="", extra=()):
    """The bytes of a PDF. `extra` objects are numbered from 3."""
    fonts = " ".join(
        f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{font} /Encoding /WinAnsiEncoding >>"
        for name, font in FONTS.items()
    )
    first = 3 + len(extra)
    kids = " ".join(f"{first + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>",
        *extra,
    ]
    for page in pages:
        stream = "\n".join(page.commands)
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {page.size[0]} {page.size[1]}] "
            f"/Resources << /Font << {fonts} >> {page.resources} >> "
            f"/Contents {len(objects) + 2} 0 R {page.entries} >>",
            f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        ]
    out = io.StringIO()
    out.write("%PDF-1.7\n")
    offsets = []
    for number, body in enumerate(objects, 1):
        offsets.append(out.tell())
        out.write(f"{number} 0 obj\n{body}\nendobj\n")
    start = out.tell()
    out.write(f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n")
    out.writelines(f"{offset:010} 00000 n \n" for offset in offsets)
    out.write(f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\n")
    out.write(f"startxref\n{start}\n%%EOF\n")
    return out.getvalue().encode("latin-1")


def picture(page, dpi=144):
    with pypdfium2.PdfDocument(pdf([page])) as document:
        return document[0].render(scale=dpi / 72).to_pil().convert("RGB")


def saved(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def scanned(page, seed):
    """A JPEG as an office scanner gives it: grey, askew, soft and speckled."""
    rng = random.Random(seed)
    image = picture(page, dpi=150).convert("L")
    image = image.rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC, fillcolor=255)
    noise = Image.frombytes("L", image.size, rng.randbytes(image.width * image.height))
    image = Image.blend(image.filter(ImageFilter.GaussianBlur(0.6)), noise, 0.12)
    return saved(image, "JPEG", quality=60, dpi=(150, 150))


def _pick(rng, choices):
    return rng.choice(choices.split(", "))


def _sentences(rng, count):
    return " ".join(
        f"The {_pick(rng, WHO)} {_pick(rng, DID)} {rng.randint(2, 980)} {_pick(rng, WHAT)} "
        f"in {_pick(rng, WHERE)} {_pick(rng, WHEN)}."
        for _ in range(count)
    )


def _titled(rng):
    page = Page()
    page.write(MARGIN, 90, f"Notes on {_pick(rng, WHAT)} in {_pick(rng, WHERE)}", 18, "bold")
    return page


def prose(seed, paragraphs=5, size=11):
    rng = random.Random(seed)
    page, y = _titled(rng), 125
    for _ in range(paragraphs):
        y = page.paragraph(MARGIN, y, 475, _sentences(rng, rng.randint(3, 5)), size)
    return page


def columns(seed):
    rng = random.Random(seed)
    page = _titled(rng)
    for x in (MARGIN, 310):
        y = 125
        for _ in range(4):
            y = page.paragraph(x, y, 220, _sentences(rng, rng.randint(3, 4)), 8)
    return page


def report(seed, rows=6):
    """A title, a paragraph, a table, a chart and its caption."""
    rng = random.Random(seed)
    page = _titled(rng)
    y = page.paragraph(MARGIN, 125, 475, _sentences(rng, 2))
    cells = [
        [place, _pick(rng, WHAT), str(rng.randint(1, 999)), f"{rng.uniform(1, 500):.2f}"]
        for place in rng.sample(WHERE.split(", "), rows)
    ]
    y = page.table(MARGIN, y, [["Port", "Cargo", "Count", "Price"], *cells])
    y = page.chart(150, y)
    page.write(190, y, f"Figure 1: Shipments of {_pick(rng, WHAT)} by month.", 10)
    return page
