"""The request fields that reach code inside the engine. Each is rebuilt from checked parts."""

from collections.abc import Mapping
from typing import Any

from galley.recipes import schema
from galley.recipes.errors import BadValue, OutOfBounds, shown
from galley.recipes.recipe import Recipe

BLOCKER_KEYS = ("ngram_size", "window_size", "whitelist_token_ids")
REPETITION_KEYS = ("min_pattern_size", "max_pattern_size", "min_count")


def blocker(recipe: Recipe, given: Any, images: int) -> dict[str, Any] | None:
    """`vllm_xargs`: the n-gram blocker's settings, or None where it is off."""
    name = "vllm_xargs"
    own = _object(name, given, BLOCKER_KEYS)
    if type(own.get("ngram_size")) is int and own["ngram_size"] == 0:
        return None
    if (default := recipe.blocker) is None:
        if own:
            raise BadValue(
                f"{name}.{next(iter(own))}",
                "The n-gram blocker is not loaded on this server. "
                "Its operator can add `blocker:` to a recipe file (--recipe).",
            )
        return None
    merged = {
        "ngram_size": default.ngram_size,
        "window_size": default.multi_image_window_size if images > 1 else default.window_size,
        "whitelist_token_ids": list(default.whitelist_token_ids),
    }
    if not own:
        return merged
    merged |= own
    size = _whole(name, merged, "ngram_size", schema.MIN_NGRAM, schema.MAX_NGRAM, ", or 0 for off")
    _whole(name, merged, "window_size", size, schema.MAX_WINDOW, " (no less than ngram_size)")
    if "whitelist_token_ids" in own:
        _check_whitelist(own["whitelist_token_ids"], recipe.vocab_size)
    return merged


def repetition(recipe: Recipe, given: Any) -> dict[str, int] | None:
    """`repetition_detection`: the client's replaces the recipe's; None is off."""
    name = "repetition_detection"
    own = _object(name, given, REPETITION_KEYS)
    if not own:
        default = recipe.repetition
        return {key: getattr(default, key) for key in REPETITION_KEYS} if default else None
    longest = _whole(name, own, "max_pattern_size", 0, schema.MAX_PATTERN, " (0 is off)")
    if longest == 0:
        return None
    shortest = _whole(name, {"min_pattern_size": 0} | own, "min_pattern_size", 0, longest)
    count = _whole(name, own, "min_count", schema.MIN_COUNT, schema.MAX_COUNT)
    return {"min_pattern_size": shortest or 1, "max_pattern_size": longest, "min_count": count}


def image_options(recipe: Recipe, given: Any, images: int) -> dict[str, Any] | None:
    """`mm_processor_kwargs`: those of `image_mode` and `max_crops` that the model has."""
    name, ocr = "mm_processor_kwargs", recipe.ocr
    merged: dict[str, Any] = {}
    modes: tuple[str, ...] = ocr.modes if ocr else ()
    several = images > 1 and ocr is not None and ocr.multi_image_mode is not None
    if ocr and modes:
        merged["image_mode"] = ocr.multi_image_mode if several else ocr.default_mode
        modes = (merged["image_mode"],) if several else modes
    if ocr and ocr.max_crops:
        merged["max_crops"] = ocr.max_crops
    if given is None:
        return merged or None
    merged |= _object(name, given, tuple(merged))
    if modes and merged["image_mode"] not in modes:
        choices = f"{modes[0]} with several images" if several else f"one of {', '.join(modes)}"
        message = f"image_mode must be {choices}; got {shown(merged['image_mode'])}."
        raise BadValue(f"{name}.image_mode", message)
    if ocr and ocr.max_crops_limit:
        _whole(name, merged, "max_crops", schema.MIN_CROPS, ocr.max_crops_limit)
    return merged or None


def _object(name: str, given: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise BadValue(name, f"{name} must be an object; got {shown(given)}.")
    own = {key: value for key, value in given.items() if value is not None}
    for key in own:
        if key not in keys:
            takes = f"only {', '.join(keys)}" if keys else "no keys"
            raise BadValue(name, f"For this model {name} takes {takes}; got {shown(key)}.")
    return own


def _whole(
    name: str, values: Mapping[str, Any], key: str, low: int, high: int, note: str = ""
) -> int:
    value = values.get(key)
    if type(value) is int and low <= value <= high:
        return value
    error = OutOfBounds if type(value) is int else BadValue
    found = "it is missing" if value is None else f"got {shown(value)}"
    message = f"{name}.{key} must be a whole number from {low} to {high}{note}; {found}."
    raise error(f"{name}.{key}", message)


def _check_whitelist(ids: Any, vocab_size: int | None) -> None:
    param = "vllm_xargs.whitelist_token_ids"
    if vocab_size is None:
        raise BadValue(param, f"{param} cannot be checked: the model's config has no vocab_size.")
    rule = (
        f"{param} must be a list of at most {schema.MAX_WHITELIST} ids from 0 to {vocab_size - 1}."
    )
    if not isinstance(ids, list) or any(type(token) is not int for token in ids):
        raise BadValue(param, rule)
    if len(ids) > schema.MAX_WHITELIST or not all(0 <= token < vocab_size for token in ids):
        raise OutOfBounds(param, rule)
