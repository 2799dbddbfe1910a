import asyncio
import itertools
from dataclasses import dataclass

import pytest

from support.ocr import pages, replay


@dataclass
class Read:
    page: object
    crops: list[str]

    @property
    def text(self):
        return self.page.markdown.partition("\n\n<!--")[0]

    def said(self, status):
        return {finding.kind for finding in self.page.findings if finding.status == status}


@pytest.fixture
def read(tmp_path):
    """Reads a page, or a PDF's bytes. The model gives `answer`, and `crop` for any part of it."""
    names = itertools.count()

    def read(page, answer, crop="", recipe="granite-docling", ending="stop", **options):
        crops = []

        async def model(_, name, _picture):
            crops.extend([name] if "region" in name else [])
            content, reason = (crop, "stop") if "region" in name else (answer, ending)
            return {"choices": [{"finish_reason": reason, "message": {"content": content}}]}

        path = tmp_path / f"{next(names)}.pdf"
        path.write_bytes(page if isinstance(page, bytes) else pages.pdf([page]))
        result = asyncio.run(replay.first_page(replay.service(recipe, model), path, **options))
        return Read(result, crops)

    return read
