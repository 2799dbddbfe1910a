"""The real OCR service with no engine: a function gives the model's reply to each picture."""

from pathlib import Path
from types import SimpleNamespace

from galley.recipes import catalog, layers
from galley.server.core.limits import Limits
from galley.server.documents.office import Office
from galley.server.ocr import schema
from galley.server.ocr.service import OcrService


class _InProcess:
    """In place of the worker processes, which take seconds to start."""

    async def run(self, function, *arguments):
        return function(*arguments)


def service(recipe, read):
    """`recipe` is a built-in one's name, and `read` stands for `Gateway.read`."""
    backend = SimpleNamespace(
        launch=SimpleNamespace(args=SimpleNamespace(data_parallel_size=1)),
        facts=SimpleNamespace(max_images=1),
        on_gpu=False,
        takes_references=False,
    )
    gateway = SimpleNamespace(
        recipe=layers.settings(catalog.named(recipe).layers),
        backend=backend,
        limits=Limits(),
        model_names=[recipe],
        workers=_InProcess(),
        office=Office(_InProcess()),
        chat=None,
        read=lambda body, name, picture, _reference: read(body, name, picture),
    )
    return OcrService(gateway)


async def first_page(ocr, path, **options):
    reply = await ocr.read(Path(path), schema.Options(pages="0", **options), "page")
    return reply.pages[0]
