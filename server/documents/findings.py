"""What a check says about a page."""

from dataclasses import dataclass
from typing import Literal

from galley.server.documents.geometry import Box

# `checked`: a check ran. `mended`: the reply was put right. `doubt`: the page may be wrong.
Status = Literal["checked", "mended", "doubt"]


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    kind: str  # A lasting name, such as `missing_text`. docs/reference/ocr.md lists them.
    message: str  # One sentence for a person.
    box: Box | None = None  # On the page as the model saw it. None is the whole page.
