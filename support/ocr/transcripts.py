"""What DeepSeek-OCR would write for a page, made from granite-docling's real reply to it."""

import json
import re
from pathlib import Path

from tokenizers import Tokenizer

from support import shapes

_ELEMENT = re.compile(r"<(\w+)>((?:<loc_\d+>){4})(.*?)</\1>", re.DOTALL)
_CELL = re.compile(r"<(fcel|ched|rhed|srow|ecel|lcel|ucel|xcel)>([^<]*)")
_TAG = re.compile(r"</?\w+>")
_HYPHEN = re.compile(r"(?<=[a-zA-Z])-(?=\w)")
_SECOND_MARK = re.compile(r"^- (?=\(?\w{1,2}[.)] )|(?<=^- )[·•] ")
# DocTags' element: DeepSeek-OCR's label, and the Markdown around the text.
_FORMS = {
    "title": ("title", "# {}"),
    "section_header": ("sub_title", "## {}"),
    "list_item": ("text", "- {}"),
    "caption": ("image_caption", "<center>{} </center>"),
    "formula": ("equation", "\\[{}\\]"),
    "picture": ("image", ""),
    "chart": ("image", ""),
}


def grounded(doctags: str) -> str:
    blocks = []
    for tag, places, inner in _ELEMENT.findall(doctags):
        box = [int(place) * 999 // 500 for place in re.findall(r"\d+", places)]
        own, _, caption = inner.partition("<caption>")
        label, form = _FORMS.get(tag.partition("_level")[0], ("text", "{}"))
        # Its published replies have a space after a hyphen, and no page headers or footers.
        text = form.format(_HYPHEN.sub("- ", _TAG.sub("", own).strip()))
        if tag.startswith("page_"):
            continue
        if tag == "list_item":
            text = _SECOND_MARK.sub("", text)
        if tag == "otsl":
            label, text = "table", _table(own)
        blocks.append(f"<|ref|>{label}<|/ref|><|det|>[{box}]<|/det|>\n{text}")
        if caption:
            blocks.append(grounded(f"<caption>{caption}"))
    return "  \n\n".join(blocks)


def _table(otsl: str) -> str:
    rows = (
        "".join(f"<td>{text.strip()}</td>" for _, text in _CELL.findall(row))
        for row in otsl.split("<nl>")
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows if row)}</table>"


def ocr_tokenizer(deepseek_v3: Path) -> Tokenizer:
    """DeepSeek-V3's tokenizer.json, with the OCR model's markup at its published ids."""
    data = json.loads(deepseek_v3.read_text(encoding="utf-8"))
    added = data["added_tokens"]
    data["added_tokens"] = [token for token in added if token["id"] < shapes.OCR_MARKUP_START]
    tokenizer = Tokenizer.from_str(json.dumps(data))
    tokenizer.add_special_tokens([*shapes.OCR_MARKUP, *shapes.TABLE_CELLS])
    return tokenizer
