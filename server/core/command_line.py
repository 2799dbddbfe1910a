"""Splits the arguments of `galley serve` into our flags, vLLM's flags and the model."""

import argparse
import re
from pathlib import Path

from galley.recipes import RecipeError, document, secrets
from galley.recipes.files import could_be_a_model
from galley.server.core.errors import StartupError

_FLAG = re.compile(r"--$|--?[A-Za-z]")


def for_vllm(ours: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """`words` without our flags. The model goes first, so that no flag takes it as a value."""
    first, *groups = by_flag(words)
    rest = []
    for group in groups:
        if group[0].partition("=")[0] in ours._option_string_actions:
            first += ours.parse_known_args(group)[1]
        elif group[0] == "--":
            first += group[1:]
        elif group[0] == "--config":
            first += group[2:]
            rest += group[:2]
        else:
            rest += group
    return first + rest


def greedy_flag(parser: argparse.ArgumentParser, words: list[str], least: int = 1) -> str | None:
    """The flag, if any, that has `least` or more values, the last of which looks like a model."""
    actions = parser._option_string_actions
    for flag, *values in by_flag(words)[1:]:
        name = flag.replace("_", "-")
        name = name if name in actions else next((n for n in actions if n.startswith(name)), "")
        greedy = name and actions[name].nargs in ("+", "*", "?")
        if greedy and len(values) >= least and could_be_a_model(values[-1]):
            return name
    return None


def from_config(words: list[str]) -> list[str]:
    """vLLM's --config file as flags, since the port opens before vLLM is imported."""
    if any(word.startswith("--config=") for word in words):
        raise StartupError("vLLM does not read --config=FILE. Write --config FILE.")
    if "--config" not in words[:-1]:
        return []
    path = words[words.index("--config") + 1]
    try:
        values = document.parse(Path(path))
    except RecipeError as error:
        raise StartupError(f"--config: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"--config {path} must map flag names to values.")
    flags = []
    for name, value in values.items():
        if value is True and name == "drafts":  # YAML reads `on` as true
            flags += ["--drafts", "on"]
        elif value is True:
            flags.append(f"--{name}")
        elif value is False and name in ("mtp", "drafts", "kernels"):  # and `off` as false
            flags += [f"--{name}", "off"]
        elif value is not False and value is not None:
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    secrets.remember(flags)
    return flags


def by_flag(words: list[str]) -> list[list[str]]:
    """The words before any flag, then each flag with the words after it."""
    groups: list[list[str]] = [[]]
    for word in words:
        if _FLAG.match(word):
            groups.append([])
        groups[-1].append(word)
    return groups
