"""Tile sizes and split counts. The numbers were tuned on an H200, for heads of 128."""

from dataclasses import dataclass

MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 3
# Float32 values that the merge of splits holds in registers at a time.
MERGE_VALUES = 8192


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


def splits(units: int, processors: int) -> int:
    """Programs for each (sequence, KV head). Independent of lengths, so it fits a CUDA graph."""
    return max(1, min(MAX_SPLITS, processors * PROGRAMS_PER_PROCESSOR // units))


def decode(group: int, head: int) -> Tiling:
    """For `group` query heads per KV head, of size `head`; both are powers of two."""
    rows = max(16, group)
    warps = 2 if rows * head <= 2048 else 4
    # The block table's load takes stages too: five keep two tiles of keys in flight.
    return Tiling(rows, keys=64 if head <= 64 else 32, warps=warps, stages=5)


def prefill(head: int) -> Tiling:
    return Tiling(64, keys=64 if head <= 128 else 32, warps=4, stages=5 if head <= 128 else 3)
