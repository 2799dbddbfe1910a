"""The look-up drafter in numpy: the kernel's specification, and what a CPU runs."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from galley.kernels.lookup_draft import CERTAIN, OWN, REFERENCE, Drafts, Sources

Tokens = NDArray[np.int32]
_WINDOW = 4096
_BACK = np.arange(16)
_WEIGHTS = (64 * 0.8**_BACK).astype(np.int32)


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[int]
    origins: list[int]


def draft_one(tokens: Tokens, reference: Tokens, state: Tokens, k: int, floor: int = 0) -> Draft:
    """One request's draft, ended before its chance falls below `floor`. Updates `state`."""
    own, size = tokens[-_WINDOW:], len(reference)
    gap = np.full(len(_BACK), -1, np.int32)
    text = np.concatenate([gap, reference, gap, own, np.full(k, -1, np.int32)])
    end, chance, found = len(text) - k, CERTAIN, Draft([], [], [])
    cursor = int(state[0])
    while len(found.tokens) < k:
        places = np.flatnonzero((text[: end - 1] == text[end - 1]) & (text[1:end] >= 0))
        if not len(own) or not len(places):
            break
        scores = (text[places[:, None] - _BACK] == text[end - 1 - _BACK]) @ _WEIGHTS
        scores += 32 * ((places >= cursor) & (places < min(cursor + 64, len(gap) + size)))
        place, score = int(places[scores.argmax()]) + 1, int(scores.max())
        chance = chance * min(score * 4, CERTAIN - 32) // CERTAIN
        if chance < floor:
            break
        origin = REFERENCE if place < len(gap) + size else OWN
        if origin == REFERENCE and not found.tokens:
            state[0] = place
        text[end] = text[place]
        found.tokens.append(int(text[end]))
        found.chances.append(chance)
        found.origins.append(origin)
        end += 1
    return found


def draft(
    sources: Sources, slots: torch.Tensor, sampled: torch.Tensor, out: Drafts, floor: int = 0
) -> None:
    """Fill `out`. A row whose slot is negative, or that `sampled` no token, gets no draft."""
    tokens, ends, references, lengths, states = (tensor.numpy() for tensor in sources)
    for tensor in out:
        tensor.zero_()
    for row, (slot, count) in enumerate(zip(slots.tolist(), sampled.tolist(), strict=True)):
        if slot < 0 or count <= 0:
            continue
        own, reference = tokens[slot, : ends[slot]], references[slot, : lengths[slot]]
        found = draft_one(own, reference, states[slot], out.tokens.shape[1], floor)
        out.counts[row] = len(found.tokens)
        for tensor, values in zip(out[:3], found, strict=True):
            tensor.numpy()[row, : len(values)] = values
