"""The limits that an operator can change, each above what users really bring."""

import argparse
import json
import re
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

import orjson

from galley.recipes.errors import did_you_mean
from galley.server.core.errors import ApiError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
# pydantic.ByteSize would silently read 1.5 and 1,000 as 1, and 4.1M as 4,099,999.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "kib": KiB, "mib": MiB, "gib": GiB}
_AMOUNT = re.compile(r"([0-9][0-9_]*(?:\.[0-9]+)?) *([kmg]ib|[kmg](?=b?$)|)b?", re.IGNORECASE)
# Carries that limit to the engine core, where grammars run.
SCHEMA_SECONDS = "_GALLEY_SCHEMA_SECONDS"


@dataclass(frozen=True)
class Limits:
    """docs/reference/limits.md describes each; a test keeps the two in step."""

    queue: int = 2048
    queue_bytes: int = 8 * GiB
    read_seconds: float = 60.0
    write_seconds: float = 60.0
    body_bytes: int = 72 * MiB
    json_depth: int = 64
    json_values: int = 2_000_000
    json_strings: int = 300_000
    json_containers: int = 100_000
    messages: int = 10_000
    prompt_chars: int = 8_000_000
    template_seconds: float = 10.0
    n: int = 128
    sequences: int = 1024
    inputs: int = 8192
    input_tokens: int = 32_768
    vector_values: int = 20_000_000
    logprobs: int = 5_000_000
    reply_bytes: int = 64 * MiB
    stop_strings: int = 32
    stop_chars: int = 1024
    tools: int = 512
    tool_bytes: int = 1 * MiB
    schema_bytes: int = 256 * KiB
    schema_seconds: float = 2.0
    images: int = 100
    image_bytes: int = 32 * MiB
    image_pixels: int = 80_000_000
    request_pixels: int = 500_000_000
    document_bytes: int = 50 * MiB
    document_pages: int = 1000
    page_pixels: int = 80_000_000
    fetch_seconds: float = 30.0
    store_bytes: int = 10 * GiB
    file_bytes: int = 512 * MiB
    batch_lines: int = 1_000_000

    def exceeded(
        self, name: str, what: str, *, param: str | None = None, status: int = 400
    ) -> ApiError:
        """The refusal for passing the limit `name`; `what` says by what."""
        return ApiError(
            status,
            f"{what}; the limit is {getattr(self, name):,}. "
            f"The operator can raise it with --limit {name}=N.",
            code=f"limit_{name}",
            param=param,
        )

    def engine_environment(self) -> dict[str, str]:
        """vLLM's own caps, which would otherwise overrule ours. Set before vllm is imported."""
        return {
            SCHEMA_SECONDS: str(self.schema_seconds),
            "VLLM_MAX_STOP_STRINGS": str(self.stop_strings),
            "VLLM_MAX_COMPLETION_PROMPTS": str(self.sequences),
            "VLLM_MAX_N_SEQUENCES": str(self.n),
            "VLLM_MAX_IMAGE_PIXELS": str(max(self.image_pixels, self.page_pixels)),
            "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": "0",
        }


@dataclass(frozen=True)
class EngineFacts:
    """What the served model allows."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int
    sees_images: bool = False
    max_images: int = 0  # In one request.
    # Whether the engine can end a thought after a given number of tokens.
    has_thinking_budget: bool = False
    # The words of the chat template, which may read any field of a content part.
    template_words: frozenset[str] = frozenset()
    # Of those in `core/tasks.py`.
    tasks: frozenset[str] = frozenset({"generate"})
    # The kinds of text, such as "query", that an embedding model has a prefix for.
    input_types: tuple[str, ...] = ()
    # Of `kv_transfer_params` and `ec_transfer_params`, those that have a connector to read them.
    transfers: frozenset[str] = frozenset()
    # Whether it drafts from a text that comes with a request.
    takes_references: bool = False


def encoded_size(value: Any) -> int:
    try:
        return len(orjson.dumps(value))
    except orjson.JSONEncodeError:  # nested deeper than orjson writes
        return len(json.dumps(value))


def parse_limit(text: str) -> tuple[str, float]:
    """One `NAME=VALUE` of `--limit`."""
    name, _, amount = (part.strip() for part in text.partition("="))
    name = name.replace("-", "_")
    types = {field.name: field.type for field in fields(Limits)}
    if name not in types:
        hint = did_you_mean(name, types) or f"Choose from {', '.join(types)}."
        raise argparse.ArgumentTypeError(f"there is no limit named {name!r}. {hint}")
    whole = types[name] is int
    match = _AMOUNT.fullmatch(amount)
    # For seconds, 2m would be meant as minutes.
    known = match is not None and (whole or not match[2])
    value = Fraction(match[1].replace("_", "")) * _UNITS[match[2].lower()] if match else 0
    if not known or not 0 < value < 2**63 or (whole and value % 1):
        kind = "whole number, such as 4096, 2M or 64MiB" if whole else "number of seconds"
        raise argparse.ArgumentTypeError(f"{name} needs a positive {kind}, not {amount!r}")
    return name, int(value) if whole else float(value)
