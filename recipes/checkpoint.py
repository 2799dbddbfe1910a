"""A checkpoint's config, templates and vocabulary. Needs no weights and no engine."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from galley.recipes import gguf
from galley.recipes.errors import RecipeError
from galley.recipes.files import Files, locate
from galley.recipes.secrets import masked

TEXT_CONFIG_KEYS = ("text_config", "language_config", "llm_config")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: dict[str, Any]
    files: Files
    tokenizer_files: Files

    @classmethod
    def open(
        cls,
        model: str | Path,
        *,
        revision: str | None = None,
        tokenizer: str | None = None,
        config_path: str | None = None,
        download_dir: str | None = None,
        refresh: bool = True,
    ) -> "Checkpoint":
        """`model`, `tokenizer` and `config_path` are each a folder, a hub id or a bucket's URL.

        Without `refresh`, a cached model is read as it is, with no check for a newer commit.
        """
        name = str(model)
        find = partial(locate, cache=download_dir, refresh=refresh)
        source = gguf.companion(name, tokenizer, config_path) if gguf.is_gguf(name) else name
        files = find(source, revision)
        config_files = find(config_path, revision) if config_path else files
        if path := config_files.path("config.json"):
            config = read_json(path)
        elif path := config_files.path("params.json"):
            config = _from_mistral(read_json(path))
        elif source != name:
            raise RecipeError(f"{source} has no config.json, and {gguf.NO_CONFIG}")
        else:
            raise RecipeError(
                f"{masked(config_path or name)} has no config.json (nor Mistral's params.json), so "
                "it is not a model that can be served. Name a whole checkpoint."
            )
        if tokenizer and tokenizer not in (name, source):
            return cls(name, config, files, find(tokenizer, None))
        return cls(name, config, files, files)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Checkpoint":
        """The checkpoint as the engine sees it under --hf-overrides."""
        return replace(self, config=_updated(self.config, overrides))

    def path(self, filename: str) -> Path | None:
        """One of the checkpoint's files, fetched if need be; None if it has no such file."""
        return self.files.path(filename)

    @property
    def short_name(self) -> str:
        """The repository's or folder's own name, without its owner or the folders above it."""
        path = os.path.abspath(self.name)
        cached = re.search(r"/models--(?:[^/]*--)?([^/]+)/snapshots/[^/]+$", path)
        return cached[1] if cached else os.path.basename(path)

    @property
    def architectures(self) -> tuple[str, ...]:
        names = self.config.get("architectures") or ()
        return tuple(map(str, names)) if isinstance(names, list | tuple) else (str(names),)

    @property
    def text_config(self) -> dict[str, Any]:
        for key in TEXT_CONFIG_KEYS:
            if isinstance(nested := self.config.get(key), dict):
                return nested
        return self.config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.path("generation_config.json")
        return read_json(path) if path else {}

    @cached_property
    def chat_template(self) -> str | None:
        """The template for requests without tools, looked for in the engine's order."""
        if path := self.tokenizer_files.path("chat_template.jinja"):
            return _read(path)
        template = self._tokenizer_json("chat_template.json").get("chat_template")
        return _named(template or self._tokenizer_config.get("chat_template"), "default")

    @cached_property
    def tool_template(self) -> str | None:
        """A second template, which the engine takes for requests with tools."""
        if path := self.tokenizer_files.path("additional_chat_templates/tool_use.jinja"):
            return _read(path)
        return _named(self._tokenizer_config.get("chat_template"), "tool_use")

    def token_id(self, text: str) -> int | None:
        """The id of the one token that is spelt `text`."""
        added = self._tokenizer_config.get("added_tokens_decoder") or {}
        for number, token in added.items():
            if token.get("content") == text:
                return int(number)
        return self._vocabulary.get(text)

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        return self._tokenizer_json("tokenizer_config.json")

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        tokenizer = self._tokenizer_json("tokenizer.json")
        if not tokenizer:
            return self._tokenizer_json("vocab.json") | self._tokenizer_json("added_tokens.json")
        words = tokenizer.get("model", {}).get("vocab", {})
        if isinstance(words, list):  # Unigram models list [piece, score] pairs.
            words = {entry[0]: number for number, entry in enumerate(words)}
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
        return {**words, **added}

    def _tokenizer_json(self, filename: str) -> dict[str, Any]:
        path = self.tokenizer_files.path(filename)
        return read_json(path) if path else {}


def read_json(path: Path) -> dict[str, Any]:
    text = _read(path)
    if text.startswith("version https://git-lfs"):
        raise RecipeError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise RecipeError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). "
            "Fix the file or download it again."
        ) from None
    if not isinstance(data, dict):
        raise RecipeError(f"{path} must hold a JSON object. Fix the file or download it again.")
    return data


def _named(templates: Any, name: str) -> str | None:
    listed = (
        templates if isinstance(templates, list) else [{"name": "default", "template": templates}]
    )
    found = {t.get("name"): t.get("template") for t in listed if isinstance(t, dict)}.get(name)
    return found if isinstance(found, str) and found else None


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RecipeError(f"Cannot read {path}: {error}.") from None


def _updated(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(config)
    for key, value in overrides.items():
        # As in vLLM, a nested model config is updated and any other object is replaced.
        nested = key.endswith("_config") and key != "quantization_config"
        if nested and isinstance(value, Mapping) and isinstance(config.get(key), dict):
            value = _updated(config[key], value)
        result[key] = value
    return result


def _from_mistral(params: dict[str, Any]) -> dict[str, Any]:
    """Mistral's own format names no class and spells the sizes differently."""
    if params.get("vision_encoder") or (params.get("multimodal") or {}).get("vision_encoder_args"):
        architecture = "PixtralForConditionalGeneration"
    elif moe := params.get("moe"):
        large = moe.get("num_shared_experts")
        architecture = "MistralLarge3ForCausalLM" if large else "MixtralForCausalLM"
    else:
        architecture = "MistralForCausalLM"
    names = {
        "dim": "hidden_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
    }
    renamed = {names.get(key, key): value for key, value in params.items()}
    return {"architectures": [architecture], "model_type": "mistral"} | renamed
