"""Finds the files to read, and notes why each of the others is passed over."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from galley.server.core.errors import ApiError
from galley.server.documents import kinds
from galley.server.ocr_client.record import MANIFEST, RECORD, FolderError

# A file with one of these that holds something else is damaged, and fails with the cause.
_SUFFIXES = re.compile(
    r"\.(pdf|png|jpe?g|jfif|webp|tiff?|gif|bmp|hei[cf]|avif|jp2|j2k|docx|pptx|xlsx)", re.IGNORECASE
)
_OLDER_OFFICE = (".doc", ".ppt", ".xls", ".odt", ".odp", ".ods", ".rtf")
# Mail, archives and notes can hold a PDF's header too, though not at their start.
_PDF_START = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-\d")


@dataclass(frozen=True, slots=True)
class Input:
    name: Path  # In the output folder.
    path: Path
    passed_over: str | None = None
    failure: str | None = None


def name_of(argument: Path) -> Path:
    return Path(Path(os.path.abspath(argument)).name)


def find_inputs(arguments: Sequence[Path]) -> list[Input]:
    found: dict[tuple[Path, bool], Input] = {}
    for argument in arguments:
        if not argument.exists():
            raise FolderError(f"{argument} does not exist.")
        for item in _walk(argument) if argument.is_dir() else [Input(name_of(argument), argument)]:
            first = found.setdefault((item.name, not item.passed_over), item)
            if not item.passed_over and os.path.realpath(first.path) != os.path.realpath(item.path):
                raise FolderError(
                    f"{first.path} and {item.path} would both be written as {item.name}.md. "
                    "Give the folder that holds both instead."
                )
    return list(found.values())


def _walk(top: Path) -> Iterator[Input]:
    """Each folder once. Links come last, so a folder that has its own place is named by that."""
    base = name_of(top)
    seen: dict[Path, Path] = {}
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        name, real = base / folder.relative_to(top), folder.resolve()
        if folder != top and any(
            above.resolve().is_relative_to(real) for above in (top, folder.parent)
        ):
            yield Input(name, folder, "a link to a folder above it")
            continue
        if seen.setdefault(real, folder) != folder:
            yield Input(name, folder, f"the same folder as {seen[real]}")
            continue
        try:
            paths = _listed(folder)
        except OSError as error:
            yield Input(name, folder, failure=f"The folder cannot be listed: {error.strerror}.")
            continue
        below = []
        for path in paths:
            if path.name.startswith((".", "~$")):  # The second is Office's lock on an open file.
                yield Input(name / path.name, path, "hidden")
            elif not os.path.isdir(path):
                yield Input(name / path.name, path, _why_not(path))
            elif path.is_symlink():
                waiting.append(path)
            else:
                below.append(path)
        waiting.extendleft(reversed(below))


def _listed(folder: Path) -> list[Path]:
    """Our own results are not inputs."""
    names = set(os.listdir(folder))
    results = {n for n in names if n.endswith(".pages") and os.path.exists(folder / n / RECORD)}
    ours = {MANIFEST, *results, *(name.removesuffix(".pages") + ".md" for name in results)}
    return [folder / name for name in sorted(names - ours)]


def _why_not(path: Path) -> str | None:
    if _SUFFIXES.fullmatch(path.suffix):
        return None
    if not os.path.isfile(path):
        return "not a regular file" if os.path.exists(path) else "a link to nothing"
    try:
        kind = kinds.kind_of(head := kinds.head_of(path))
        if (
            kind == "image"
            or _PDF_START.match(head)
            or (kind == "zip" and kinds.office_suffix(path))
        ):
            return None
    except OSError:
        return None  # It may be a document, so it fails with the cause.
    except ApiError:
        pass
    if path.suffix.lower() in _OLDER_OFFICE:
        return "save it as DOCX, PPTX, XLSX or PDF"
    return "not a PDF, an image or an Office file"
