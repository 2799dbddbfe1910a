"""Tokens a step against a draft's length, replayed on granite-docling's recorded replies.

    python -m benchmarks.lookup.replay PDFS REPLIES

No model runs: a draft is accepted as far as it agrees with the reply, as in greedy decoding.
`python -m benchmarks.lookup.engine --save` records replies. Unfinished pages are left out, since a
loop is easy to draft. With --deepseek the replies are first rewritten in DeepSeek-OCR's format and
tokens: that shows the format's effect, and not that model's own layout.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.lookup import recordings
from galley.kernels.lookup_draft import CERTAIN
from support import results

# The longest draft, and the least chance of a token in it.
RULES = [(3, 0), (7, 0), (15, 0), (15, 0.1), (15, 0.3), (31, 0)]


def measure(pages: list[recordings.Page], k: int, floor: float) -> results.Row:
    lengths = [len(page.with_layer.output) for page in pages]
    runs = [
        [recordings.decode(case, k, int(floor * CERTAIN)) for case in (x.with_layer, x.as_scan)]
        for x in pages
    ]
    steps, drafted = zip(*(layer for layer, _ in runs), strict=True)
    each = [length / count for length, count in zip(lengths, steps, strict=True)]
    return {
        "k": k,
        "least chance": f"{floor:.0%}",
        "tokens a step": sum(lengths) / sum(steps),
        "a page's": [statistics.median(each), min(each), max(each)],
        "drafted a step": sum(drafted) / sum(steps),
        "tokens a step with no layer": sum(lengths) / sum(scan[0] for _, scan in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pdfs", type=Path)
    parser.add_argument("replies", type=Path)
    parser.add_argument(
        "--deepseek", type=Path, help="DeepSeek-V3's tokenizer.json: use OCR's format"
    )
    args, recorder = results.parse("lookup_replay", parser, free=["pdfs", "replies", "deepseek"])
    found = recordings.load(args.pdfs, args.replies, args.deepseek)
    name = "grounding" if args.deepseek else "doctags"
    if not (pages := [page for page in found if page.finished]):
        raise SystemExit(f"{args.replies} has no finished reply to a PDF in {args.pdfs}.")
    tokens = sum(len(page.with_layer.output) for page in pages)
    counts = {"format": name, "pages": len(pages), "unfinished, left out": len(found) - len(pages)}
    recorder.save(f"{name}-pages", [counts | {"tokens": tokens}])
    recorder.save(name, [measure(pages, *rule) for rule in RULES])


if __name__ == "__main__":
    main()
