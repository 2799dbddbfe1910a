"""Compiles each output grammar with the backend that accepted it.

vLLM's frontend picks a backend for each request, but its engine keeps the first request's for
good. After one odd schema everybody's tool calls can fail, and after a plain one the keywords
that only llguidance knows, such as `multipleOf`, are silently not enforced.
"""

import copy
import functools
from typing import Any

from vllm.v1.structured_output import StructuredOutputManager


def register(options: dict[str, Any]) -> None:
    begin, create = StructuredOutputManager.grammar_init, StructuredOutputManager._create_grammar

    @functools.wraps(begin)
    def grammar_init(self: Any, request: Any) -> None:
        if request.structured_output_request is None:
            return
        constraint = request.sampling_params.structured_outputs
        if constraint._backend == "outlines":
            # vLLM's last resort takes memory without bound, and the guards have tried xgrammar.
            constraint._backend = "xgrammar"
        twins = vars(self).setdefault("_twins", {})
        if constraint._backend not in twins:
            twins[constraint._backend] = copy.copy(self)
            twins[constraint._backend].backend = None
        begin(twins[constraint._backend], request)
        # The manager's own allocates the mask that all requests share.
        self.backend = self.backend or twins[constraint._backend].backend

    @functools.wraps(create)
    def _create_grammar(self: Any, request: Any) -> Any:
        # llguidance's backend keeps the grammar on itself while it compiles, in several threads.
        own = copy.copy(self)
        own.backend = copy.copy(self.backend)
        grammar = create(own, request)
        _fit_any_mask(grammar, own.backend.allocate_token_bitmask(1))
        return grammar

    grammar_init.per_request = True  # type: ignore[attr-defined]
    StructuredOutputManager.grammar_init = grammar_init
    StructuredOutputManager._create_grammar = _create_grammar


def _fit_any_mask(grammar: Any, row: Any) -> None:
    """Backends differ on a mask's width where the tokenizer has more tokens than the model."""
    # Of a copy, since the grammar's own method would make a reference cycle.
    fill, width = copy.copy(grammar).fill_bitmask, row.shape[1]

    def fill_bitmask(mask: Any, index: int) -> None:
        if mask.shape[1] == width:
            fill(mask, index)
            return
        fill(row, 0)
        mask[index] = 0
        mask[index, :width] = row[0, : mask.shape[1]]

    grammar.fill_bitmask = fill_bitmask


def report(worker: Any, options: dict[str, Any]) -> dict[str, Any]:
    if not getattr(StructuredOutputManager.grammar_init, "per_request", False):
        raise RuntimeError("Another plugin replaced vLLM's grammar_init.")
    return {}
