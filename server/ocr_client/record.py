"""`source.json`, which says whose results a folder holds and how they were made."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path

VERSION = 2
RECORD = "source.json"
MANIFEST = "galley-manifest.jsonl"


class FolderError(Exception):
    """The message is for the user: the cause, then the fix."""


@dataclass(frozen=True)
class Origin:
    path: str
    sha256: str
    model: str
    image_mode: str | None
    headers: bool = True  # Whether the Markdown has headers and footers. Since version 2.

    def move_to(self, other: "Origin") -> tuple[Path, Path]:
        """The folder that would have moved, and where to, if both are one file."""
        old, new = Path(self.path), Path(other.path)
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        return old, new


def advice(folder: Path) -> str:
    return f"Choose another --out, or remove {folder} and its Markdown file."


def read_origin(folder: Path) -> Origin | None:
    if not (record := folder / RECORD).exists():
        return None
    try:
        found = json.loads(record.read_bytes())
        if (version := found["version"]) not in range(1, VERSION + 1):
            message = f"{record} has format {version!r}, and this Galley knows 1 to {VERSION}."
            raise FolderError(f"{message} Upgrade Galley, or choose another --out.")
        origin = Origin(**{f.name: found[f.name] for f in fields(Origin) if f.name in found})
        Path(origin.path)  # A TypeError, unless it is text.
    except (ValueError, KeyError, TypeError):
        raise FolderError(f"{record} is damaged. {advice(folder)}") from None
    return origin


def write_origin(folder: Path, origin: Origin) -> None:
    write(folder / RECORD, json.dumps({"version": VERSION, **asdict(origin)}, indent=2).encode())


def write(path: Path, data: bytes) -> None:
    """Write atomically."""
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut can leave an empty file.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
