"""Finds a draft that is stored unquantised although the checkpoint says that it is quantised.

vLLM builds the draft by the target's quantisation config, so it would wait for scales that never
come. Such a layer is fine as long as it is on the config's list of exclusions.
"""

import re
from collections.abc import Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

Config = Mapping[str, Any]

_SCALES = ("weight_scale_inv", "weight_scale", "scales", "scale")
# vLLM's fused module for each part; a list may name either.
_FUSED = {
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
}


def unscaled(names: Set[str], prefixes: tuple[str, ...], quantisation: Config) -> list[str]:
    """The draft's modules that have no scale, are not excluded, and are quantised in the target."""
    parts = [name.rpartition(".") for name in names]
    scaled = {module for module, _, leaf in parts if leaf in _SCALES}
    roles = {_role(module) for module in scaled if not module.startswith(prefixes)}
    plain = {m for m, _, leaf in parts if leaf == "weight" and m.startswith(prefixes)} - scaled
    return sorted(m for m in plain if _role(m) in roles and not _excluded(m, quantisation))


def _role(module: str) -> str:
    """A module's name within its layer, the same for every expert."""
    return re.sub(r"\.\d+\.", ".", re.sub(r"^.*?\.\d+\.", "", module, count=1))


def _excluded(module: str, quantisation: Config) -> bool:
    """By the rules of vLLM's own quantisation configs."""
    method = str(quantisation.get("quant_method", "")).lower()
    parent, _, leaf = module.rpartition(".")
    forms = [module, f"{parent}.{_FUSED.get(leaf, leaf)}"]
    experts = re.match(r".*\.experts(?=\.\d)", module)
    if method == "fp8":
        entries = quantisation.get("ignored_layers") or quantisation.get("modules_to_not_convert")
        return any(e in forms or (experts and experts[0] in e) for e in entries or ())
    if experts:
        forms.append(experts[0])
    if method == "compressed-tensors":
        groups = (quantisation.get("config_groups") or {}).values()
        targets = [target for group in groups for target in group.get("targets", ())]
        # A bare word, such as Linear, is a class and takes in every layer.
        targeted = any(target.isidentifier() or _matches(target, forms) for target in targets)
        return not targeted or any(_matches(e, forms) for e in quantisation.get("ignore") or ())
    if method.startswith("modelopt") and "quantized_layers" not in quantisation:
        entries = quantisation.get("exclude_modules") or quantisation.get("ignore") or ()
        return any(e in form or fnmatchcase(form, e) for e in entries for form in forms)
    if method == "awq" and (entries := quantisation.get("modules_to_not_convert")):
        return any(e in form for e in entries for form in forms)
    # The others find unquantised layers by their dtype, or have rules that we do not know.
    return True


def _matches(entry: str, forms: list[str]) -> bool:
    if entry.startswith("re:"):
        return any(re.match(entry[3:], form) for form in forms)
    return entry in forms
