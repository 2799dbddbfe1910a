"""The manifest: a line of JSON for each input, whatever became of it."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from galley.server.core.types import Json
from galley.server.ocr_client.batch import File
from galley.server.ocr_client.inputs import Input, name_of
from galley.server.ocr_client.orphans import Orphan
from galley.server.ocr_client.record import MANIFEST, write


def write_manifest(
    out: Path,
    arguments: Sequence[Path],
    files: Sequence[File],
    passed: Sequence[Input],
    orphans: Sequence[Orphan],
) -> None:
    """The lines of other runs into the same folder stay."""
    rows = [_file_row(file) for file in files if file.frames or file.failure]
    rows += [_row(item.name, item.path, "passed_over", cause=item.passed_over) for item in passed]
    rows += [_row(o.name, o.source, "source_gone") for o in orphans if not o.pruned]
    ours = {*map(name_of, arguments), *(orphan.name for orphan in orphans)}
    by_name = {str(file.name): file for file in files}
    for row in _earlier_rows(out / MANIFEST):
        name, file = Path(row["name"]), by_name.pop(row["name"], None)
        if file is None:
            stays = ours.isdisjoint((name, *name.parents))
        elif file.failure:  # Perhaps because the results under its name are another file's.
            stays = row["source"] != os.path.abspath(file.path) and row["status"] != "failed"
        else:
            stays = not file.frames  # The run ended before it.
        if stays:
            rows.append(row)
        elif file:
            by_name[row["name"]] = file
    rows += [_file_row(file) for file in by_name.values() if not (file.frames or file.failure)]
    rows.sort(key=lambda row: row["name"])
    write(out / MANIFEST, "".join(json.dumps(row) + "\n" for row in rows).encode())


def _file_row(file: File) -> Json:
    if file.failure:
        return _row(file.name, file.path, "failed", cause=file.failure)
    if not file.finished or file.origin is None:
        return _row(file.name, file.path, "unfinished")
    flagged = [
        {"page": index + 1, "outcome": flag.outcome, "doubts": flag.doubts}
        for index, flag in sorted(file.flagged.items())
    ]
    return _row(file.name, file.path, "flagged" if flagged else "done") | {
        "markdown": f"{file.name}.md",
        "sha256": file.origin.sha256,
        "model": file.origin.model,
        "pages": len(file.frames),
        "flagged": flagged,
    }


def _row(name: Path, source: Path | str, status: str, **more: str | None) -> Json:
    return {"name": str(name), "source": os.path.abspath(source), "status": status, **more}


def _earlier_rows(manifest: Path) -> Iterator[Json]:
    """A line that cannot be read is dropped; the next run over its input writes it again."""
    for line in manifest.read_bytes().splitlines() if manifest.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            if all(isinstance(row[key], str) for key in ("name", "source", "status")):
                yield row
