"""One sampling step of the n-gram blocker, Galley's beside vLLM's.

    python -m benchmarks.ngram_blocker

Each processor's `apply` is timed on the host's clock, from the call until the device is idle, on
the same requests and after a check that the results are equal. vLLM's exists for the V1 runner
only, so the ratio compares V1 with V1. Galley's V2 processor reads the V2 runner's real tables,
which are in host memory.
"""

import argparse
import random
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.model_executor.models.deepseek_ocr import NGramPerReqLogitsProcessor
from vllm.v1.sample.logits_processor import BatchUpdate
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState
from vllm.v1.worker.gpu.states import RequestState

from benchmarks.timing import exclusive, graph_us, wall_us
from galley.server.engine.features.blocker.processors import V1Blocker, V2Blocker
from support import results

DEVICE = torch.device("cuda")
VOCAB = 129_280
PROMPT, OUTPUT = 914, 1500
TABLE_CELLS = [128_821, 128_822]
# Rows, n-gram size, window, and the share of rows that are in a loop.
CASES = [
    (256, 30, 90, 0.0),
    (256, 30, 90, 0.1),
    (256, 30, 90, 1.0),
    (256, 35, 1024, 0.1),
    (32, 30, 90, 0.1),
    (1, 30, 90, 0.0),
]


def outputs(rows: int, looping: float) -> list[list[int]]:
    rng = random.Random(0)
    periods = [rng.randint(2, 40) if row < rows * looping else OUTPUT for row in range(rows)]
    blocks = [[rng.randrange(VOCAB) for _ in range(period)] for period in periods]
    return [(block * OUTPUT)[:OUTPUT] if len(block) < OUTPUT else block for block in blocks]


def on_v1(processor: Any, params: SamplingParams, generated: list[list[int]]) -> Any:
    instance = processor(SimpleNamespace(), DEVICE, True)
    added = [(row, params, [0] * PROMPT, output) for row, output in enumerate(generated)]
    instance.update_state(BatchUpdate(len(generated), [], added, []))
    return instance.apply


def on_v2(params: SamplingParams, generated: list[list[int]]) -> Any:
    rows = len(generated)
    states = RequestState(rows, 8192, 8192, 0, VOCAB, DEVICE)
    config = SimpleNamespace(model_config=SimpleNamespace(head_dtype=torch.float32))
    instance = V2Blocker(config, LogitsProcRequestState.from_request_state(states))
    for row, output in enumerate(generated):
        states.add_request(str(row), PROMPT, [0] * PROMPT + output, 0, 1)
        instance.add_request(states.req_id_to_index[str(row)], params)
    states.apply_staged_writes()
    instance.apply_staged_writes()
    slots = np.array([states.req_id_to_index[str(row)] for row in range(rows)])
    lengths = np.full(rows, PROMPT + OUTPUT)
    last = [output[-1] for output in generated]
    context = LogitsContext(
        expanded_idx_mapping=torch.tensor(slots, device=DEVICE),
        idx_mapping=torch.tensor(slots, device=DEVICE),
        idx_mapping_np=slots,
        expanded_local_pos=torch.zeros(rows, dtype=torch.int32, device=DEVICE),
        input_ids=torch.tensor(last, dtype=torch.int32, device=DEVICE),
        pos=torch.tensor(lengths - 1, device=DEVICE),
        seq_lens_upper_bound_np=lengths,
    )
    return lambda logits: instance.apply(logits, context)


def measure(rows: int, size: int, window: int, looping: float) -> list[object]:
    rule = {"ngram_size": size, "window_size": window, "whitelist_token_ids": TABLE_CELLS}
    params, generated = SamplingParams(extra_args=rule), outputs(rows, looping)
    stock = on_v1(NGramPerReqLogitsProcessor, params, generated)
    first, second = on_v1(V1Blocker, params, generated), on_v2(params, generated)

    logits = torch.randn(rows, VOCAB, device=DEVICE)
    expected = stock(logits.clone())
    assert expected.isinf().any() == (looping > 0)
    assert torch.equal(first(logits.clone()), expected)
    assert torch.equal(second(logits.clone()), expected)

    kernel_us = graph_us(partial(second, logits), cold=True)
    with exclusive():
        stock_us = wall_us(partial(stock, logits), repeats=9)
        first_us = wall_us(partial(first, logits), repeats=9)
        second_us = wall_us(partial(second, logits), repeats=200)
    case = [rows, f"{size}/{window}", f"{looping:.0%}"]
    return [*case, stock_us, first_us, stock_us / first_us, second_us, kernel_us]


def main() -> None:
    _, recorder = results.parse("ngram_blocker", argparse.ArgumentParser(description=__doc__))
    header = ["rows", "n/W", "looping", "vLLM, V1", "Galley, V1", "vLLM / Galley"]
    header += ["Galley, V2", "its kernel"]
    recorder.save("step", [measure(*case) for case in CASES], header)


if __name__ == "__main__":
    main()
