"""Fits the look-up drafter's weights to recorded replies, and rewrites its `weights.py`.

    python -m benchmarks.lookup.fit PDFS REPLIES

The votes are a softmax, so the weights are those under which the true tokens are likeliest. The
cursors depend on the weights, so the fit is repeated on the drafter's new course. Each page counts
with its layer and as a scan; edits of source files stand for `prediction`.
"""

import argparse
import math
import random
import textwrap
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.lookup import recordings
from benchmarks.lookup.recordings import Case
from galley.kernels.lookup_draft import scores, weights
from support import ROOT

NATS = math.log(2) / 4  # in a point of a score
BEST, OTHERS = 12, 8  # voters kept for each token: the best, and a sample of the rest
TOKENS_A_CASE = 900
SMOOTHNESS, DECAY = 12.0, 0.4
ORDERED = ("run", "near count", "far count", "anchor", "cursor")
HEADER = '''"""Weights of the scores: the reference's, then those of the request's own tokens.

Written by `python -m benchmarks.lookup.fit`.
"""

# fmt: off
'''


def edits(count: int) -> list[Case]:
    """Source files in which a name is changed, and lines are dropped, moved and added."""
    tokenizer = Tokenizer.from_file(hf_hub_download(recordings.GRANITE, "tokenizer.json"))
    rng, cases = random.Random(0), []
    files = [path.read_text() for path in sorted((ROOT / "server/core").glob("*.py"))]
    for text in rng.sample([text for text in files if len(text) > 3000], count):
        lines = text.replace(rng.choice(text.split()), "renamed").splitlines(keepends=True)
        for _ in range(6):
            other, at = rng.choice(files).splitlines(keepends=True), rng.randrange(len(lines))
            lines[at : at + rng.randrange(5)] = other[rng.randrange(len(other)) :][:2]
        cases.append(recordings.case(*(tokenizer.encode(x).ids for x in ("".join(lines), text))))
    return cases


def observe(cases: list[Case]) -> tuple[torch.Tensor, ...]:
    """For each token's voters: entries, whether each is right, and for how many each stands."""
    rng, rows = np.random.default_rng(0), []
    for case in cases:
        for end, guess in recordings.trace(case._replace(output=case.output[:TOKENS_A_CASE])):
            tokens, points = (np.concatenate([each[i] for each in guess.votes]) for i in (0, 1))
            entries = np.hstack(
                [guess.votes[0].entries, np.add(guess.votes[1].entries, scores.WIDTH)]
            )
            order = np.argsort(-points)
            rest, counts = order[BEST:], np.zeros(BEST + OTHERS, np.float32)
            kept = np.concatenate([order[:BEST], rng.permutation(rest)[:OTHERS]])
            counts[: len(kept)] = 1
            counts[BEST:] *= max(len(rest) / OTHERS, 1)
            kept = np.resize(kept, BEST + OTHERS)
            rows.append((entries[:, kept], tokens[kept] == case.output[end], counts))
    return tuple(torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True))


def fit(cases: list[Case], start: dict, iterations: int = 80) -> dict:
    entries, right, counts = observe(cases)
    values = {name: torch.tensor(rows).float().requires_grad_() for name, rows in start.items()}
    features = scores.features()
    optimizer = torch.optim.LBFGS(
        values.values(), max_iter=iterations, history_size=40, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        tables = torch.zeros(2, scores.WIDTH)
        for name, (first, chosen) in features.items():
            tables[:, first : first + len(chosen)] += values[name][:, chosen]
        points = tables.flatten().index_select(0, entries.flatten()).view(entries.shape).sum(1)
        votes = counts * (points * NATS).clamp(max=40).exp()
        # "None of these" is a little right for any token, whether a voter wants it or not.
        likelihood = ((votes * right).sum(1) + 0.002) / (votes.sum(1) + 1)
        rough = sum((values[name].diff() * NATS).square().sum() for name in ORDERED)
        large = sum((each * NATS).square().sum() for each in values.values())
        total = -likelihood.log().sum() + SMOOTHNESS * rough + DECAY * large
        total.backward()
        return total

    optimizer.step(loss)
    print(f"{len(right):,} tokens, {loss().item() / len(right):.3f} nats a token", flush=True)
    return {name: each.detach().round().int().tolist() for name, each in values.items()}


def save(fitted: dict) -> None:
    lines = ["WEIGHTS = {"]
    for name, rows in fitted.items():
        indents = {"initial_indent": " " * 8, "subsequent_indent": " " * 9}
        lines += [f'    "{name}": [', *(textwrap.fill(f"{row},", 99, **indents) for row in rows)]
        lines.append("    ],")
    Path(weights.__file__).write_text(HEADER + "\n".join([*lines, "}\n"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdfs", type=Path)
    parser.add_argument("replies", type=Path)
    parser.add_argument(
        "--deepseek", type=Path, help="DeepSeek-V3's tokenizer.json: fit OCR's format too"
    )
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    cases = edits(3)
    for deepseek in dict.fromkeys([None, args.deepseek]):
        for page in recordings.load(args.pdfs, args.replies, deepseek):
            # A third of a scan, which is all surprises and would outweigh the rest.
            scan = page.as_scan._replace(output=page.as_scan.output[: TOKENS_A_CASE // 3])
            cases += [page.with_layer, scan] if page.finished else []
    fitted = weights.WEIGHTS
    for _ in range(args.rounds):
        fitted = fit(cases, fitted)
        scores.TABLES[:] = scores.expand(fitted)
    save(fitted)


if __name__ == "__main__":
    main()
