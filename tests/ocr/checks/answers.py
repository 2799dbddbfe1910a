"""Small pages, and what a model would write for them in DocTags."""

from support.ocr import pages

# As DocTags count, so that a point is one step of a box.
SIZE = (500, 500)
OPENING = "The harbour master inspected the copper valves before dawn and signed the ledger."
CLOSING = "Questions about this notice go to the clerk of the council at the town hall."


def tag(name, top, bottom, content, left=30, right=480):
    return f"<{name}><loc_{left}><loc_{top}><loc_{right}><loc_{bottom}>{content}</{name}>"


def line(y, text, name="text"):
    return tag(name, y - 11, y + 4, text)


def notice(*middle):
    """Lines at 160, 175 and so on, between two others that the model reads well."""
    page = pages.Page(SIZE)
    page.write(40, 100, OPENING)
    for number, text in enumerate(middle):
        page.write(40, 160 + 15 * number, text)
    return closed(page)


def closed(page):
    page.write(40, 400, CLOSING)
    return page


def answer(*middle):
    return line(100, OPENING) + "".join(middle) + line(400, CLOSING)


def between(text):
    return "\n\n".join(filter(None, [OPENING, text, CLOSING]))


def otsl(rows):
    return "".join("".join(f"<fcel>{c}" if c else "<ecel>" for c in row) + "<nl>" for row in rows)


def piped(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def annotated(page, *annotations, catalog=""):
    """The annotations are objects 3, 4 and so on."""
    numbers = " ".join(f"{3 + at} 0 R" for at in range(len(annotations)))
    page.entries += f" /Annots [{numbers}]"
    objects = [f"<< /Type /Annot {each} >>" for each in annotations]
    return pages.pdf([page], catalog=catalog.format(numbers), extra=objects)


def remapped(page, mapping):
    """The PDF, with a wrong map to Unicode for the font `sans`."""
    pairs = " ".join(f"<{ord(drawn):02x}> <{ord(said):04x}>" for drawn, said in mapping.items())
    cmap = f"begincmap {len(mapping)} beginbfchar {pairs} endbfchar endcmap"
    data = pages.pdf([page], extra=[f"<< /Length {len(cmap)} >>\nstream\n{cmap}\nendstream"])
    # Of the same length, so that the offsets hold.
    old = b"/BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    return data.replace(old, b"/BaseFont /Helvetica /ToUnicode 3 0 R".ljust(len(old)))
