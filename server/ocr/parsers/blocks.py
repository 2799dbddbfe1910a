"""What every parser returns: typed blocks of Markdown, with boxes in pixels."""

from dataclasses import dataclass
from typing import Literal

from galley.server.documents.geometry import Box

# Mistral's block types.
Kind = Literal[
    "text", "title", "list", "table", "image", "equation", "caption", "code", "references",
    "aside_text", "header", "footer", "signature",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Block:
    kind: Kind
    box: Box | None
    # Markdown that is safe to render. A figure has none, nor a table that was found but not read.
    content: str = ""
    # A table, in each form that a request can ask for.
    html: str = ""
    markdown: str = ""
