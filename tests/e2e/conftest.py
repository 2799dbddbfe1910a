"""One real SmolLM2 engine, shared by every test in this folder."""

import pytest

from tests.serving import SMOLLM, serve

KEY = "test-key"
# Ours stands in for it, and stays off until a request asks.
BLOCKER = "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"


@pytest.fixture(scope="package")
def smollm():
    flags = ["--enforce-eager", "--max-model-len", "1024", "--logits-processors", BLOCKER]
    with serve(SMOLLM, *flags, "--api-key", KEY, api_key=KEY) as server:
        yield server
