"""Which built-in recipe a checkpoint gets, and what is in it."""

import ast
import hashlib
import importlib.util
from collections import Counter
from pathlib import Path

import pytest

from galley.recipes import Checkpoint, RecipeError, apply, catalog, resolve
from tests.recipes.checkpoints import FAMILIES, PLAIN, recipe, write

R1 = {"temperature": 0.6, "top_p": 0.95}
GLM = {"temperature": 1.0, "top_p": 0.95}
QWEN = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0}
OCR = {"temperature": 0, "max_tokens": 8192, "skip_special_tokens": False}
CHANDRA = {"temperature": 0, "top_p": 0.1, "max_tokens": 12384}
# As their makers publish them: tool parser, reasoning parser, draft tokens, default sampling.
# A parser that is left to detection is None.
PUBLISHED = {
    "deepseek-ocr": (None, None, None, OCR),
    "deepseek-ocr-2": (None, None, None, OCR),
    "unlimited-ocr": (None, None, None, OCR),
    "granite-docling": (None, None, None, OCR),
    "lightonocr": (None, None, None, {"temperature": 0.2, "top_p": 0.9}),
    "olmocr-2": (None, None, None, {"temperature": 0.1, "max_tokens": 8000}),
    "dots-ocr": (None, None, None, {"temperature": 0.1, "top_p": 1, "max_tokens": 16384}),
    "chandra": (None, None, None, CHANDRA),
    "chandra-2": (None, None, None, CHANDRA),
    "deepseek-v3-chat": ("deepseek_v3", None, 3, {"temperature": 0.3}),
    "deepseek-r1": ("deepseek_v3", "deepseek_r1", 3, R1),
    "deepseek-v3.1": ("deepseek_v31", "deepseek_v3", 3, {}),
    "deepseek-v3.2": ("deepseek_v32", "deepseek_v3", 3, GLM),
    "deepseek-v3.2-exp": ("deepseek_v32", "deepseek_v3", 3, {}),
    "deepseek-v4-dspark": ("deepseek_v4", "deepseek_v4", None, {"temperature": 1, "top_p": 1}),
    "kimi-k2": ("kimi_k2", None, None, {"temperature": 0.6}),
    "kimi-k2-thinking": ("kimi_k2", "kimi_k2", None, {"temperature": 1}),
    "glm-4.5": (None, None, 1, R1),
    "glm-4.7": (None, None, 1, GLM),
    "glm-5-chat": (None, None, 3, GLM),
    "glm-5.2": (None, None, 5, {"temperature": 1}),
    "glm-5.3-flash-chat": ("glm47", "glm45", 5, {"temperature": 1}),
    "glm-5.3-flash-text-chat": ("glm47", "glm45", None, {"temperature": 1}),
    "gpt-oss": ("openai", "openai_gptoss", None, {"temperature": 1, "top_p": 1}),
    "llama-3.1": ("llama3_json", None, None, {"temperature": 0.6, "top_p": 0.9}),
    "minimax-m2": (None, None, None, GLM | {"top_k": 40}),
    "ministral-3": ("mistral", None, None, {"temperature": 0.15}),
    "qwen3-hybrid": (None, None, None, QWEN | R1),
    "qwen3-thinking": (None, None, None, QWEN | R1),
    "qwen3-instruct": (None, None, None, QWEN),
    "qwen3.6": (None, None, 3, GLM | {"top_k": 20}),
    "qwq": (None, None, None, R1 | {"top_k": 40, "min_p": 0}),
    "qwen3-vl-thinking": (None, None, None, R1 | {"top_k": 20}),
    "deepseek-r1-distill-qwen3": (None, "deepseek_r1", None, R1),
    "kimi-k2.5": (None, None, None, GLM),
    "kimi-k3": ("kimi_k3", "kimi_k3", None, {}),
    "ling-3": (None, None, None, R1),
    "step-3.5": (None, None, None, R1),
    "qwen3-omni": (None, None, None, R1 | {"top_k": 20}),
    "glm-4.5v": (None, None, None, {"top_k": 1, "repetition_penalty": 1.1}),
    "llama-4": (None, None, None, {"temperature": 0.6, "top_p": 0.9}),
    "seed-oss": (None, None, None, {"temperature": 1.1, "top_p": 0.95}),
    "smollm2": ("hermes", None, None, {"temperature": 0.2, "top_p": 0.9}),
}


def vllm_source(path):
    """vLLM's registries are read as text: importing them takes longer than all these tests."""
    return ast.parse((Path(importlib.util.find_spec("vllm").origin).parent / path).read_text())


def registered(path):
    tables = (node for node in ast.walk(vllm_source(path)) if isinstance(node, ast.Dict))
    return {key.value for table in tables for key in table.keys if isinstance(key, ast.Constant)}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    return {name: recipe(tmp_path_factory.mktemp("qwen3-hybrid"), name) for name in FAMILIES}


def test_every_recipe_is_reached_by_the_files_of_its_family_and_not_by_the_folder(recipes):
    assert {name: found.name for name, found in recipes.items()} == {n: n for n in FAMILIES}
    # Operators' files name these, so one may be added here but never taken away.
    assert catalog.names() == sorted(FAMILIES)


def test_no_architecture_has_two_files():
    counts = Counter(name for file in catalog.files() for name in file.header.architectures)

    assert set(counts.values()) == {1}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_recipe_has_the_published_values(recipes, name):
    found = recipes[name]
    sampling = found.defaults[found.thinking.default if found.thinking else None]
    drafts = found.mtp and found.mtp.tokens
    tool_parser = found.tool_parser if found.sets("tool_parser") else None

    assert (tool_parser, found.reasoning_parser, drafts, sampling) == PUBLISHED[name]


def test_every_value_names_its_source(recipes):
    rows = [row for found in recipes.values() for row in found.describe()]
    ours = [row for row in rows if row["origin"].startswith("recipe ")]

    assert len(ours) > 300
    assert [row for row in ours if not row["source"]] == []


def test_every_name_is_one_that_vllm_knows(recipes):
    (arguments,) = (
        node
        for node in vllm_source("engine/arg_utils.py").body
        if getattr(node, "name", "") == "EngineArgs"
    )
    flags = {node.target.id for node in arguments.body if isinstance(node, ast.AnnAssign)}
    every = recipes.values()
    used = {
        "tool_parsers/__init__.py": {found.tool_parser for found in every},
        "reasoning/__init__.py": {found.reasoning_parser for found in every},
        "tokenizers/registry.py": {found.engine.get("tokenizer_mode") for found in every},
        "envs.py": {name for found in every for name in found.environment},
        "model_executor/models/registry.py": {
            name for file in catalog.files() for name in file.header.architectures
        },
    }

    for path, names in used.items():
        assert names - registered(path) <= {None}, path
    engine = {name for found in every for name in found.engine}
    assert engine - flags == {"chat_template_content_format"}  # A flag of the frontend.


def test_the_blockers_whitelist_is_looked_up_in_the_tokenizer(tmp_path):
    vocabulary = {"model": {"vocab": {"<td>": 7}}, "added_tokens": [{"content": "</td>", "id": 9}]}
    architecture = "DeepseekOCRForCausalLM"

    with pytest.raises(RecipeError, match="'<td>', which is not a single token"):
        resolve(write(tmp_path, architecture))
    found = resolve(write(tmp_path, architecture, files={"tokenizer.json": vocabulary}))
    assert found.blocker.whitelist_token_ids == (7, 9)


def test_mistrals_own_format_needs_no_config_json(tmp_path):
    (tmp_path / "params.json").write_text('{"dim": 8, "vocab_size": 10}')
    (tmp_path / "consolidated.safetensors").touch()

    assert resolve(Checkpoint.open(tmp_path)).name == "mistral-native"


def test_a_recipe_can_be_named_or_turned_off(tmp_path):
    checkpoint = write(tmp_path, **FAMILIES["deepseek-r1"])

    assert resolve(checkpoint, "qwen3-instruct").defaults[None] == QWEN
    off = resolve(checkpoint, "none")
    assert (off.engine, off.defaults, off.mtp) == ({}, {None: {}}, None)
    assert off.tool_parser is off.reasoning_parser is off.tool_template is None
    with pytest.raises(RecipeError, match=r"Did you mean `qwen3-instruct`\?"):
        resolve(checkpoint, "qwen3-instrct")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("config.json", '{\n"a": 1,,\n}', "line 2: not valid JSON"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("generation_config.json", '{"temperature": "low"}', "sets temperature to 'low'"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, name, text, message):
    with pytest.raises(RecipeError, match=message):
        resolve(write(tmp_path, "LlamaForCausalLM", PLAIN, files={name: text}))


def test_every_ocr_model_has_a_second_try(recipes):
    retries = {name: found.ocr.retry for name, found in recipes.items() if found.ocr}

    assert len(retries) == 11
    assert all(retries.values())


def test_a_trained_prompt_is_its_makers_to_the_byte(recipes):
    published = {
        "chandra": "3cdbeed4e2b12e40",
        "chandra-2": "025935f3e1de1acd",
        "dots-ocr": "16ff71ac5d218f35",
        "olmocr-2": "c12f21aca8c6c559",
    }
    for name, digest in published.items():
        assert hashlib.sha256(recipes[name].ocr.prompt.encode()).hexdigest().startswith(digest)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("models/Chandra", "chandra"),
        ("hub/models--datalab-to--chandra/snapshots/0abc", "chandra"),
        ("home/chandra/model", "qwen3-vl"),
        ("hub/models--chandra--tuned/snapshots/0abc", "qwen3-vl"),
        ("chandra-chat", "qwen3-vl"),
    ],
)
def test_a_fine_tune_is_known_by_its_own_name_alone(tmp_path, folder, name):
    assert resolve(write(tmp_path / folder, **FAMILIES["chandra"])).name == name


@pytest.mark.parametrize(
    ("name", "asked", "used"), [("kimi-k3", "medium", "high"), ("step-3.7", "xhigh", "high")]
)
def test_an_effort_that_the_model_lacks_becomes_its_nearest(recipes, name, asked, used):
    assert apply(recipes[name], {"reasoning_effort": asked}).clamped == {"reasoning_effort": used}
