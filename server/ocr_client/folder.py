"""The output folder of `galley ocr`, which is also its record of what is done.

galley-manifest.jsonl       a line for each input
NAME.md                     written once every page is there
NAME.pages/source.json      the format's version, the input and how it is read
NAME.pages/converted.pdf    of an Office file: the pages that were read
NAME.pages/0001.json        a page; written last, so its figures are there too
NAME.pages/0001-1.jpeg      its figures
NAME.pages/0001-boxes.png   with --boxes
NAME.pages/edited-1.md      a NAME.md that someone had changed, when it had to be written again
NAME.pages/earlier-1/       the results of what may have been another file of this name
"""

import base64
import contextlib
import itertools
import os
import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from pydantic import ValidationError

from galley.server.ocr.schema import OcrPage
from galley.server.ocr_client import record
from galley.server.ocr_client.record import RECORD, FolderError, Origin, write

_RESULT_FILE = re.compile(r"\d{4,}(\.json|-\d+\.jpeg|-boxes\.png)|converted\.pdf")
_FIGURE = re.compile(r"!\[(img-\d+\.jpeg)\]\(\1\)")


class OtherSourceError(FolderError):
    """The results are those of a different file, which is still there."""


class Results:
    """What the folder holds for one input. Pages are indexed from 0 and named from 1."""

    def __init__(self, out: Path, name: Path) -> None:
        self.markdown = out / f"{name}.md"
        self.folder = out / f"{name}.pages"
        self.notes: list[str] = []
        self._headers = True

    @property
    def converted(self) -> Path:
        return self.folder / "converted.pdf"

    def open(self, origin: Origin, moves: Container[tuple[Path, Path]]) -> None:
        """Resume an earlier run, or start again if the input has changed.

        `moves` are the folders that unchanged files show to have been moved or copied.
        """
        if (before := record.read_origin(self.folder)) is None:
            if self.markdown.exists() or any(self.folder.glob("[!.]*")):
                taken = self.markdown if self.markdown.exists() else self.folder
                raise FolderError(f"{taken} is in the way. Move it, or choose another --out.")
            self.folder.mkdir(parents=True, exist_ok=True)
        else:
            self._headers = before.headers
            # If no page was stored (say, the mode was mistyped), the model and mode may change.
            if self._stored():
                self._check(before, origin, moves)
            if before.sha256 != origin.sha256:
                self._clear(
                    before,
                    keep=os.path.realpath(before.path) != origin.path and bool(self._stored()),
                )
            elif os.path.exists(before.path):  # A copy has no better claim to the results.
                origin = replace(origin, path=before.path)
            if before.headers != origin.headers:
                self._remove_markdown()
        self._headers = origin.headers
        if origin != before:
            record.write_origin(self.folder, origin)

    def _check(self, before: Origin, origin: Origin, moves: Container[tuple[Path, Path]]) -> None:
        advice = record.advice(self.folder)
        if (before.model, before.image_mode) != (origin.model, origin.image_mode):
            mode = f"--image-mode {before.image_mode}" if before.image_mode else "no --image-mode"
            raise FolderError(f"It was read before by {before.model} with {mode}. {advice}")
        other = before.sha256 != origin.sha256 and os.path.realpath(before.path) != origin.path
        if other and os.path.exists(before.path) and before.move_to(origin) not in moves:
            message = f"The results under its name are those of {before.path}. {advice}"
            raise OtherSourceError(message)

    def _clear(self, before: Origin, keep: bool) -> None:
        """A file from another place may be another document, whose disk is not mounted."""
        if not keep:
            self._remove_markdown()
            for path in self._files():
                path.unlink()
            return
        earlier = self._unused("earlier-{}")
        (pages := earlier / self.folder.name).mkdir(parents=True)
        record.write_origin(pages, before)
        if self.markdown.exists():
            self.markdown.rename(earlier / self.markdown.name)
        for path in self._files():
            path.rename(pages / path.name)
        self.notes.append(f"{self.markdown} was made from {before.path}; that is now in {earlier}.")

    def remove(self) -> None:
        """All of it, or nothing if someone has put work into it."""
        origin = record.read_origin(self.folder)
        self._headers = origin is None or origin.headers
        files = [*self._files(), self.folder / RECORD]
        if others := sorted(set(self.folder.glob("[!.]*")) - set(files)):
            raise FolderError(f"{others[0]} is not a result.")
        if self._is_edited():
            raise FolderError("It has been edited.")
        for path in (self.markdown, *files):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A hidden file is in it.
            self.folder.rmdir()

    def page(self, index: int) -> OcrPage | None:
        """None if it has yet to be read, or was damaged since."""
        try:
            return OcrPage.model_validate_json(self._path(index, ".json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def add(self, page: OcrPage) -> None:
        """The server numbers figures per request, so rename each after its page."""
        if page == self.page(page.index):  # It failed again.
            return
        self._remove_markdown()
        self.boxes(page.index).unlink(missing_ok=True)
        names, links = {}, {}
        for number, image in enumerate(page.images, 1):
            path = self._path(page.index, f"-{number}.jpeg")
            names[image.id] = path.name
            if image.image_base64:
                write(path, base64.b64decode(image.image_base64.partition(",")[2]))
                target = quote(os.fsencode(f"{self.folder.name}/{path.name}"))
                links[image.id] = f"![{path.name}]({target})"
            else:
                links[image.id] = ""
            image.id, image.image_base64 = path.name, None
        page.markdown = _FIGURE.sub(lambda link: links.get(link[1], link[0]), page.markdown)
        for block in page.blocks or ():
            if block.image_id in names:
                block.content, block.image_id = links[block.image_id], names[block.image_id]
        write(self._path(page.index, ".json"), page.model_dump_json(exclude_unset=True).encode())

    def boxes(self, index: int) -> Path:
        return self._path(index, "-boxes.png")

    def add_boxes(self, index: int, picture: bytes) -> None:
        write(self.boxes(index), picture)

    def finish(self, count: int) -> None:
        """A finished file is left alone, since its owner may have corrected it."""
        if not self.markdown.exists():
            write(self.markdown, self._joined(count))

    def _remove_markdown(self) -> None:
        """Call before a page changes. A file that the user has edited is kept as a backup."""
        if not self._is_edited():
            return self.markdown.unlink(missing_ok=True)
        backup = self.markdown.rename(self._unused("edited-{}.md"))
        self.notes.append(f"{self.markdown} had been edited; that version is now {backup}.")

    def _is_edited(self) -> bool:
        if not self.markdown.exists():
            return False
        with contextlib.suppress(FolderError):
            return self.markdown.read_bytes() != self._joined(len(self._stored()))
        return True

    def _unused(self, pattern: str) -> Path:
        names = (self.folder / pattern.format(number) for number in itertools.count(1))
        return next(name for name in names if not name.exists())

    def _files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if _RESULT_FILE.fullmatch(path.name)]

    def _stored(self) -> list[Path]:
        return [path for path in self._files() if path.suffix == ".json"]

    def _joined(self, count: int) -> bytes:
        parts = []
        for index in range(count):
            if (page := self.page(index)) is None:
                raise FolderError(f"Page {index + 1} has gone from {self.folder}; run this again.")
            text = page.markdown if self._headers else _without_margins(page)
            parts.append(f"<!-- page {index + 1} -->\n\n{text}".rstrip() + "\n")
        return "\n".join(parts).encode()

    def _path(self, index: int, ending: str) -> Path:
        return self.folder / f"{index + 1:04}{ending}"


def _without_margins(page: OcrPage) -> str:
    """Pages are stored whole, so that headers can go or come back without reading them again."""
    text, start = f"\n\n{page.markdown}\n\n", 0
    for block in page.blocks or ():
        # In order, since the body may have the same words as a header.
        if block.type not in ("header", "footer"):
            if (found := text.find(block.content, start)) >= 0:
                start = found + len(block.content)
        elif (found := text.find(f"\n\n{block.content}\n\n", start)) >= 0:
            text, start = text[:found] + text[found + 2 + len(block.content) :], found
    return text.strip("\n")
