"""One real SmolLM2 engine, shared by every test in this folder.

It starts with the command, variables, Secret and recipe file that the Helm chart renders.
"""

import pytest

from support.serving import SMOLLM, free_port, serve
from tests.deploy import chart, kubelet

KEY = "test-key"
# Ours stands in for it, and stays off until a request asks.
BLOCKER = "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"
FLAGS = ["--max-model-len", "1024", "--logits-processors", BLOCKER]
QUIET = {"GALLEY_VERBOSE": "0"}  # the default, which other tests' servers do not have
RECIPE = "bounds:\n  repetition_penalty: {max: 5, clamp: true}\n"


@pytest.fixture(scope="package")
def smollm(tmp_path_factory):
    with _from_chart() if chart.installed("helm") else _plain(tmp_path_factory) as server:
        yield server


def _from_chart():
    values = {"model": SMOLLM, "args": FLAGS, "recipe": RECIPE, "apiKeys": {"keys": [KEY]}}
    values["store"] = {"size": "1Gi"}
    objects = chart.render(values | {"gpus": 0, "host": "127.0.0.1", "port": free_port()})
    return kubelet.start(objects, chart.pods(objects)[0], api_key=KEY, env=QUIET)


def _plain(folders):
    """For a machine without Helm, where test_chart.py is skipped."""
    recipe = folders.mktemp("smollm") / "recipe.yaml"
    recipe.write_text(RECIPE)
    flags = [*FLAGS, "--recipe", recipe, "--log-format", "json", "--api-key", KEY]
    return serve(SMOLLM, *flags, api_key=KEY, env=QUIET)
