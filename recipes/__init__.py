"""How each model must be served: `resolve` once at start-up, `apply` on every request."""

from galley.recipes.checkpoint import Checkpoint
from galley.recipes.errors import BadValue, OutOfBounds, RecipeError, RequestError
from galley.recipes.recipe import Blocker, Recipe
from galley.recipes.request import Applied, apply
from galley.recipes.resolution import resolve
from galley.recipes.schema import Mtp, Ocr, Repetition

__all__ = [
    "Applied",
    "BadValue",
    "Blocker",
    "Checkpoint",
    "Mtp",
    "Ocr",
    "OutOfBounds",
    "Recipe",
    "RecipeError",
    "Repetition",
    "RequestError",
    "apply",
    "resolve",
]
