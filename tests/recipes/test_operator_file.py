"""An operator's file: the stored format, the ways it gets saved, and mistakes in it."""

import codecs
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from galley.recipes import RecipeError, apply, schema
from support import ROOT
from tests.recipes.checkpoints import recipe, shown

FORMATS = Path(__file__).parent / "formats"
TEXT = (FORMATS / "version-1.yaml").read_text()
MEANING = json.loads((FORMATS / "version-1.json").read_text())
SAVED = {
    "as it is": TEXT,
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "UTF-16, as PowerShell writes": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big end first": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "no last newline": TEXT.rstrip(),
    "spaces and tabs at line ends": TEXT.replace("\n", " \t\n"),
    "blank lines": TEXT.replace("\n", "\n\n"),
    "document marks": f"---\n{TEXT}...\n",
    "all indented": "".join(f"    {line}\n" for line in TEXT.splitlines()),
    "numbers spelt otherwise": TEXT.replace("0.01", "1e-2").replace(": 40\n", ": 040\n"),
    "no version": TEXT.replace("version: 1\n", ""),
}


def keys(model):
    for name, field in model.model_fields.items():
        yield name
        for kind in getattr(field.annotation, "__args__", (field.annotation,)):
            if isinstance(kind, type) and issubclass(kind, schema.Strict):
                yield from keys(kind)


@pytest.mark.parametrize("way", SAVED)
def test_version_1_keeps_its_meaning_however_it_is_saved(tmp_path, way):
    found = recipe(tmp_path, "deepseek-ocr", SAVED[way])

    assert MEANING.items() <= shown(found).items()
    assert found.environment == {"VLLM_USE_DEEP_GEMM": "0"}


def test_the_keys_that_version_1_gained_keep_their_meaning(tmp_path):
    found = recipe(tmp_path, "generic", (FORMATS / "version-1-additions.yaml").read_text())
    sent = [apply(found, {"reasoning_effort": word}).values for word in ("high", "none")]

    assert found.optional_thought
    assert [each["chat_template_kwargs"] for each in sent] == [{"mode": "deep"}, {"mode": "brief"}]


def test_the_keys_for_pictures_keep_their_meaning(tmp_path):
    ocr = recipe(tmp_path, "generic", (FORMATS / "version-1-pictures.yaml").read_text()).ocr

    assert (ocr.prompt, ocr.prompt_first, ocr.annotates) == ("", True, True)
    assert (ocr.longest_side, ocr.min_side, ocr.max_pixels) == (1000, 500, 900_000)


def test_every_key_is_in_a_kept_file_and_in_the_manual():
    names = {
        key for model in (schema.Header, schema.Variant, schema.Settings) for key in keys(model)
    }
    kept = "".join(path.read_text() for path in FORMATS.glob("*.yaml"))
    manual = (ROOT / "docs/reference/recipes.md").read_text()

    assert names - set(re.findall(r"(\w+):", kept)) == set()
    assert names - set(re.findall(r"`(\w+):?`", manual)) == set()


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("# mine\n\ndefaults:\n  temprature: 0.5", 4, "Did you mean `temperature`?"),
        ("defaults:\r\n  top_p: 1\r\n  Top-K: 5\r\n", 3, "Did you mean `top_k`?"),
        ("default:\n  temperature: 0.5", 1, "Did you mean `defaults`?"),
        ("mtp: null\ntemperature: 0.5", 2, "belongs under `defaults:`"),
        ("defaults:\n  tool_parser: hermes", 2, "belongs at the top level"),
        ("max_model_len: 4096", 1, "vLLM's flags go under `engine:`"),
        ("mtp:\n  token: 3", 2, "Did you mean `tokens`?"),
        ("mtp: 3", 1, "`key: value` lines"),
        ("mtp: null\ndefaults:\n#  top_p: 1\n", 2, "`defaults` is empty"),
        ("```yaml\nmtp: null\n```", 1, "Remove the backticks"),
        ("thinking: null\nengine:\n  --chat-template: a.jinja", 3, "Use `template:`"),
        ("engine:\n  revision: v2", 2, "on the command line"),
        ("environment:\n  A=B: 1", 2, "not a variable's name"),
        ("defaults:\n  temperature: 0,5", 2, "a number such as 0.5"),
        ("defaults:\n  temperature: '0.5'", 2, "without quotes"),
        ("defaults:\n  temperature: .nan", 2, "finite"),
        ("defaults:\n  temperature: 3", 2, "from 0 to 2"),
        ("defaults:\n  temperature:0.5", 1, "`key: value` lines"),
        ("defaults:\n\ttemperature: 0.5", 2, "Use spaces, not tabs"),
        ("defaults:\n  top_p: 1\n  top_p: 0.5", 3, "already set on line 2"),
        ("tool_parser: “hermes”", 1, "typographic quotes"),
        ("template_kwargs:\n  “name”: a", 2, "typographic quotes"),
        ("defaults:\n  stop: [a, ’b’]", 2, "typographic quotes"),
        ("defaults:\n\xa0\xa0top_p: 1", 2, "no-break space"),
        ("template_kwargs:\n  name:\xa0a", 2, "no-break space"),
        ("template_kwargs:\n  name: a\xa0", 2, "no-break space"),
        ("template_kwargs:\n  name: a\xa0# note", 2, "no-break space"),
        ("defaults:\n  stop: [a,\xa0b]", 2, "no-break space"),
        ("defaults:\n  stop:\n    -\xa0a", 3, "no-break space"),
        ("# é\r\nmtp: null\r\n\x1a".encode("utf-16"), 3, "control character (U+001A)"),
        ('mtp: null\ntool_parser: "hermes\nblocker: null', 2, "not valid YAML"),
        ("mtp: null\ntool_parser: a\x00", 2, "control character"),
        ("mtp: null\n# caf\xe9".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("bounds:\n  top_p: {min: 0.9, max: 0.5}", 2, "min is above max"),
        ("bounds:\n  temperature:\n    max: 5", 3, "must be from 0 to 2"),
        ("blocker: {ngram_size: 30, window_size: 10}", 1, "at least ngram_size"),
        ("\nblocker: {ngram_size: 3}", 2, "`blocker.window_size` is missing"),
        ("\nversion: 2\nnew_key: 1", 2, "reads recipes of `version: 1`"),
        ("\nextends: smolm2", 2, "Did you mean `smollm2`?"),
        ("\narchitectures: [Other]", 2, "this recipe is for Other"),
        ("\ntemplate: chatmll", 2, "Did you mean `chatml`?"),
        ("variants:\n- name: a\n  when: {files: [b]}\n  mpt: null", 4, "unknown key `mpt`"),
        ("variants:\n- name: a\n  when: {file: [b]}", 3, "Did you mean `files`?"),
        ("ocr:\n  prompt: a\n  format: det\n  retry: {top_p: 2}", 4, "at most 1"),
        ("", 1, "a recipe is a set of `key: value` lines"),
        ("engine: &a {b: *a}", 1, "too"),
    ],
    ids=repr,
)
def test_a_mistake_names_its_line_and_the_way_out(tmp_path, text, line, message):
    with pytest.raises(RecipeError) as mistake:
        recipe(tmp_path, "smollm2", text)

    assert f"own.yaml, line {line}: " in str(mistake.value)
    assert message in str(mistake.value)


def test_odd_characters_inside_a_value_are_the_users_own(tmp_path):
    found = recipe(tmp_path, "smollm2", 'template_kwargs: {a: 1\xa0km, b: "“x”", c: say “x”}')

    assert found.template_kwargs == {"a": "1\xa0km", "b": "“x”", "c": "say “x”"}


def test_a_template_file_is_utf_8(tmp_path):
    (tmp_path / "own.jinja").write_text("é{{ messages }}", encoding="utf-8-sig")
    assert recipe(tmp_path, "smollm2", "template: own.jinja").template == "é{{ messages }}"

    (tmp_path / "own.jinja").write_text("é{{ messages }}", encoding="utf-16")
    with pytest.raises(RecipeError, match=r"own\.jinja is not UTF-8 text"):
        recipe(tmp_path, "smollm2", "template: own.jinja")


SLIPS = ["null", "[]", "{}", "true", "-1", "0", "1.5", "x", "[1]", "[x]", "{x: 1}", "{x: [null]}"]
SLIPS += ["''", "1e999", "2026-01-01", "!!binary aGk=", "[[x]]", "{temperature: x}"]


def test_any_value_in_any_place_loads_or_is_a_located_mistake(tmp_path):
    lines = TEXT.splitlines()

    @given(st.integers(1, len(lines) - 1), st.sampled_from(SLIPS))
    def slip(number, value):
        key = lines[number].partition(":")[0]
        indent = len(key) - len(key.lstrip())
        rest = lines[number + 1 :]
        while rest and rest[0][: indent + 1].isspace():
            rest.pop(0)
        text = "\n".join([*lines[:number], f"{key}: {value}", *rest])
        try:
            json.dumps(recipe(tmp_path, "deepseek-ocr", text).describe(), allow_nan=False)
        except RecipeError as error:
            assert re.search(r"own\.yaml, line \d+: ", str(error))

    slip()
