"""The request and the reply of `/v1/ocr`, in Mistral's shape."""

import re
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from galley.server.core.errors import invalid
from galley.server.core.request import ApiRequest
from galley.server.core.types import Json
from galley.server.documents.findings import Status
from galley.server.guards.screening import Shape, screen, shape
from galley.server.ocr.parsers.blocks import Kind

FinishReason = Literal["stop", "length", "repetition", "error"]
# Released clients know only those four, so a page in doubt is an `error` to them.
Outcome = Literal[FinishReason, "doubt"]
TableFormat = Literal["markdown", "html"]
Granularity = Literal["page", "word", "block"]

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_MAX_PAGES_TEXT = 100_000


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ImageUrl(_Strict):
    url: str
    detail: str | None = None


class Document(_Strict):
    """A `data:` URI, a URL or an uploaded file. The file's own bytes tell its format."""

    type: Literal["document_url", "image_url", "file"] | None = None
    document_url: str | None = None
    document_name: str | None = None
    image_url: str | ImageUrl | None = None
    file_id: str | None = None

    def location(self) -> tuple[str, str]:
        """The URL or the file's id, and the field that holds it."""
        image = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url
        given = {"document_url": self.document_url, "image_url": image, "file_id": self.file_id}
        urls = [(url, name) for name, url in given.items() if url is not None]
        if len(urls) != 1 or self.type not in (None, urls[0][1].removesuffix("_id")):
            message = "document needs either document_url, image_url or file_id, as its type says."
            raise invalid(message, param="document")
        return urls[0][0], f"document.{urls[0][1]}"


class Options(_Strict):
    model: str | None = Field(None, description="Null and `mistral-ocr-*` mean the served model.")
    pages: list[int] | str | None = Field(None, description="From 0: a list, or like `0,2-4`.")
    image_mode: str | None = Field(None, description="Also the header `X-Galley-Image-Mode`.")
    include_image_base64: bool | None = Field(None, description="Crop each figure, as a JPEG.")
    image_limit: int | None = Field(None, ge=0, description="Keep only the first figures.")
    image_min_size: int | None = Field(None, ge=0, description="Least width and height of one.")
    table_format: TableFormat | None = Field(None, description="Move tables to `tables`.")
    include_blocks: bool | None = Field(None, description="List each page's blocks and boxes.")
    extract_header: bool | None = Field(None, description="Move page headers to `header`.")
    extract_footer: bool | None = Field(None, description="Move page footers to `footer`.")
    check_text: bool | None = Field(None, description="False: leave a PDF's own text unused.")
    confidence_scores_granularity: Granularity | None = Field(None, description="What to score.")
    document_annotation_format: Json | None = Field(None, description="A schema for the whole.")
    document_annotation_prompt: str | None = Field(None, description="How to fill that schema.")
    bbox_annotation_format: Json | None = Field(None, description="A schema for each figure.")

    @classmethod
    def read(cls, request: ApiRequest, *, strict: bool) -> Self:
        """From JSON, or without `strict` from a form, whose values are all text."""
        rest = dict(request.body)
        screen(rest, _shape(cls), request, frozenset())
        if isinstance(pages := rest.get("pages"), list):
            if not all(type(page) is int for page in pages[:_MAX_PAGES_TEXT]):
                raise invalid("pages must hold whole numbers.", param="pages")
            rest["pages"] = ",".join(map(str, pages[:_MAX_PAGES_TEXT]))
        try:
            return cls.model_validate(rest, strict=strict)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[-1]
            path = problem["loc"][: 2 if problem["loc"][:1] == ("document",) else 1]
            param = ".".join(map(str, path))
            code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_value"
            raise invalid(f"{param}: {problem['msg']}.", param=param, code=code) from None

    def page_ranges(self) -> list[range] | None:
        """Sorted and not yet expanded, since a range may name any number of pages."""
        if self.pages is None:
            return None
        text = str(self.pages)
        ranges = []
        for part in text.split(",") if len(text) < _MAX_PAGES_TEXT else [""]:
            found = _RANGE.fullmatch(part)
            if not found or int(found[1]) > int(found[2] or found[1]):
                message = (
                    "pages takes numbers from 0 and rising ranges, such as [0, 1] or "
                    f'"0,2-4"; got {part[:40]!r}.'
                )
                raise invalid(message, param="pages")
            ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        return sorted(ranges, key=lambda pages: pages.start)


def _shape(model: type[Options]) -> Shape:
    document = shape(" ".join(Document.model_fields), image_url=shape("url", labels="detail"))
    nested = {"document": document} if "document" in model.model_fields else {}
    return shape(" ".join(model.model_fields), labels="id", hints="", for_template=False, **nested)


class OcrRequest(Options):
    document: Document


class Corners(BaseModel):
    top_left_x: int
    top_left_y: int
    bottom_right_x: int
    bottom_right_y: int


class OcrImage(Corners):
    id: str
    image_base64: str | None
    image_annotation: str | None = None


class WordScore(BaseModel):
    text: str
    confidence: float
    start_index: int


class BlockScores(BaseModel):
    average_content_confidence_score: float | None
    minimum_content_confidence_score: float | None


class PageScores(BaseModel):
    average_page_confidence_score: float
    minimum_page_confidence_score: float
    word_confidence_scores: list[WordScore]


class OcrBlock(Corners):
    type: Kind
    content: str
    image_id: str | None = None
    table_id: str | None = None
    confidence_scores: BlockScores | None = None


class OcrFinding(Corners):
    status: Status
    kind: str
    message: str


class OcrTable(BaseModel):
    id: str
    content: str
    format: TableFormat
    word_confidence_scores: list[WordScore] | None = None


class OcrDimensions(BaseModel):
    dpi: int
    height: int
    width: int


class OcrPage(BaseModel):
    index: int
    markdown: str
    images: list[OcrImage]
    tables: list[OcrTable]
    dimensions: OcrDimensions | None
    header: str | None
    footer: str | None
    blocks: list[OcrBlock] | None
    confidence_scores: PageScores | None = None
    finish_reason: FinishReason = Field(description="Anything but `stop` is a flagged page.")
    # Pages that an earlier release stored have neither of these.
    outcome: Outcome | None = Field(None, description="The same, with `doubt` apart from `error`.")
    findings: list[OcrFinding] = Field(
        [], description="What was checked, mended and left in doubt."
    )


class OcrUsage(BaseModel):
    pages_processed: int
    doc_size_bytes: int


class OcrResponse(BaseModel):
    pages: list[OcrPage]
    model: str
    usage_info: OcrUsage
    document_annotation: str | None = None
