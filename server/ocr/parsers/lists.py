"""Lists whose items come one by one, as plain text."""

import re
from dataclasses import dataclass

from galley.server.ocr.parsers.escaping import literal

MAX_DEPTH = 8
# The model often copies the page's own bullet or number into an item. A dash may be a minus.
_BULLET = re.compile(r"\A(?:[·•◦▪‣]\s*|\*\s+|[-–]\s++(?![\d.$€£]))")
_NUMBER = re.compile(r"[0-9]{1,3}[.)] ")
# Such as `4.2`, `(a)` or `iv.`, for which Markdown has no list.
_LABEL = re.compile(r"(?:\d+(?:\.\d+)+\.?|[(\[]?(?:\d+|[a-z]|[ivx]+)[.)\]])\s", re.IGNORECASE)


@dataclass
class List:
    ordered: bool
    parent: "List | None" = None
    items: int = 0
    # Where the text of its last item begins, and with it a list inside that item.
    margin: int = 0

    @classmethod
    def inside(cls, lists: "list[List]", *, ordered: bool) -> "List":
        """`lists` are those that are open, from the outermost."""
        return cls(ordered, lists[:MAX_DEPTH][-1] if lists else None)

    def item(self, text: str) -> str:
        self.items += 1
        text = _BULLET.sub("", text)
        if own := _NUMBER.match(text):
            marker, text = own[0], text[own.end() :]
        else:
            marker = f"{self.items}. " if self.ordered and not _LABEL.match(text) else "- "
        marker = " " * (self.parent.margin if self.parent else 0) + marker
        self.margin = len(marker)
        return marker + literal(text)

    def interrupt(self) -> None:
        """After another kind of block, an indented item would be read as code."""
        self.margin = 0
        if self.parent:
            self.parent.interrupt()
