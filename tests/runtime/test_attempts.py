"""Starts that take a fresh process: for a recipe's variables, and to give up MTP."""

import json
import subprocess

import pytest
from safetensors.torch import load_file, save_file

from support.serving import GALLEY, serve
from tests.engine.features.mtp import families

# vLLM imports a parser plugin once the recipe is in force, and before any engine starts.
PROBE = """
import json, os
import huggingface_hub.constants as hub
from vllm.v1.engine.core_client import VLLM_ENGINE_READY_TIMEOUT_S as timeout
names = ["VLLM_MAX_N_SEQUENCES", "VLLM_MAX_STOP_STRINGS", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "GONE"]
seen = [timeout, hub.HF_HUB_ETAG_TIMEOUT, *map(os.environ.get, names)]
print("seen", json.dumps(seen), flush=True)
os._exit(0)
"""
RECIPE = """
environment:
  VLLM_ENGINE_READY_TIMEOUT_S: 77
  HF_HUB_ETAG_TIMEOUT: 78
  VLLM_MAX_N_SEQUENCES: 79
  VLLM_MAX_STOP_STRINGS: 80
  VLLM_HTTP_TIMEOUT_KEEP_ALIVE: 81
  GONE: 82
"""
VARIANT = """
variants:
  - name: small
    when: {config: {hidden_size: 128}}
    environment: {VLLM_ENGINE_READY_TIMEOUT_S: 87, GONE: null}
"""


@pytest.mark.parametrize(
    ("recipe", "timeout", "gone"),
    [(RECIPE, 77, "82"), pytest.param(RECIPE + VARIANT, 87, None, marks=pytest.mark.full)],
    ids=["file", "variant"],
)
def test_a_recipes_variables_are_there_before_anything_reads_them(
    tiny, tmp_path, monkeypatch, recipe, timeout, gone
):
    (tmp_path / "probe.py").write_text(PROBE)
    monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "91")
    flags = ["--port", "0", "--recipe", "/dev/stdin", "--limit", "stop_strings=90"]
    flags += ["--verbose", "--tool-parser-plugin", tmp_path / "probe.py"]
    done = subprocess.run([*GALLEY, *tiny, *flags], input=recipe, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.partition("seen ")[2]) == [timeout, 78, "79", "90", "91", gone]


def test_a_variable_that_galley_must_set_is_refused_and_not_dropped(tiny, monkeypatch):
    # vLLM sets it in this process during other tests, and the shell's value beats a recipe's.
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    recipe = "environment: {VLLM_WORKER_MULTIPROC_METHOD: fork}"
    command = [*GALLEY, *tiny, "--port", "0", "--recipe", "/dev/stdin"]
    done = subprocess.run(command, input=recipe, capture_output=True, text=True, timeout=120)

    assert done.returncode == 1
    assert "Galley sets VLLM_WORKER_MULTIPROC_METHOD itself" in done.stderr


@pytest.fixture(scope="module")
def bad_draft(tmp_path_factory):
    """Every name is there, so the check passes. One of the draft's tensors is too narrow."""
    folder = families.write("glm-4-moe", tmp_path_factory.mktemp("bad_draft"))
    state = load_file(folder / "model.safetensors")
    name = "model.layers.2.eh_proj.weight"
    state[name] = state[name][:, :8].clone()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return [folder, "--enforce-eager"]


@pytest.mark.full
@pytest.mark.parametrize("frontends", [1, 2])
def test_a_draft_that_fails_to_load_is_given_up(bad_draft, frontends):
    with serve(*bad_draft, "--api-server-count", frontends) as server:
        reply = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 3})
        rows = {row["key"]: row for row in server.http.get("/v1/recipe").json()["values"]}
        cores = server.engine_cores()
        log = server.log()

    assert reply.status_code == 200
    assert rows["mtp"]["value"] == "off"
    assert "the start with it failed: AssertionError" in rows["mtp"]["origin"]
    assert "engine.speculative_config" not in rows
    assert len(cores) == 1
    assert "Starting again without MTP" in log
    assert "Traceback" not in log


@pytest.mark.full
def test_mtp_that_the_operator_asked_for_is_not_given_up(bad_draft):
    with serve(*bad_draft, "--mtp", 1, wait=False) as server:
        assert server.process.wait(600) == 1
        assert "Starting again" not in server.log()
