"""The windowed n-gram blocker: bans each token that would repeat a recent n-gram.

With `o[0..L)` a row's generated tokens, `n` the n-gram size and `W` the window:

    banned = { o[j] : max(0, L - W) + n - 1 <= j < L  and  o[j-n+1 .. j) = o[L-n+1 .. L) }

less the whitelist. Banned logits become -inf and no other changes. Should that leave nothing to
sample, as it can under a grammar, the likeliest banned token is spared.

This module describes the operands, and imports neither torch nor Triton.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

MAX_NGRAM = 128
MAX_WHITELIST = 64
RULE_WIDTH = 2 + MAX_WHITELIST


class Rule(NamedTuple):
    """One request's settings. A size of 0 bans nothing."""

    size: int = 0
    window: int = 0
    whitelist: tuple[int, ...] = ()

    def packed(self) -> list[int]:
        """A row of `History.rules`."""
        if not 0 <= self.size <= MAX_NGRAM or len(self.whitelist) > MAX_WHITELIST:
            raise ValueError(
                f"expected a size of at most {MAX_NGRAM} and at most {MAX_WHITELIST} whitelisted "
                f"tokens, got {self.size} and {len(self.whitelist)}"
            )
        padding = [-1] * (MAX_WHITELIST - len(self.whitelist))
        return [self.size, self.window, *self.whitelist, *padding]


class History(NamedTuple):
    """What the requests have generated, by slot, and which slot each row of logits belongs to.

    Under speculation a request has one row for each draft position, in order. The row at depth
    `k` sees `tokens[slot, starts[slot] : ends[slot]]`, then `inputs[row - k + 1 : row + 1]`.
    Every tensor is contiguous, and int32 but for `slots`.
    """

    rules: "torch.Tensor"  # [slots, RULE_WIDTH]
    tokens: "torch.Tensor"  # [slots, capacity]; may be pinned host memory that the device maps
    starts: "torch.Tensor"  # [slots]
    ends: "torch.Tensor"  # [slots]
    slots: "torch.Tensor"  # [rows], int64
    depths: "torch.Tensor"  # [rows]
    inputs: "torch.Tensor"  # [rows]
