"""The look-up drafter in Triton: one program per row, one launch per step, no host sync.

A program holds the agreement of every place of both windows in registers. As the places move on
with each token, that takes one shift and one comparison. All arithmetic is on integers, so the
drafts are exactly those of `reference.py`.
"""

import functools

import torch
import triton
import triton.language as tl

from galley.kernels import lookup_draft as op
from galley.kernels.lookup_draft import scores

_WINDOW, _CONTEXT = tl.constexpr(op.WINDOW), tl.constexpr(op.CONTEXT)
_MAX_DRAFT, _CERTAIN = tl.constexpr(op.MAX_DRAFT), tl.constexpr(op.CERTAIN)
_REFERENCE, _OWN = tl.constexpr(op.REFERENCE), tl.constexpr(op.OWN)
_MARKS, _STATE_WIDTH = tl.constexpr(op.MARKS), tl.constexpr(op.STATE_WIDTH)
_CURSOR, _OWN_CURSOR = tl.constexpr(op.CURSOR), tl.constexpr(op.OWN_CURSOR)
_ANCHOR, _CALLS = tl.constexpr(op.ANCHOR), tl.constexpr(op.CALLS)
_LAST_TIME, _LAST_ROW = tl.constexpr(op.LAST_TIME), tl.constexpr(op.LAST_ROW)
_HALF, _HALF_MASK = tl.constexpr(scores.HALF), tl.constexpr((1 << scores.HALF) - 1)
_REACH, _LAGS = tl.constexpr(scores.REACH), tl.constexpr(scores.LAGS)
_FAR, _FROM_ANCHOR = tl.constexpr(scores.FAR), tl.constexpr(scores.FROM_ANCHOR)
_FROM_CURSOR, _TABLE_WIDTH = tl.constexpr(scores.FROM_CURSOR), tl.constexpr(scores.WIDTH)
_LOST = tl.constexpr(scores.LOST)
_BEHIND, _RESUME = tl.constexpr(scores.BEHIND), tl.constexpr(scores.RESUME)

# A voter's key is its score, then its rank among equals, then two facts about its agreement. So
# one maximum finds the best voter and all that is needed of it. A place that does not vote has 0.
_BIAS, _SCORE_SHIFT = tl.constexpr(1 << 12), tl.constexpr(15)
_MATCHES, _MATCHES_LONG = tl.constexpr(1), tl.constexpr(2)

_DTYPES = (*[torch.int32] * 5, torch.int64, torch.int32, torch.int64, *[torch.int32] * 3)
_NAMES = (*op.Sources._fields, "slots", "sampled", "drafts", "chances", "origins", "counts")
_SIZES = ["capacity", "reference_capacity", "k", "floor"]


@triton.jit
def _read(text_ptr, places, length):  # type: ignore[no-untyped-def]
    return tl.load(text_ptr + places, mask=(places >= 0) & (places < length), other=-1)


@triton.jit
def _read_own(tokens_ptr, drafts_ptr, places, end):  # type: ignore[no-untyped-def]
    drafted = tl.load(drafts_ptr + (places - end), mask=places >= end, other=0).to(tl.int32)
    return tl.where(places >= end, drafted, _read(tokens_ptr, places, end))


@triton.jit
def _keys(  # type: ignore[no-untyped-def]
    table_ptr, agreement, places, wanted, ranks, cursor, lag, anchor
):
    ahead = places - cursor
    voting = (((agreement & 3) != 0) | ((ahead >= 0) & (ahead < _RESUME))) & (wanted >= 0)
    near, far = agreement & _HALF_MASK, (agreement >> _HALF) & _HALF_MASK
    from_anchor = tl.minimum(tl.maximum(places - anchor + _REACH, 0), 2 * _REACH - 1)
    from_cursor = tl.minimum(tl.maximum(ahead + _REACH, 0), 2 * _REACH - 1)
    row = (tl.minimum(tl.maximum(lag, 1), _LAGS) - 1) * 2 * _REACH + _FROM_CURSOR
    score = tl.load(table_ptr + near, mask=voting, other=0)
    score += tl.load(table_ptr + _FAR + far, mask=voting, other=0)
    score += tl.load(table_ptr + _FROM_ANCHOR + from_anchor, mask=voting, other=0)
    score += tl.load(table_ptr + row + from_cursor, mask=voting, other=0)
    facts = (near & _MATCHES) | tl.where(near == _HALF_MASK, _MATCHES_LONG, 0)
    return tl.where(voting, ((score + _BIAS) << _SCORE_SHIFT) | (ranks << 2) | facts, 0)


@triton.jit
def _score(key):  # type: ignore[no-untyped-def]
    return (key >> _SCORE_SHIFT) - _BIAS


@triton.jit
def _lane(key):  # type: ignore[no-untyped-def]
    """Those of the request's own tokens follow the reference's."""
    return ((-key - 1) >> 2) & (2 * _WINDOW - 1)


@triton.jit
def _weight(gap):  # type: ignore[no-untyped-def]
    return ((8 - (gap & 3)) << 13) >> tl.minimum(gap >> 2, 31)


@triton.jit
def _wanted(  # type: ignore[no-untyped-def]
    key, references_ptr, first, length, tokens_ptr, drafts_ptr, own_first, end
):
    """The token that one voter wants."""
    lane = _lane(key)
    own = _read_own(tokens_ptr, drafts_ptr, own_first + tl.maximum(lane - _WINDOW, 0) + 1, end)
    return tl.where(lane < _WINDOW, _read(references_ptr, first + lane + 1, length), own)


@triton.jit(
    do_not_specialize=_SIZES, do_not_specialize_on_alignment=[f"{name}_ptr" for name in _NAMES]
)
def _draft(  # type: ignore[no-untyped-def]
    tokens_ptr,
    ends_ptr,
    references_ptr,
    lengths_ptr,
    states_ptr,
    slots_ptr,
    sampled_ptr,
    drafts_ptr,
    chances_ptr,
    origins_ptr,
    counts_ptr,
    tables_ptr,
    capacity,
    reference_capacity,
    k,
    floor,
):
    row = tl.program_id(0).to(tl.int64)
    drafts_ptr += row * k
    chances_ptr += row * k
    origins_ptr += row * k
    positions = tl.arange(0, _MAX_DRAFT + 1)
    tl.store(drafts_ptr + positions, 0, mask=positions < k)
    tl.store(chances_ptr + positions, 0, mask=positions < k)
    tl.store(origins_ptr + positions, 0, mask=positions < k)
    slot = tl.load(slots_ptr + row)
    if (slot < 0) | (tl.load(sampled_ptr + row) <= 0) | (k == 0):
        tl.store(counts_ptr + row, 0)
        return
    tokens_ptr += slot * capacity
    references_ptr += slot * reference_capacity
    states_ptr += slot * _STATE_WIDTH
    end = tl.minimum(tl.load(ends_ptr + slot), capacity)
    length = tl.minimum(tl.load(lengths_ptr + slot), reference_capacity)

    accepted = tl.maximum(end - tl.load(states_ptr + _LAST_TIME) - 1, 0)
    marks_ptr = states_ptr + tl.minimum(accepted, tl.load(states_ptr + _LAST_ROW)) * _MARKS
    cursor, cursor_time = tl.load(marks_ptr + _CURSOR), tl.load(marks_ptr + _CURSOR + 1)
    own_cursor, own_time = tl.load(marks_ptr + _OWN_CURSOR), tl.load(marks_ptr + _OWN_CURSOR + 1)
    anchor, anchor_time = tl.load(marks_ptr + _ANCHOR), tl.load(marks_ptr + _ANCHOR + 1)
    calls = tl.load(states_ptr + _CALLS)
    tl.debug_barrier()  # Every thread has read the state, and the draft is cleared.
    tl.store(states_ptr + _LAST_TIME, end)
    tl.store(states_ptr + _CALLS, calls + 1)

    elsewhere = calls // 2 % (length // _WINDOW + 1) * _WINDOW - _MAX_DRAFT
    first = tl.where((end - anchor_time > _LOST) & (calls % 2 == 1), elsewhere, anchor - _BEHIND)
    first = tl.maximum(tl.minimum(first, length - _WINDOW), -_MAX_DRAFT)
    own_first = end - 1 - _WINDOW
    lanes = tl.arange(0, _WINDOW)
    agreement = tl.zeros([_WINDOW], tl.int32)
    own_agreement = tl.zeros([_WINDOW], tl.int32)
    for back in range(_CONTEXT):
        latest = tl.load(tokens_ptr + (end - 1 - back), mask=back < end, other=-2)
        same = _read(references_ptr, first + lanes - back, length) == latest
        agreement |= same.to(tl.int32) << back
        same = _read(tokens_ptr, own_first + lanes - back, end) == latest
        own_agreement |= same.to(tl.int32) << back

    count = tl.full([], 0, tl.int32)
    chance = tl.full([], _CERTAIN, tl.int32)
    going = k > 0
    while going:
        time = end + count
        places, own_places = first + lanes, own_first + lanes
        wanted = _read(references_ptr, places + 1, length)
        own_wanted = _read_own(tokens_ptr, drafts_ptr, own_places + 1, end)
        ranks = -lanes + (2 * _WINDOW - 1)
        keys = _keys(
            tables_ptr, agreement, places, wanted, ranks, cursor, time - cursor_time, anchor
        )
        own_keys = _keys(
            tables_ptr + _TABLE_WIDTH,
            own_agreement,
            own_places,
            own_wanted,
            ranks - _WINDOW,
            own_cursor,
            time - own_time,
            time,
        )
        best, own_best = tl.max(keys, 0), tl.max(own_keys, 0)

        follow = (best & _MATCHES) != 0
        cursor = tl.where(follow, first + _lane(best), cursor)
        cursor_time = tl.where(follow, time, cursor_time)
        follow &= (best & _MATCHES_LONG) != 0
        anchor, anchor_time = tl.where(follow, cursor, anchor), tl.where(follow, time, anchor_time)
        follow = (own_best & _MATCHES) != 0
        own_cursor = tl.where(follow, own_first + _lane(own_best) - _WINDOW, own_cursor)
        own_time = tl.where(follow, time, own_time)
        saved_ptr = states_ptr + count * _MARKS
        tl.store(saved_ptr + _CURSOR, cursor)
        tl.store(saved_ptr + _CURSOR + 1, cursor_time)
        tl.store(saved_ptr + _OWN_CURSOR, own_cursor)
        tl.store(saved_ptr + _OWN_CURSOR + 1, own_time)
        tl.store(saved_ptr + _ANCHOR, anchor)
        tl.store(saved_ptr + _ANCHOR + 1, anchor_time)
        tl.store(states_ptr + _LAST_ROW, count)

        best = tl.maximum(best, own_best)
        top = tl.maximum(_score(best), 0)
        weights, own_weights = _weight(top - _score(keys)), _weight(top - _score(own_keys))
        token = _wanted(best, references_ptr, first, length, tokens_ptr, drafts_ptr, own_first, end)
        same, own_same = wanted == token, own_wanted == token
        total = tl.sum(weights + own_weights, 0)
        mass = tl.sum(tl.where(same, weights, 0) + tl.where(own_same, own_weights, 0), 0)
        if mass < total - mass:
            rival = tl.max(tl.maximum(tl.where(same, 0, keys), tl.where(own_same, 0, own_keys)), 0)
            other = _wanted(
                rival, references_ptr, first, length, tokens_ptr, drafts_ptr, own_first, end
            )
            votes = tl.where(wanted == other, weights, 0)
            against = tl.sum(votes + tl.where(own_wanted == other, own_weights, 0), 0)
            token = tl.where(against > mass, other, token)
            best = tl.where(against > mass, rival, best)
            mass = tl.maximum(against, mass)
        share = (mass.to(tl.int64) * _CERTAIN // (total + _weight(top))).to(tl.int32)
        chance = chance * share // _CERTAIN

        keep = (best != 0) & (chance >= floor)
        tl.store(drafts_ptr + count, token.to(tl.int64), mask=keep)
        tl.store(chances_ptr + count, chance, mask=keep)
        tl.store(origins_ptr + count, tl.where(_lane(best) < _WINDOW, _REFERENCE, _OWN), mask=keep)
        tl.debug_barrier()  # The last places of the request's own window read this token next.
        agreement = (agreement << 1) | (wanted == token).to(tl.int32)
        own_agreement = (own_agreement << 1) | (own_wanted == token).to(tl.int32)
        first += 1
        own_first += 1
        count += keep.to(tl.int32)
        going = keep & (count < k)
    tl.store(counts_ptr + row, count)


@functools.cache
def _tables(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(scores.TABLES).to(device)


def draft(
    sources: op.Sources, slots: torch.Tensor, sampled: torch.Tensor, out: op.Drafts, floor: int = 0
) -> None:
    """Fill `out`. A row whose slot is negative, or that `sampled` no token, gets no draft.

    The first call on a device copies the tables to it, so it must come before a graph's capture.
    """
    tensors = (*sources, slots, sampled, *out)
    if (dtypes := tuple([tensor.dtype for tensor in tensors])) != _DTYPES:
        raise TypeError(f"expected the dtypes {_DTYPES}, got {dtypes}")
    rows, k = out.tokens.shape
    if k > op.MAX_DRAFT or slots.numel() != rows or not all(x.is_contiguous() for x in tensors):
        raise ValueError(
            f"expected contiguous tensors, and {slots.numel()} drafts of at most {op.MAX_DRAFT} "
            f"tokens, got {rows} of {k}"
        )
    sizes = (sources.tokens.shape[1], sources.references.shape[1], k, floor)
    _draft[(rows,)](*tensors, _tables(slots.device), *sizes, num_warps=16)
