"""Tells a file's kind from its bytes, since names and media types are often wrong."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from galley.server.core.errors import ApiError, invalid

Kind = Literal["pdf", "image", "zip"]

HEAD_BYTES = 1024
IMAGES = "PNG, JPEG, WebP, TIFF, GIF, BMP, HEIC, AVIF or JPEG 2000"

_IMAGE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II[*+]\0|MM\0[*+]|GIF8[79]a"
    rb"|BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0"  # The size of a BMP's second header.
    rb"|....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1|avi[fs])"
    rb"|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)
_OFFICE_PART = re.compile(
    r"(word)/document\d*\.xml|(ppt)/presentation\.xml|(xl)/workbook\.xml", re.IGNORECASE
)
_OFFICE_SUFFIXES = ("docx", "pptx", "xlsx")
_OLE = b"\xd0\xcf\x11\xe0"


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def kind_of(head: bytes) -> Kind | None:
    """A ZIP may be an Office file, which `office_suffix` finds out."""
    if _IMAGE.match(head):
        return "image"
    if head.startswith(b"PK\3\4"):
        return "zip"
    # Viewers open a PDF that has other bytes before its header.
    return "pdf" if b"%PDF-" in head[:HEAD_BYTES] else None


def is_pdf(path: Path) -> bool:
    """False for an image. Refuses any other file."""
    head = head_of(path)
    if (kind := kind_of(head)) not in ("pdf", "image"):
        raise refusal(head)
    return kind == "pdf"


def office_suffix(path: Path) -> str:
    """Refuses a ZIP that is no Office file. A long list of members takes seconds to read."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = next(filter(None, map(_OFFICE_PART.fullmatch, archive.namelist())), None)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        message = "The file is a ZIP or an Office file that is cut off or damaged. Save it again."
        raise invalid(message, param="document", code="invalid_document") from None
    if found is None or found.lastindex is None:
        raise refusal(head_of(path))
    return _OFFICE_SUFFIXES[found.lastindex - 1]


def refusal(head: bytes) -> ApiError:
    if not head:
        cause = "The file is empty."
    elif head[4:8] == b"ftyp":
        cause = "Video files are not read; save the frame as JPEG or PNG."
    elif head.startswith(_OLE):
        cause = (
            "DOC, PPT, XLS and Office files with a password are not read; save the document as "
            "DOCX, PPTX or XLSX without a password, or export it as a PDF."
        )
    elif kind_of(head) == "zip":
        cause = "The file is a ZIP, but no DOCX, PPTX or XLSX; export the document as a PDF."
    else:
        cause = f"The file is not a PDF, DOCX, PPTX, XLSX, {IMAGES}: it begins with {head[:24]!r}."
    return invalid(cause, param="document", code="invalid_document")
