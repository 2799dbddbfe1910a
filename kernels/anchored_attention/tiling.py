"""How the work is cut up. The numbers were tuned on an H100."""

from dataclasses import dataclass

MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 2
# Float32 values that the merge of splits holds in registers at a time.
MERGE_VALUES = 8192


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


def splits(units: int, processors: int) -> int:
    """Programs for each (sequence, KV head). Lengths play no part, so a graph can record it."""
    return max(1, min(MAX_SPLITS, processors * PROGRAMS_PER_PROCESSOR // units))


def decode(group: int, head: int) -> Tiling:
    """For `group` query heads a KV head, of size `head`; both are powers of two."""
    return Tiling(rows=max(16, group), keys=64 if head <= 128 else 32, warps=4, stages=3)


def prefill(head: int) -> Tiling:
    if head <= 128:
        return Tiling(rows=128, keys=64, warps=8, stages=3)
    return Tiling(rows=64, keys=32, warps=4, stages=3)
