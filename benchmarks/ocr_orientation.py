"""How many scans are set upright, when each is turned by 0, 90, 180 and 270 degrees.

    python -m benchmarks.ocr_orientation --printed FOLDER --scans FILE... [--sideways NAME=TURNS]

The first page of each PDF under --printed is drawn upright by its own text, and then degraded as a
scan. --scans are real ones, which must be upright unless --sideways gives their clockwise turns.
It needs no engine.
"""

import argparse
import io
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from galley.server.documents import drawing, jobs
from galley.server.documents.pixels.page import turned
from support import results

PIXELS = 100_000_000


def scanned(path: Path) -> Image.Image:
    """Askew, soft and noisy, at 100 to 300 dpi. One in four is black and white."""
    rng = random.Random(path.name)
    dpi, is_fax = rng.choice([(100, False), (150, False), (300, False), (200, True)])
    image = drawing.draw(path, 0, dpi, PIXELS).image.convert("L")
    image = image.rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR, fillcolor=255)
    grey = np.asarray(image.filter(ImageFilter.GaussianBlur(dpi / 250)), np.float32)
    noise = np.random.default_rng(rng.getrandbits(32)).standard_normal(grey.shape, np.float32)
    grey = 25 + 0.83 * grey + 6 * noise
    return Image.fromarray((255 * (grey > 165) if is_fax else grey.clip(0, 255)).astype(np.uint8))


def row(name: str, pages: Iterable[tuple[Path, Image.Image]]) -> results.Row:
    counts, seconds = Counter[str](), []
    with tempfile.NamedTemporaryFile() as file:
        source = jobs.PageRef(Path(file.name), 0, 144, PIXELS)
        for path, image in pages:
            for turns in range(4):
                turned(image, -turns).save(buffer := io.BytesIO(), "JPEG", quality=70)
                source.path.write_bytes(buffer.getvalue())
                start = time.process_time()
                prepared = jobs.prepare(source, False)
                seconds.append(time.process_time() - start)
                given = prepared.geometry.quarter_turns
                kinds = [found.kind for found in prepared.findings if found.status == "doubt"]
                flagged = "orientation" in kinds
                counts["right"] += given == turns
                counts["silent"] += given != turns and not flagged
                counts["turned"] += bool(given and not turns)
                counts["flagged"] += flagged and not turns
                if given != turns or flagged:
                    print(f"{path.name}: {turns} turns, given {given}{', flagged' * flagged}")
    return {
        "pages": name,
        "tries": len(seconds),
        "set upright": f"{counts['right']} ({100 * counts['right'] / len(seconds):.1f} %)",
        "wrong and not flagged": counts["silent"],
        "upright pages turned": counts["turned"],
        "upright pages flagged": counts["flagged"],
        "ms of one core to prepare a page": 1000 * statistics.mean(seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--printed", type=Path, metavar="FOLDER")
    parser.add_argument("--scans", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--sideways", nargs="+", default=[], metavar="NAME=TURNS")
    args, recorder = results.parse("ocr_orientation", parser, free=["printed", "scans", "sideways"])
    if args.printed:
        pages = ((path, scanned(path)) for path in sorted(args.printed.glob("*.pdf")))
        recorder.save("printed", [row("printed, made into scans", pages)])
    if args.scans:
        turns = {name: int(count) for name, count in (each.split("=") for each in args.sideways)}
        drawn = ((path, drawing.draw(path, 0, 144, PIXELS, False).image) for path in args.scans)
        pages = ((path, turned(image, turns.get(path.name, 0))) for path, image in drawn)
        recorder.save("real", [row("real scans and photos", pages)])


if __name__ == "__main__":
    main()
