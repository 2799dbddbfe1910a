"""Whether a checkpoint holds a draft that vLLM can run. No weights are loaded."""

import copy
from dataclasses import dataclass
from typing import Any, get_args

from vllm.config.speculative import MTPModelTypes, SpeculativeConfig
from vllm.transformers_utils.config import get_config

from galley.recipes import Checkpoint
from galley.recipes.checkpoint import read_json
from galley.server.engine.launch import Launch
from galley.server.engine.mtp import layouts, quantised
from galley.server.engine.mtp.tensors import Unreadable, tensor_names

# The draft types whose tensors `layouts` knows. Of others, we ask only for a trace of a draft.
_KNOWN_LAYOUTS = frozenset(
    {
        *("deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp"),
        *("glm4_moe_mtp", "glm4_moe_lite_mtp", "glm_ocr_mtp", "glm5_next_mtp"),
    }
)


class NoDraft(Exception):
    """Why MTP cannot run, as a clause."""


@dataclass(frozen=True)
class Draft:
    kind: str  # vLLM's model type for the draft
    layers: int
    target: dict[str, Any]  # the language model's config, as vLLM reads it from the checkpoint

    @property
    def recurrent(self) -> bool:
        return "linear_attention" in (self.target.get("layer_types") or ())


def describe(launch: Launch) -> Draft:
    """What the config promises. vLLM's own table says which families have MTP."""
    args = launch.args
    target = get_config(
        args.model, args.trust_remote_code, args.revision, args.code_revision, args.config_format
    )
    try:
        draft = SpeculativeConfig.hf_config_override(copy.deepcopy(target))
    except ValueError as error:
        raise NoDraft(str(error).rstrip(".")) from None
    # A few configs are retyped without being given a draft class.
    if draft.model_type not in get_args(MTPModelTypes) or (
        draft.architectures == target.architectures
    ):
        raise NoDraft(f"vLLM has no MTP for {target.architectures[0]}")
    text = target.get_text_config()
    layers = getattr(draft, "n_predict", None)
    if layers is None:
        layers = getattr(text, "num_nextn_predict_layers", 1)
    if not layers:
        raise NoDraft("the checkpoint's config declares no MTP layer")
    return Draft(draft.model_type, layers, text.to_dict())


def check_length(draft: Draft, k: int) -> None:
    if k > draft.layers and k % draft.layers:
        raise NoDraft(
            f"the model has {draft.layers} MTP layers, so more than {draft.layers} draft tokens "
            f"must be a multiple of {draft.layers}, which {k} is not"
        )


def check_tensors(checkpoint: Checkpoint, draft: Draft) -> None:
    """The config proves nothing: transformers saves the layer count without the layer."""
    whole = draft.kind in _KNOWN_LAYOUTS
    try:
        names = tensor_names(checkpoint)
    except Unreadable as error:
        raise NoDraft(str(error)) from None
    prefixes = layouts.draft_prefixes(names, draft.target, draft.layers)
    if not any(name.startswith(prefixes) or (not whole and "mtp" in name) for name in names):
        raise NoDraft(
            f"the config declares an MTP layer, but the checkpoint has no tensor under "
            f"{prefixes[0]} or mtp.; fine-tuning and quantising tools often drop it"
        )
    if whole and (absent := layouts.missing(names, draft.target, draft.layers)):
        raise NoDraft(f"the checkpoint's MTP layer lacks {_some(absent)}")
    if plain := quantised.unscaled(names, prefixes, _quantisation(checkpoint)):
        raise NoDraft(
            f"the checkpoint is quantised, but there are no scales for {_some(plain)}; if the MTP "
            "layer is meant to be unquantised, list each of its modules among the exclusions in "
            "quantization_config"
        )


def _quantisation(checkpoint: Checkpoint) -> dict[str, Any]:
    for config in (checkpoint.config, checkpoint.text_config):
        if isinstance(found := config.get("quantization_config"), dict):
            return found
    if path := checkpoint.path("hf_quant_config.json"):
        return {"quant_method": "modelopt", **read_json(path).get("quantization", {})}
    return {}


def _some(modules: list[str]) -> str:
    more = f" and {len(modules) - 3} more" if len(modules) > 3 else ""
    return ", ".join(modules[:3]) + more
