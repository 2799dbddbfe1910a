"""The look-up drafter: guesses a request's next tokens from a reference text and its own tokens.

A draft is made token by token. Each place in either source is scored by how well the tokens before
it agree with the latest ones, and by how near it is to the cursor, which is where the reference was
last followed. The best place gives the token, and its score gives the chance of being right.

This module describes the operands, and imports neither torch nor Triton.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

MAX_DRAFT = 31
STATE_WIDTH = 128
CERTAIN = 1024  # a chance of one
NONE, REFERENCE, OWN = range(3)  # where a drafted token came from


class Sources(NamedTuple):
    """What there is to look in, by slot. Every tensor is contiguous and int32.

    A slot's new request sets its `lengths` (0 for no reference) and zeroes its `states`. Nothing
    past `ends` or `lengths` is read.
    """

    tokens: "torch.Tensor"  # [slots, capacity]: the prompt, then the output
    ends: "torch.Tensor"  # [slots]
    references: "torch.Tensor"  # [slots, any capacity]
    lengths: "torch.Tensor"  # [slots]
    states: "torch.Tensor"  # [slots, STATE_WIDTH]; only the drafter writes here


class Drafts(NamedTuple):
    """A draft for each row. Every tensor is contiguous, and int32 but for `tokens`.

    Past a row's count its tokens are 0, its chances 0 and its origins NONE.
    """

    tokens: "torch.Tensor"  # [rows, k], int64
    chances: "torch.Tensor"  # [rows, k]: that this token and all before it are right, of CERTAIN
    origins: "torch.Tensor"  # [rows, k]
    counts: "torch.Tensor"  # [rows]
