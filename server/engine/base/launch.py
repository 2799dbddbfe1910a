"""The plan for one engine start, which the recipe and each feature write into."""

import argparse
import logging
import os
from collections.abc import MutableSequence
from dataclasses import dataclass, field, replace
from typing import Any

from galley.recipes import Checkpoint, Recipe, RecipeError
from galley.recipes.layers import Layer
from galley.recipes.recipe import build, row
from galley.server.core.errors import StartupError
from galley.server.core.settings import Settings
from galley.server.engine.base.patching import patch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CoreLink:
    """How a frontend reaches engine cores that several share. The default starts its own."""

    index: int = 0
    count: int = 1
    addresses: dict[str, Any] | None = None
    progress: MutableSequence[float] | None = None  # for the watchdogs


@dataclass
class Launch:
    """Picklable, since every frontend process gets a copy."""

    args: argparse.Namespace  # vLLM's parsed `serve` flags
    given: frozenset[str]  # the names in `args` that the operator set
    settings: Settings
    checkpoint: Checkpoint
    recipe: Recipe
    pools: bool = False  # whether the model gives vectors or scores, not text
    model_config: Any = None  # vLLM's, while the features of a model that generates are configured
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)  # enabled features' options
    stat_loggers: list[Any] = field(default_factory=list)  # vLLM StatLoggerFactory objects
    decisions: dict[str, tuple[Any, str]] = field(default_factory=dict)

    @property
    def operator_speculates(self) -> bool:
        """Whether the operator has told vLLM how to draft."""
        asked = self.given | self.recipe.engine.keys()
        return bool(asked & {"speculative_config", "spec_method", "spec_model", "spec_tokens"})

    @property
    def chosen_drafting(self) -> tuple[str, ...]:
        """Those of `mtp` and `drafts` that are on by our default, not at the operator's request."""
        has_mtp = (self.args.speculative_config or {}).get("method") == "mtp"
        on = {"mtp": has_mtp and not self.operator_speculates, "drafts": "drafts" in self.plugins}
        return tuple(flag for flag in on if on[flag] and getattr(self.settings, flag) == "auto")

    def set(self, name: str, value: Any, origin: str, *, log: bool = False) -> None:
        """Set one of vLLM's flags, overriding the operator's value, and show it in /v1/recipe."""
        patch(self.args, name, value)
        self.decisions[f"engine.{name}"] = (value, origin)
        if log:
            self.note(f"engine.{name}", value, origin)

    def default(self, name: str, value: Any, origin: str) -> None:
        """Like `set`, unless the operator gave that flag."""
        if name not in self.given:
            self.set(name, value, origin)

    def environment(self, name: str, value: str, origin: str) -> None:
        """Set a variable for vLLM's processes, unless the operator has."""
        if name in os.environ:
            origin = "environment"
        value = os.environ.setdefault(name, value)
        if name not in self.recipe.environment:  # The recipe shows its own.
            self.decisions[f"environment.{name}"] = (value, origin)

    def note(self, key: str, value: Any, reason: str) -> None:
        """Log a decision, such as ("mtp", "off", why), and show it in /v1/recipe."""
        self.decisions[key] = (value, reason)
        logger.info("%s: %s (%s)", key, value, reason)

    def enable(self, feature: str, **options: Any) -> None:
        """Install a feature in vLLM's processes. The options are sent as JSON."""
        self.plugins[feature] = options

    def override_recipe(self, values: dict[str, Any], flag: str) -> None:
        """Apply a flag's values as if the operator's recipe file had them."""
        layers = (*self.recipe.inputs.layers, Layer(flag, values, operator=True))
        try:
            self.recipe = build(replace(self.recipe.inputs, layers=layers))
        except RecipeError as error:
            raise StartupError(str(error)) from None

    def describe(self) -> list[dict[str, Any]]:
        """The recipe's values, overridden by the decisions made at start-up."""
        rows = {each["key"]: each for each in self.recipe.describe()}
        rows |= {key: row(key, *decision) for key, decision in self.decisions.items()}
        return [*rows.values()]
