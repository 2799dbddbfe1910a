"""Builds the reply's pages from parsed blocks."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from galley.server.core.errors import ApiError
from galley.server.core.types import Json
from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.documents.jobs import Geometry
from galley.server.ocr import schema
from galley.server.ocr.parsers.blocks import Block

_CAUSES_IN_COMMENT = 3


@dataclass(frozen=True, slots=True)
class PageResult:
    index: int
    finish_reason: schema.FinishReason
    geometry: Geometry | None = None
    blocks: list[Block] = field(default_factory=list)
    error: ApiError | None = None
    findings: list[Finding] = field(default_factory=list)
    # What the model wrote, and any log-probabilities, until a try has been chosen.
    output: str = ""
    tokens: Sequence[Json] = ()

    @property
    def doubts(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "doubt"]

    @property
    def outcome(self) -> schema.Outcome:
        return "doubt" if self.finish_reason == "stop" and self.doubts else self.finish_reason


def without_empty_tables(result: PageResult) -> PageResult:
    """The last step of a page, once every check has had its chance to fill them."""
    message = "The model found a table, but read none of its cells."
    empty = [block for block in result.blocks if block.kind == "table" and not block.content]
    doubts = [Finding("doubt", "empty_table", message, block.box) for block in empty]
    blocks = [block for block in result.blocks if block not in empty]
    return replace(result, blocks=blocks, findings=result.findings + doubts)


class Assembler:
    """Takes pages in order, since figures and tables are numbered through the document."""

    def __init__(self, options: schema.Options) -> None:
        self._options = options
        self._images = 0
        self._tables = 0

    def page(self, result: PageResult) -> tuple[schema.OcrPage, list[Box]]:
        """The page, and where to crop each of its images from the page that the model saw."""
        options, geometry = self._options, result.geometry
        moved = {"header": options.extract_header, "footer": options.extract_footer}
        margins: dict[str, list[str]] = {"header": [], "footer": []}
        images: list[schema.OcrImage] = []
        tables: list[schema.OcrTable] = []
        blocks: list[schema.OcrBlock] = []
        crops: list[Box] = []
        parts: list[str] = []
        previous = None
        for block in result.blocks:
            assert geometry is not None
            corners = _corners(block.box, geometry)
            content = text = block.content
            ids: dict[str, Any] = {}
            if block.kind == "image":
                if block.box is None or not self._wants(block.box):
                    continue
                name = ids["image_id"] = f"img-{self._images}.jpeg"
                self._images += 1
                images.append(schema.OcrImage(id=name, image_base64=None, **corners))
                crops.append(block.box)
                content = text = f"![{name}]({name})"
            elif not content:  # A table that was found but not read. A finding says so.
                continue
            elif block.kind == "table" and (form := options.table_format):
                name = ids["table_id"] = f"tbl-{self._tables}.{'html' if form == 'html' else 'md'}"
                self._tables += 1
                content = block.html if form == "html" else block.markdown
                tables.append(schema.OcrTable(id=name, content=content, format=form))
                text = f"[{name}]({name})"
            if options.include_blocks:
                blocks.append(schema.OcrBlock(type=block.kind, content=content, **corners, **ids))
            if moved.get(block.kind):
                margins[block.kind].append(text)
            else:
                parts += ["\n" if block.kind == previous == "list" else "\n\n", text]
                previous = block.kind
        if (outcome := result.outcome) != "stop":
            parts += ["\n\n", truncation_comment(outcome, result.error, result.doubts)]
        page = schema.OcrPage(
            index=result.index,
            markdown="".join(parts[1:]),
            images=images,
            tables=tables,
            dimensions=_dimensions(geometry) if geometry else None,
            header="\n\n".join(margins["header"]) or None,
            footer="\n\n".join(margins["footer"]) or None,
            blocks=blocks if options.include_blocks else None,
            finish_reason="error" if outcome == "doubt" else outcome,
            outcome=outcome,
            findings=[_finding(found, geometry) for found in result.findings if geometry],
        )
        return page, crops

    def _wants(self, box: Box) -> bool:
        limit, min_size = self._options.image_limit, self._options.image_min_size or 0
        return (limit is None or self._images < limit) and min(box.width, box.height) >= min_size


def _corners(box: Box | None, geometry: Geometry) -> dict[str, Any]:
    """Corners on the page as a viewer shows it. A block with no box gets the whole page."""
    shown = (box or Box(0, 0, *geometry.size)).turned_back(geometry.quarter_turns, geometry.size)
    return dict(zip(schema.Corners.model_fields, shown, strict=True))


def _finding(found: Finding, geometry: Geometry) -> schema.OcrFinding:
    corners = _corners(found.box, geometry)
    return schema.OcrFinding(status=found.status, kind=found.kind, message=found.message, **corners)


def _dimensions(geometry: Geometry) -> schema.OcrDimensions:
    width, height = geometry.size[:: -1 if geometry.quarter_turns % 2 else 1]
    return schema.OcrDimensions(dpi=geometry.dpi, width=width, height=height)


def truncation_comment(
    reason: schema.Outcome, error: ApiError | None, doubts: Sequence[Finding] = ()
) -> str:
    """Mistral's SDK drops `finish_reason`, so the Markdown repeats it in a comment."""
    causes = [error.message] if error else []
    causes += list(dict.fromkeys(doubt.message for doubt in doubts))[:_CAUSES_IN_COMMENT]
    cause = f": {' '.join(causes)}" if causes else ""
    cause = html.escape(" ".join(cause.split()), quote=False).replace("](", "] (")
    return f"<!-- truncated: {reason}{cause} -->"
