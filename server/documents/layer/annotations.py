"""What a PDF holds beside a page's text: form values, ticks, links, notes and bookmarks."""

import ctypes
import re
from itertools import islice
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium_c

from galley.server.documents.geometry import Box
from galley.server.documents.layer.canvas import MIN_CONTRAST, Canvas
from galley.server.documents.layer.contents import FORM, FORMATTED, Contents, Word

_NOT_SHOWN = pdfium_c.FPDF_ANNOT_FLAG_HIDDEN | pdfium_c.FPDF_ANNOT_FLAG_NOVIEW
_TICKS = (pdfium_c.FPDF_FORMFIELD_CHECKBOX, pdfium_c.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICES = (pdfium_c.FPDF_FORMFIELD_COMBOBOX, pdfium_c.FPDF_FORMFIELD_LISTBOX)
# A mark on text is left out: some programs copy the marked text, redacted or not, into its note.
_NOTES = (pdfium_c.FPDF_ANNOT_TEXT, pdfium_c.FPDF_ANNOT_FREETEXT)
_COVERS = (pdfium_c.FPDF_ANNOT_SQUARE, pdfium_c.FPDF_ANNOT_STAMP, pdfium_c.FPDF_ANNOT_REDACT)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef]")
_MAX_BOOKMARKS = 500


def add(canvas: Canvas, contents: Contents) -> None:
    page = canvas.page
    for index in range(pdfium_c.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium_c.FPDFPage_GetAnnot(page, index)
        rectangle = pdfium_c.FS_RECTF()
        pdfium_c.FPDFAnnot_GetRect(annotation, rectangle)
        box = canvas.box(rectangle)
        if box and not pdfium_c.FPDFAnnot_GetFlags(annotation) & _NOT_SHOWN:
            _add(canvas, contents, annotation, box)
        pdfium_c.FPDFPage_CloseAnnot(annotation)
    if contents.words:
        marks = islice(page.pdf.get_toc(), _MAX_BOOKMARKS)
        titles = ((_text(pdfium_c.FPDFBookmark_GetTitle, mark), mark.level) for mark in marks)
        first_words = {word.text for word in contents.words}
        contents.bookmarks = [each for each in titles if each[0].partition(" ")[0] in first_words]


def _add(canvas: Canvas, contents: Contents, annotation: Any, box: Box) -> None:
    kind, form = pdfium_c.FPDFAnnot_GetSubtype(annotation), canvas.page.formenv
    if kind in _COVERS:
        contents.notes = [
            (place, note)
            for place, note in contents.notes
            if Box.around([place, box]) != box or _shows(canvas, place)
        ]
    if kind in _NOTES:
        note = _text(pdfium_c.FPDFAnnot_GetStringValue, annotation, b"Contents")
        contents.notes += [(box, note)] if note else []
    elif kind == pdfium_c.FPDF_ANNOT_LINK:
        action = pdfium_c.FPDFLink_GetAction(pdfium_c.FPDFAnnot_GetLink(annotation))
        if length := pdfium_c.FPDFAction_GetURIPath(canvas.page.pdf, action, None, 0):
            target = ctypes.create_string_buffer(length)
            pdfium_c.FPDFAction_GetURIPath(canvas.page.pdf, action, target, length)
            contents.links.append((box, target.value.decode(errors="replace").strip()))
    elif kind == pdfium_c.FPDF_ANNOT_WIDGET and form:
        field = pdfium_c.FPDFAnnot_GetFormFieldType(form, annotation)
        if field in _TICKS:
            contents.ticks.append((box, bool(pdfium_c.FPDFAnnot_IsChecked(form, annotation))))
        elif (value := _value(form, annotation, field)) and _shows(canvas, box):
            event = pdfium_c.FPDF_ANNOT_AACTION_FORMAT
            script = _text(
                pdfium_c.FPDFAnnot_GetFormAdditionalActionJavaScript, form, annotation, event
            )
            _add_value(contents.words, value, box, FORMATTED if script else FORM)


def _value(form: Any, annotation: Any, field: int) -> str:
    if field in _CHOICES:
        # The value of a choice may be a code that the page does not show.
        chosen = [
            _text(pdfium_c.FPDFAnnot_GetOptionLabel, form, annotation, option)
            for option in range(pdfium_c.FPDFAnnot_GetOptionCount(form, annotation))
            if pdfium_c.FPDFAnnot_IsOptionSelected(form, annotation, option)
        ]
        if chosen:
            return ", ".join(chosen)
    elif (
        field != pdfium_c.FPDF_FORMFIELD_TEXTFIELD
        or pdfium_c.FPDFAnnot_GetFormFieldFlags(form, annotation)
        & pdfium_c.FPDF_FORMFLAG_TEXT_PASSWORD
    ):
        return ""
    return _text(pdfium_c.FPDFAnnot_GetFormFieldValue, form, annotation)


def _shows(canvas: Canvas, box: Box) -> bool:
    """Whether anything is drawn inside the box's border."""
    inset = min(box.width // 5, box.height // 5, 5)
    inside = canvas.grey[box.top + inset : box.bottom - inset, box.left + inset : box.right - inset]
    return bool(np.ptp(inside) >= MIN_CONTRAST)


def _add_value(words: list[Word], value: str, box: Box, font: int) -> None:
    """After its label: the nearest word to its left, or else above it."""

    def distance(at: int) -> tuple[int, int]:
        other = words[at].box
        if box.top <= (other.top + other.bottom) / 2 <= box.bottom and other.left < box.left:
            return 0, box.left - other.right
        is_above = other.top < box.top and other.left < box.right and other.right > box.left
        return 1 if is_above else 2, abs(box.top - other.bottom) * 100 - other.right // 100

    at = min(range(len(words)), key=distance, default=-1)
    beside = at >= 0 and distance(at)[0] == 0
    line = words[at].line if beside else -1 - len(words)
    size = words[at].size if words else box.height
    top = words[at].box.top if beside else box.top
    step = min(box.width / len(value), size / 2)
    words[at + 1 : at + 1] = [
        Word(
            found[0],
            Box(left, top, left + round(step * len(found[0])), top + round(size)),
            line,
            font,
            size,
        )
        for found in re.finditer(r"\S+", value)
        for left in [box.left + round(step * found.start())]
    ]


def _text(function: Any, *arguments: Any) -> str:
    length = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (length // 2))()
    function(*arguments, buffer, length)
    return " ".join(_CONTROL.sub(" ", bytes(buffer).decode("utf-16-le", "replace")).split())
