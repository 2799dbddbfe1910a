"""What `galley ocr` says at its end. What needs attention most comes last."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from galley.server.ocr_client.batch import File
from galley.server.ocr_client.inputs import Input
from galley.server.ocr_client.orphans import Orphan

_CAUSES = {
    "repetition": "the model looped",
    "length": "the model ran out of tokens",
    "error": "could not be read",
}


def totals(files: Sequence[File], out: Path) -> Iterator[str]:
    done = sum(file.finished and not file.failure for file in files)
    read, kept = sum(file.read for file in files), sum(file.kept for file in files)
    earlier = f", {kept} kept from an earlier run" if kept else ""
    total, pages_read = _plural(len(files), "file"), _plural(read, "page")
    yield f"{done} of {total} in {out}: {pages_read} read{earlier}."
    for file in files:
        yield from file.results.notes


def passed_over(items: Sequence[Input]) -> Iterator[str]:
    if items:
        yield f"Passed over {len(items)}:"
    for item in items:
        yield f"  {item.path}: {item.passed_over}"


def orphaned(orphans: Sequence[Orphan], pruning: bool) -> Iterator[str]:
    if orphans:
        hint = "" if pruning else " (--prune removes them)"
        yield f"{_plural(len(orphans), 'result')} whose source has gone{hint}:"
    for orphan in orphans:
        fate = ": removed" if orphan.pruned else f": kept. {orphan.kept_because}" if pruning else ""
        yield f"  {orphan.results.markdown}{fate}"


def flagged(files: Sequence[File]) -> Iterator[str]:
    if count := sum(len(file.flagged) for file in files):
        yield f"{_plural(count, 'page')} flagged, with what could be read:"
    for file in files:
        pages: dict[str, list[str]] = {}
        for index, flag in sorted(file.flagged.items()):
            cause = _CAUSES.get(flag.outcome) or f"in doubt. {' '.join(flag.doubts)}"
            pages.setdefault(cause, []).append(str(index + 1))
        for cause, numbers in pages.items():
            yield f"  {file.path}, page{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {cause}"


def failures(files: Sequence[File]) -> Iterator[str]:
    if failed := [file for file in files if file.failure]:
        yield f"{_plural(len(failed), 'file')} failed:"
    for file in failed:
        yield f"  {file.path}: {file.failure}"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
