"""DeepSeek-OCR's real frontend over a scripted engine, for loops, stalls and other faults."""

import json
from unittest import mock

import pytest
from mistralai.client import Mistral

from galley.server.ocr import service
from galley.server.ocr.reading import Reader
from support import shapes
from tests.ocr.requests import uri
from tests.ocr.script import KEY, LIMITS, Script


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    from vllm import ModelRegistry
    from vllm.multimodal.media import connector
    from vllm.renderers.base import BaseRenderer

    from galley.server.engine.features import plugin
    from support.scripted import scripted

    folder = tmp_path_factory.mktemp("scripted")
    model = shapes.write("deepseek-ocr-small", folder / "model")
    (recipe := folder / "recipe.yaml").write_text(json.dumps({"required": {"max_tokens": 3000}}))
    flags = ["--served-model-name", "reader", "--load-format", "dummy", "--recipe", recipe]
    flags += ["--api-key", KEY, "--allowed-local-media-path", folder]
    flags += [f"--limit={name}={value}" for name, value in LIMITS.items()]
    # The model's plugin changes vLLM in this process, which other tests share.
    with (
        mock.patch.dict(ModelRegistry.models),
        mock.patch.object(connector, "ImageMediaIO", connector.ImageMediaIO),
        mock.patch.object(BaseRenderer, "__init__", BaseRenderer.__init__),
        mock.patch.object(plugin, "_installed", set()),
        scripted(model, *flags) as server,
    ):
        server.folder = folder
        yield server


@pytest.fixture
def script(frontend):
    script, check, cover = Script(frontend), service.checked, Reader._cover

    async def checked(*arguments):
        return await check(*arguments) if script.is_checked else arguments[-1]

    async def covered(*arguments):
        return await cover(*arguments) if script.is_checked else arguments[1]

    with (
        mock.patch.object(Reader, "_cover", covered),
        mock.patch.object(frontend.core, "_play", script.play),
        mock.patch.object(service, "checked", checked),
    ):
        yield script


@pytest.fixture
def sdk(frontend, script):
    with Mistral(api_key=KEY, server_url=frontend.url) as client:

        def process(data, **options):
            source = {"type": "document_url", "document_url": uri(data)}
            return client.ocr.process(
                **{"model": "mistral-ocr-latest", "document": source} | options
            )

        yield process


@pytest.fixture
def upload(frontend, script):
    return lambda data, **fields: frontend.http.post("/v1/ocr", files={"file": data}, data=fields)
