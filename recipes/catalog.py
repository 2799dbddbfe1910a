"""Recipe files: the built-in ones in models/, and which of them fits a checkpoint."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from galley import templates
from galley.recipes import document
from galley.recipes.checkpoint import Checkpoint
from galley.recipes.document import Document, Key
from galley.recipes.layers import Layer, leaves, validated
from galley.recipes.schema import VERSION, Header, Variant, When

FOLDER = Path(__file__).parent / "models"


@dataclass(frozen=True)
class Choice:
    name: str
    layers: tuple[Layer, ...] = ()


GENERIC = Choice("generic")


@dataclass(frozen=True)
class RecipeFile:
    document: Document
    header: Header
    base: Choice
    variants: tuple[tuple[When, Choice], ...]

    def choices(self) -> list[Choice]:
        return [self.base, *(choice for _, choice in self.variants)]

    def fit(self, checkpoint: Checkpoint) -> Choice:
        """The first variant whose conditions hold, or else the file's own settings."""
        fitting = (choice for when, choice in self.variants if _holds(when, checkpoint))
        return next(fitting, self.base)


def load(path: Path, *, operator: bool) -> RecipeFile:
    file = document.read(path)
    if (version := file.data.get("version", VERSION)) != VERSION:
        message = f"this Galley reads recipes of `version: {VERSION}`, not {version!r}."
        raise file.error(("version",), message)

    def layer(name: str, data: dict[str, Any], at: Key, sources: dict[str, str]) -> Layer:
        origin = f"file {path.name}" if operator else f"recipe {name}"
        result = Layer(origin, data, operator, sources, file, at)
        for key, value in leaves(data):
            if key[0] == "bounds" and key[-1] == "clamp" and value and not operator:
                raise result.error(key, "only an operator's file may clamp.")
        return result

    own, rest = _split(file.data, Header)
    header = validated(Header, Layer("", own, document=file))
    if header.extends and not operator:
        raise file.error(("extends",), "only an operator's file may extend another recipe.")
    name = header.name or path.stem
    base = layer(name, rest, (), header.sources)
    variants = []
    for index, data in enumerate(header.variants):
        at = ("variants", index)
        own, rest = _split(data, Variant)
        variant = validated(Variant, Layer("", own, document=file, at=at))
        top = layer(variant.name, rest, at, header.sources | variant.sources)
        variants.append((variant.when, Choice(variant.name, (base, top))))
    return RecipeFile(file, header, Choice(name, (base,)), tuple(variants))


@cache
def built_in(path: Path) -> RecipeFile:
    return load(path, operator=False)


def files(mentioning: str = "") -> Iterator[RecipeFile]:
    # Parsing every file would be most of the time that `galley recipe` takes.
    for path in sorted(FOLDER.glob("*.yaml")):
        if mentioning == path.stem or mentioning in path.read_text(encoding="utf-8"):
            yield built_in(path)


def names() -> list[str]:
    return sorted([GENERIC.name, *(choice.name for file in files() for choice in file.choices())])


def named(name: str) -> Choice | None:
    choices = (choice for file in files(name) for choice in file.choices())
    return GENERIC if name == GENERIC.name else next((c for c in choices if c.name == name), None)


def match(checkpoint: Checkpoint) -> Choice:
    for architecture in checkpoint.architectures:
        for file in files(architecture):
            if architecture in file.header.architectures:
                return file.fit(checkpoint)
    return GENERIC


def _split(data: dict[str, Any], model: type[Header | Variant]) -> tuple[Any, Any]:
    own = {key: value for key, value in data.items() if key in model.model_fields}
    return own, {key: value for key, value in data.items() if key not in own}


def _holds(when: When, checkpoint: Checkpoint) -> bool:
    configs = (checkpoint.config, checkpoint.text_config)
    template = checkpoint.chat_template or ""
    ending = when.prompt_ends_with
    name = checkpoint.short_name.lower()
    return (
        (not when.named or any(fnmatch.fnmatch(name, pattern.lower()) for pattern in when.named))
        and all(any(c.get(key) == value for c in configs) for key, value in when.config.items())
        and all(any(fnmatch.filter(c, pattern) for c in configs) for pattern in when.config_has)
        and all(text in template for text in when.template_has)
        and all(word in templates.variables(template) for word in when.template_reads)
        and (ending is None or templates.sample_prompt(template).rstrip().endswith(ending))
        and all(fnmatch.filter(checkpoint.files.names(), pattern) for pattern in when.files)
        and all(checkpoint.token_id(text) is not None for text in when.tokens)
    )
