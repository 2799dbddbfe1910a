"""The look-up drafter: guesses a request's next tokens from a reference text and its own tokens.

A draft is made token by token. Each place in either source votes for the token that follows it. A
vote's weight grows with how well the tokens up to that place agree with the latest ones, and with
how near it is to where that source was last followed. The winner's share of all votes is its chance
of being right.

This module describes the operands, and imports neither torch nor Triton.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

MAX_DRAFT = 31
WINDOW = 4096  # places searched in each source
CONTEXT = 24  # tokens compared at each place
CERTAIN = 1024  # a chance of one
NONE, REFERENCE, OWN = range(3)  # where a drafted token came from

# A slot's state has a row of marks for each position of its last draft, since the next call goes
# on from the last one accepted. Times are counts of the request's tokens.
MARKS = 8
CURSOR, CURSOR_TIME, OWN_CURSOR, OWN_CURSOR_TIME, ANCHOR, ANCHOR_TIME = range(6)
# After those rows: the time of the last call, the last row that it wrote, and the count of calls.
LAST_TIME, LAST_ROW, CALLS = range(MAX_DRAFT * MARKS, MAX_DRAFT * MARKS + 3)
STATE_WIDTH = (MAX_DRAFT + 1) * MARKS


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
