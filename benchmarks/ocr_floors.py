"""The least time that each part of a DeepSeek-OCR page could take on an H200."""

from typing import Any

from support.results import Row

# What a large product and a large copy reach on that card, in a millisecond.
FLOPS, BYTES = 790e9, 4.3e9
WIDTH, LAYERS, WORDS, PROMPT = 1280, 12, 129_280, 910
EXPERT, EXPERTS, CHOSEN = 3 * WIDTH * 896, 64, 6
# Attention's projections, the first layer's MLP and the shared experts.
DENSE = LAYERS * 4 * WIDTH**2 + 3 * WIDTH * 6848 + (LAYERS - 1) * 2 * EXPERT


def _view(side: int) -> float:
    """The operations of SAM and CLIP on one square view."""
    patches, tokens = (side // 16) ** 2, (side // 64) ** 2 + 1
    sam = patches * (2 * 12 * 12 * 768**2 + 4 * 768 * (8 * 14**2 + 4 * patches))
    return sam + tokens * 24 * (2 * 12 * 1024**2 + 4 * 1024 * tokens)


def beside(trace: dict[str, Any], written: float) -> list[Row]:
    """Floors count no rejected draft. Weights and caches are read as often as in this trace."""
    pages, tokens = trace["pages"], PROMPT + written
    steps, reads = trace["steps"] / pages, trace["rows"] / pages

    def product(used: float, held: float, count: float) -> float:
        return max(2 * used * count / FLOPS, 2 * held * steps / BYTES)

    routed = (LAYERS - 1) * EXPERT
    floors = {
        "encoder": (_view(1024) + 6 * _view(640)) / FLOPS,
        "experts": product(routed * CHOSEN, routed * EXPERTS, tokens),
        "attention": reads * (PROMPT + written / 2) * LAYERS * 4 * WIDTH / BYTES,
        "decoder": product(DENSE, DENSE, tokens),
        "logits": product(WIDTH * WORDS, WIDTH * WORDS, written),
        "sampling and drafting": written * 2 * WORDS / BYTES,
        "idle": 0.0,
    }
    times = [(name, trace["phases"].get(name, 0) / pages, floor) for name, floor in floors.items()]
    times.append(("all", sum(ms for _, ms, _ in times), sum(floors.values())))
    return [dict(zip(("part", "ms a page", "floor"), row, strict=True)) for row in times]
