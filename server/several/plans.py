"""Turns `galley serve A B C`, or `models:` in --config, into a command line for each model."""

import argparse
import dataclasses
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from galley.recipes import document, secrets
from galley.recipes.files import could_be_a_model
from galley.recipes.resolution import file_environment
from galley.server.core.command_line import by_flag, for_vllm
from galley.server.core.errors import StartupError
from galley.server.core.options import variable
from galley.server.core.settings import Settings
from galley.server.guards.settings import GuardSettings

# The flags of the port, its guards and its store.
_OF_THE_PORT = frozenset(
    field.metadata.get("names", [field.name])[0].removeprefix("--").replace("_", "-")
    for field in (*dataclasses.fields(Settings), *dataclasses.fields(GuardSettings))
    if field.metadata.get("group", "model") != "model"
) - {"api-server-count", "stall-timeout"}
_OF_ONE_MODEL = ("served-model-name", "tokenizer", "hf-config-path", "revision", "lora-modules")
_SHORT = {"-tp": "tensor-parallel-size", "-pp": "pipeline-parallel-size", "-q": "quantization"}
_SHORT |= {"-dp": "data-parallel-size", "-asc": "api-server-count", "-n": "nnodes"}
_FORM = "Each item is a model's name, or has `model:` and that model's flags."


@dataclass(frozen=True)
class Plan:
    model: str
    # From the command line and from the top of the config file. These are for every model.
    flags: list[list[str]]
    common: dict[str, Any]
    # From its item of `models:`. These win.
    own: dict[str, Any]

    @property
    def names(self) -> list[str]:
        names = self.own.get("served-model-name") or self.model
        return [str(name) for name in (names if isinstance(names, list) else [names])]

    def words(self, config: Path) -> list[str]:
        """Writes `config`, so that no secret moves from a file to a command line."""
        kept = [word for group in self.flags if _name(group[0]) not in self.own for word in group]
        if not (values := self.common | self.own):
            return [self.model, *kept]
        config.write_text(yaml.safe_dump(values))
        return [self.model, "--config", str(config), *kept]


def read_plans(parser: argparse.ArgumentParser, words: list[str]) -> list[Plan]:
    """Empty for the command line of a single model."""
    named, common = by_flag(for_vllm(parser, words))[0], _config(words)
    # A stray word after a flag is a mistake, and may be a secret.
    is_list = len(named) > 1 and (named == by_flag(words)[0] or all(map(could_be_a_model, named)))
    if not is_list and "models" not in common:
        return []
    flags = _flags(parser, words)
    given = {_name(group[0]) for group in flags} | common.keys()
    if "model" in given or ("models" in common and named):
        raise StartupError(
            "Name the models in one place: after `galley serve`, or under `models:` in --config."
        )
    items = common.pop("models", named)
    if not isinstance(items, list) or not items:
        raise StartupError(f"--config: `models` must be a list. {_FORM}")
    plans = [_plan(number, item, flags, common) for number, item in enumerate(items, 1)]
    if len(plans) > 1:
        _check_together(plans, given)
    return plans


def _config(words: list[str]) -> dict[str, Any]:
    """`from_config` has already refused a file that is no mapping."""
    if "--config" not in words[:-1]:
        return {}
    return _spelt_alike(document.parse(Path(words[words.index("--config") + 1])))


def _flags(parser: argparse.ArgumentParser, words: list[str]) -> list[list[str]]:
    """Each flag with its values, without the models' names."""
    groups = []
    for group in by_flag(words)[1:]:
        if group[0].partition("=")[0] in parser._option_string_actions:
            groups.append(group[: len(group) - len(parser.parse_known_args(group)[1])])
        elif group[0] not in ("--", "--config"):
            groups.append(group)
    return groups


def _plan(number: int, item: Any, flags: list[list[str]], common: dict[str, Any]) -> Plan:
    own = _spelt_alike(item) if isinstance(item, dict) else {"model": item}
    secrets.remember(own)
    where = f"--config: item {number} of `models`"
    if not isinstance(model := own.pop("model", None), str) or model[:1] in ("", "-"):
        raise StartupError(f"{where} names no model. {_FORM}")
    variables = file_environment(str(own["recipe"])) if own.get("recipe") else {}
    for name in sorted(_OF_THE_PORT | {"models", "config"}):
        if name in own or variable(name) in variables:
            raise StartupError(
                f"{where} sets `{name}`, which is for the whole server. Move it to the top of "
                "the file."
            )
    return Plan(model, flags, common, own)


def _check_together(plans: list[Plan], given: set[str]) -> None:
    for name in given.intersection(_OF_ONE_MODEL):
        raise StartupError(
            f"--{name} would apply to every model. Put it in that model's item of `models:` in a "
            "--config file."
        )
    for name in given.union(*(plan.own for plan in plans)) & {"headless", "nnodes"}:
        raise StartupError(f"Several models share one machine. Remove --{name}, or serve one.")
    for name, count in Counter(name for plan in plans for name in set(plan.names)).items():
        if count > 1:
            raise StartupError(
                f"{count} models have the name {secrets.masked(name)}. Under `models:` in a "
                "--config file, give each its own `served-model-name`."
            )


def _spelt_alike(values: dict[Any, Any]) -> dict[str, Any]:
    return {_hyphens(str(name)): value for name, value in values.items()}


def _hyphens(name: str) -> str:
    """What follows a dot is a key of the flag's JSON."""
    flag, dot, key = name.partition(".")
    return flag.replace("_", "-") + dot + key


def _name(flag: str) -> str:
    flag = flag.partition("=")[0]
    return _SHORT.get(flag) or _hyphens(flag.removeprefix("--")).removeprefix("no-")
