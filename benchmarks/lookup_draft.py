"""One step of the look-up drafter, beside vLLM's n-gram drafter.

    python -m benchmarks.lookup_draft

Each request is halfway through a text that it copies, so every draft runs to its full length,
which is the most that one can cost. vLLM's drafter gets the text in the prompt, since it has no
reference. On a GPU both are timed in a CUDA graph; on a CPU, only Galley's numpy form is timed.
"""

import argparse
from functools import partial
from types import SimpleNamespace

import torch

from benchmarks.timing import graph_us, wall_us
from galley.kernels import lookup_draft as op
from galley.kernels.lookup_draft import kernel, reference
from support import results

CAPACITY = 32_768
# Rows, tokens in the reference, and tokens in a draft.
CASES = [(1, 2000, 7), (1, 2000, 15), (1, 2000, 31), (32, 2000, 15), (256, 2000, 15)]
CASES += [(256, 16_000, 15)]


def operands(rows: int, length: int, k: int, device: str):
    """Slots, with frequent and rare tokens as in prose, and the drafts that they should get."""
    zeros = partial(torch.zeros, dtype=torch.int32, device=device)
    weights = 1 / torch.arange(1.0, 50_000).expand(rows, -1)
    text = torch.multinomial(weights, length, True, generator=torch.manual_seed(0)).to(device)
    tokens, references, done = zeros(rows, CAPACITY), zeros(rows, CAPACITY), length // 2
    tokens[:, :done], references[:, :length] = text[:, :done], text
    states = zeros(rows, op.STATE_WIDTH)
    sources = op.Sources(tokens, zeros(rows) + done, references, zeros(rows) + length, states)
    out = op.Drafts(zeros(rows, k).long(), zeros(rows, k), zeros(rows, k), zeros(rows))
    slots = torch.arange(rows, device=device)
    return (sources, slots, zeros(rows) + 1, out), text[:, done : done + k]


def stock(sources: op.Sources, slots: torch.Tensor, sampled: torch.Tensor, k: int):
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

    length, done = int(sources.lengths[0]), int(sources.ends[0])
    tokens = sources.references.clone()
    tokens[:, length : length + done] = sources.tokens[:, :done]
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(
            prompt_lookup_min=1, prompt_lookup_max=4, num_speculative_tokens=k
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=len(slots)),
        model_config=SimpleNamespace(max_model_len=CAPACITY),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=tokens),
        total_len=SimpleNamespace(gpu=sources.ends + length),
    )
    batch = SimpleNamespace(num_reqs=len(slots), idx_mapping=slots)
    propose = NgramGPUSpeculator(config, slots.device, states).propose
    last = tokens[:, length + done - 1].long()
    return partial(propose, batch, None, None, None, None, sampled, None, last, None, None, None)


def measure(rows: int, length: int, k: int, device: str) -> dict[str, object]:
    arguments, expected = operands(rows, length, k, device)
    ours = partial((kernel if device == "cuda" else reference).draft, *arguments)
    for _ in range(2 * (length // op.WINDOW + 1)):  # It has to find its place first.
        ours()
    assert torch.equal(arguments[-1].tokens, expected)
    case = {"rows": rows, "reference": length, "k": k}
    if device == "cpu":
        return case | {"Galley": wall_us(ours, calls=20)}
    theirs = stock(*arguments[:3], k)
    return case | {"Galley": graph_us(ours, cold=True), "vLLM": graph_us(theirs, cold=True)}


def main() -> None:
    _, recorder = results.parse("lookup_draft", argparse.ArgumentParser(description=__doc__))
    if torch.cuda.is_available():
        recorder.save("gpu", [measure(*case, "cuda") for case in CASES])
    else:
        recorder.save("cpu", [measure(1, *case[1:], "cpu") for case in (*CASES[:3], CASES[-1])])


if __name__ == "__main__":
    main()
