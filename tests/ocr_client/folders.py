"""Input and output folders."""

import json
from pathlib import Path

from galley.server.ocr_client.record import MANIFEST
from tests.ocr.script import region

FIGURE = region("title", "Chart") + region("image", box=(67, 500, 333, 799))


def put(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)
    return name


def contents(folder):
    """All but the manifest, which also records the runs that change no result."""
    found = sorted(p for p in Path(folder).rglob("*") if p.is_file() and p.name != MANIFEST)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def joined(*texts):
    return "\n".join(f"<!-- page {n} -->\n\n{text}\n" for n, text in enumerate(texts, 1))


def manifest():
    return [json.loads(line) for line in Path("out", MANIFEST).read_text().splitlines()]


def statuses():
    return [(row["name"], row["status"]) for row in manifest()]
