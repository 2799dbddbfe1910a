"""Carries a request's reference from the frontend to the drafter, in its sampling parameters."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_TOKENS = 32768
# Prose has about 4 characters a token. Text past this many for each is not tokenised.
_CHARS_PER_TOKEN = 8
_KEY = "galley_reference"


@dataclass(frozen=True)
class Reference:
    # vLLM logs a step's sampling parameters if it fails.
    tokens: NDArray[np.int32] = field(repr=False)
    counted: bool = False  # whether the reply's usage reports it


NO_REFERENCE = Reference(np.empty(0, np.int32))


def capacity(model_config: Any) -> int:
    return min(int(model_config.max_model_len), MAX_TOKENS)


def encode(text: str, tokenizer: Any, model_config: Any) -> bytes:
    """The start of `text`, as far as there is room for it."""
    most = capacity(model_config)
    # A PDF's text may hold lone surrogates, which a tokenizer refuses.
    text = text[: most * _CHARS_PER_TOKEN].encode(errors="replace").decode()
    ids = np.array(tokenizer(text, add_special_tokens=False)["input_ids"][:most], np.int32)
    return bytes(ids[ids < model_config.get_vocab_size()].data)


def attach(params: Any, encoded: bytes, *, counted: bool) -> Any:
    params = copy.copy(params)
    params.extra_args = (params.extra_args or {}) | {_KEY: (encoded, counted)}
    return params


def receive(params: Any) -> Reference:
    """Decode it in the engine core. A client's JSON holds no bytes, so none can forge one."""
    match (params.extra_args or {}).get(_KEY):
        case (bytes(encoded), bool(counted)):
            params.extra_args[_KEY] = Reference(np.frombuffer(encoded, np.int32).copy(), counted)
    return read(params)


def read(params: Any) -> Reference:
    found = (params.extra_args or {}).get(_KEY)
    return found if isinstance(found, Reference) else NO_REFERENCE
