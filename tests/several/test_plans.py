import shlex

import pytest
import yaml

from galley.server.cli.serve import make_parser
from galley.server.core.errors import StartupError
from galley.server.several.plans import read_plans


@pytest.fixture
def plans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(line, config=None):
        if config is not None:
            (tmp_path / "c.yaml").write_bytes(config.encode())
            line += " --config c.yaml"
        return read_plans(make_parser(), shlex.split(line))

    return read


@pytest.mark.parametrize(
    "line", ["", "a/b", "a/b --served-model-name c/d e/f", "a/b --port 1 stray", "--model a/b"]
)
def test_a_single_model_has_no_plan(plans, line):
    assert plans(line) == []
    assert plans(line, "max-model-len: 5") == []


@pytest.mark.parametrize(
    "line", ["a/b c/d --port 1 -tp 2", "--port 1 a/b c/d -tp 2", "a/b --port 1 -tp 2 -- c/d"]
)
def test_each_model_gets_every_flag(plans, line, tmp_path):
    words = [plan.words(tmp_path / "unused") for plan in plans(line)]
    assert words == [[model, "--port", "1", "-tp", "2"] for model in ("a/b", "c/d")]


def test_an_items_flags_beat_the_command_line_and_the_top_of_the_file(plans, tmp_path):
    config = (
        "\ufeffapi-key: [secret]\r\ndtype: half\r\nmodels:\r\n- a/b\r\n- model: a/b\r\n"
        "  served_model_name: [x, y]\r\n  dtype: float32\r\n  tensor_parallel_size: 1\r\n"
    )
    first, second = plans("-tp 2 --seed=1", config)
    file = tmp_path / "out.yaml"
    assert first.words(file) == ["a/b", "--config", str(file), "-tp", "2", "--seed=1"]
    assert yaml.safe_load(file.read_text()) == {"api-key": ["secret"], "dtype": "half"}
    assert second.words(file) == ["a/b", "--config", str(file), "--seed=1"]
    assert yaml.safe_load(file.read_text())["dtype"] == "float32"
    assert second.names == ["x", "y"]


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("a/b a/b", None, "2 models have the name a/b"),
        ("a/b c/d --served_model_name x", None, "--served-model-name would apply to every"),
        ("a/b c/d --headless", None, "Remove --headless"),
        ("a/b", "models: [c/d]", "in one place"),
        ("", "{model: a/b, models: [c/d]}", "in one place"),
        ("", "models: a/b", "must be a list"),
        ("", "models:", "must be a list"),
        ("", "models: [a/b, {name: c/d}]", "item 2 of `models` names no model"),
        ("", "models: [a/b, {model: c/d, api_key: x}]", "`api-key`, which is for the whole"),
        ("", "models: [a/b, {model: c/d, recipe: keyed.yaml}]", "`api-key`, which is for the"),
    ],
)
def test_a_mistake_is_named(plans, tmp_path, line, config, message):
    (tmp_path / "keyed.yaml").write_text("environment: {GALLEY_API_KEY: a-key}")
    with pytest.raises(StartupError, match=message):
        plans(line, config)
