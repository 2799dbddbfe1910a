"""Results whose source has gone."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from galley.server.ocr_client.folder import Results
from galley.server.ocr_client.inputs import Input, name_of
from galley.server.ocr_client.record import RECORD, FolderError, read_origin


@dataclass
class Orphan:
    name: Path
    source: str
    results: Results
    pruned: bool = False
    kept_because: str | None = None


def find_orphans(out: Path, arguments: Sequence[Path], inputs: Sequence[Input]) -> list[Orphan]:
    """Only of the folders in this run: another run's disk may merely not be mounted."""
    # That covers all under a folder that was not searched, such as a link to such a disk.
    present = {item.name for item in inputs}
    folders = {name_of(argument) for argument in arguments if argument.is_dir()}
    beside = {argument.resolve().parent for argument in arguments if not argument.is_dir()}
    names = {name for folder in folders for name in _names(out, folder, deep=True)}
    loose = set(_names(out, Path(), deep=False)) - names if beside else set()
    orphans = []
    for name in sorted(names | loose):
        if name in present or not present.isdisjoint(name.parents):
            continue
        results = Results(out, name)
        with contextlib.suppress(FolderError, OSError):  # Not a record that we can vouch for.
            origin = read_origin(results.folder)
            gone = origin and not os.path.lexists(origin.path)
            if origin and gone and (name in names or Path(origin.path).parent in beside):
                orphans.append(Orphan(name, origin.path, results))
    return orphans


def _names(out: Path, under: Path, deep: bool) -> Iterator[Path]:
    """Links are not followed: what they lead to is not this output folder's."""
    for root, folders, _ in os.walk(out / under):
        ours = {
            n for n in folders if n.endswith(".pages") and os.path.exists(Path(root, n, RECORD))
        }
        for name in ours:
            if not Path(root, name).is_symlink():
                yield Path(root, name.removesuffix(".pages")).relative_to(out)
        folders[:] = set(folders) - ours if deep else ()


def prune(orphan: Orphan, out: Path) -> None:
    try:
        orphan.results.remove()
    except (FolderError, OSError) as error:
        orphan.kept_because = str(error)
        return
    orphan.pruned = True
    with contextlib.suppress(OSError):  # It stops at the first that is not empty.
        for folder in orphan.name.parents[:-1]:
            (out / folder).rmdir()
