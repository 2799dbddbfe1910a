"""The n-gram blocker in plain torch: the kernel's specification, and what a CPU runs."""

import torch

from galley.kernels.ngram_blocker import History


def block_ngrams(logits: torch.Tensor, history: History) -> None:
    """Ban in place. `logits` is [rows, vocabulary]."""
    starts, ends, depths = history.starts.tolist(), history.ends.tolist(), history.depths.tolist()
    for row, slot in enumerate(history.slots.tolist()):
        size, window, *whitelist = history.rules[slot].tolist()
        drafts = history.inputs[row - depths[row] + 1 : row + 1]
        recent = torch.cat([history.tokens[slot, starts[slot] : ends[slot]], drafts])[-window:]
        if size == 0 or min(window, len(recent)) < size:
            continue

        ngrams = recent.unfold(0, size, 1)
        repeats = (ngrams[:, :-1] == ngrams[-1, 1:]).all(dim=1)
        found = set(ngrams[repeats, -1].tolist()).difference(whitelist)
        # A draft that is only a placeholder is -1.
        banned = sorted(token for token in found if 0 <= token < logits.shape[1])
        if not banned:
            continue

        best, index = logits[row, banned].max(dim=0)
        logits[row, banned] = -torch.inf
        if logits[row].max() == -torch.inf:
            logits[row, banned[index]] = best
