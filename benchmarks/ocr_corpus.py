"""Makes the pages for the OCR benchmarks: one from each of some PDFs, with granite-docling's reply.

    python -m benchmarks.ocr_corpus PAGES SOURCE [SOURCE ...] [--count 40]

The middle page of each born-digital PDF under a SOURCE becomes PAGES/NAME.pdf, and the reply
PAGES/NAME.json. The files are taken in the order of their hashes. A run that was cut off resumes.
"""

import argparse
import hashlib
import json
from pathlib import Path

import pypdfium2

from benchmarks.lookup import engine, recordings
from galley.server.documents import jobs
from support.serving import serve

# A page with fewer words that show is a scan, a figure or a stub.
MIN_WORDS = 100


def cut(source: Path, target: Path) -> bool:
    """False, with no file, if the PDF cannot be opened or its middle page is of no use."""
    try:
        with pypdfium2.PdfDocument(source) as whole, pypdfium2.PdfDocument.new() as page:
            page.import_pages(whole, [len(whole) // 2])
            page.save(target)
    except pypdfium2.PdfiumError:
        return False
    prepared = jobs.prepare(jobs.PageRef(target, 0, recordings.DPI, 10**8), layer=True)
    # Galley reads a very long page in parts, and one reply cannot stand for those.
    if len(prepared.parts) == 1 and prepared.layer and len(prepared.layer.words) >= MIN_WORDS:
        return True
    target.unlink()
    return False


def choose(sources: list[Path], folder: Path, count: int) -> list[Path]:
    found = (path for source in sources for path in sorted(source.rglob("*.pdf")))
    by_hash = {hashlib.sha256(path.read_bytes()).hexdigest()[:8]: path for path in found}
    pages: list[Path] = []
    for digest, path in sorted(by_hash.items()):
        target = folder / f"{digest}-{path.name}"
        if len(pages) < count and cut(path, target):
            pages.append(target)
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=40)
    args = parser.parse_args()

    args.pages.mkdir(parents=True, exist_ok=True)
    pages = choose(args.sources, args.pages, args.count)
    unread = [page for page in pages if not page.with_suffix(".json").exists()]
    print(f"{len(pages)} pages, {len(unread)} to read", flush=True)
    if not unread:
        return
    with serve(recordings.GRANITE) as server:
        for page in unread:
            reading = engine.read(server, page, page)
            page.with_suffix(".json").write_text(json.dumps(reading.reply))
            reason = reading.choice["finish_reason"]
            print(
                f"{page.name}: {len(reading.tokens)} tokens, {reading.steps:.0f} steps, {reason}",
                flush=True,
            )


if __name__ == "__main__":
    main()
