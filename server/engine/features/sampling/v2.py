"""The V2 runner's sampler, which a GPU uses.

vLLM compiles kernels for each number of logprobs, and for top_p at each batch size, in the step
that all requests share. And in a step with drafts it ignores `logprob_token_ids`.
"""

import contextlib
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import logprob, sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu_worker import Worker

from galley.server.engine.base.patching import patch, wrap
from galley.server.engine.base.precompile import precompile

# The kernel's widest block. At any multiple of it the kernel is the same.
COLUMNS = 1024
# Programs that share a row in top_p. vLLM varies it with the batch, which recompiles four kernels.
SPLITS = 16
# Triton compiles anew for 1, for multiples of 16 and for the rest; above 64, rows are not split.
BATCH_SIZES = (1, 2, 16, 65, 80)
_compiling = contextlib.ExitStack()


def install() -> None:
    wrap(logprob, "compute_token_logprobs", _at_one_width)
    wrap(sampler, "compute_topk_scores", _scores)
    wrap(RejectionSampler, "_verify_in_chunks", _verify_in_chunks)
    wrap(RejectionSampler, "_get_logprobs_tensors", _scores_of_chunk)
    if HAS_TRITON:
        from vllm.v1.sample.ops import topk_topp_triton

        patch(topk_topp_triton, "_topp_split_count", lambda *_: SPLITS)
        wrap(topk_topp_sampler, "apply_top_k_top_p_triton", _always_with_top_k)
        wrap(Worker, "load_model", _compile_while_loading)
        wrap(Worker, "compile_or_warm_up_model", _wait_for_compiler)
        wrap(Worker, "_maybe_activate_jit_monitor", _compile_top_k_and_top_p)


def expected_calls() -> list[Any]:
    """The other wrappers run only for some request fields, which a model may refuse."""
    on_gpu = HAS_TRITON and current_platform.is_cuda()
    return [_compile_top_k_and_top_p, _always_with_top_k] if on_gpu else []


def _always_with_top_k(stock: Any, logits: torch.Tensor, k: Any, p: Any, *args: Any) -> Any:
    if k is None and p is not None:
        k = torch.full_like(p, logits.shape[1], dtype=torch.int32)
    return stock(logits, k, p, *args)


def _compile_while_loading(stock: Any, worker: Any, *args: Any, **keywords: Any) -> None:
    """Each of top_k's five variants takes seconds to compile."""
    _compiling.callback(precompile(lambda: _launch_top_k_and_top_p(worker)))
    stock(worker, *args, **keywords)


def _wait_for_compiler(stock: Any, worker: Any) -> Any:
    _compiling.close()
    return stock(worker)


def _compile_top_k_and_top_p(stock: Any, worker: Any) -> None:
    """Runs at the end of the worker's warm-up."""
    _launch_top_k_and_top_p(worker)
    stock(worker)


def _launch_top_k_and_top_p(worker: Any) -> None:
    vocab_size = worker.model_config.get_vocab_size()
    for rows in BATCH_SIZES:
        k = torch.full((rows,), 2, dtype=torch.int32, device=worker.device)
        for p in (None, k.float() / 4):
            logits = torch.randn(rows, vocab_size, dtype=torch.float32, device=worker.device)
            topk_topp_sampler.apply_top_k_top_p(logits, k, p)


def _at_one_width(stock: Any, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    count = ids.shape[1]
    scores: torch.Tensor = stock(logits, torch.nn.functional.pad(ids, (0, -count % COLUMNS)))
    return scores[:, :count].contiguous()


def _scores(
    stock: Any,
    logits: torch.Tensor,
    top: int,
    *args: Any,
    logprob_token_ids_state: Any,
    expanded_idx_mapping: torch.Tensor,
    max_per_req_token_ids: int,
    logits_mode: bool,
) -> Any:
    most = max_per_req_token_ids
    found = stock(logits, max(top, most), *args, logits_mode=logits_mode)
    state = logprob_token_ids_state
    return _put_named(found, logits, state, expanded_idx_mapping, most, logits_mode)


def _verify_in_chunks(stock: Any, self: Any, logits: torch.Tensor, batch: Any, *args: Any) -> Any:
    draft_logits, drafts, positions, chunk_size, top, *rest = args
    most = self.sampler.logprob_token_ids_state.max_num_token_ids(batch.idx_mapping_np)
    self.named_logprobs = most, batch.expanded_idx_mapping
    top = max(top, most) if most else top
    return stock(self, logits, batch, draft_logits, drafts, positions, chunk_size, top, *rest)


def _scores_of_chunk(
    stock: Any, self: Any, sampled: Any, counts: Any, logits: torch.Tensor, *args: Any
) -> Any:
    found = stock(self, sampled, counts, logits, *args)
    most, requests = self.named_logprobs
    if not most:
        return found
    self.named_logprobs = most, requests[len(logits) :]
    state, mode = self.sampler.logprob_token_ids_state, self.sampler.logprobs_mode
    return _put_named(found, logits, state, requests[: len(logits)], most, mode.endswith("logits"))


def _put_named(
    found: Any, logits: torch.Tensor, state: Any, requests: torch.Tensor, most: int, raw: bool
) -> Any:
    """Put each request's named tokens in place of its top ones. `requests` has one entry a row."""
    if not most:
        return found
    ids = found.logprob_token_ids
    is_named = torch.arange(most, device=ids.device) < state.num_token_ids.gpu[requests, None]
    ids[:, 1 : 1 + most] = torch.where(
        is_named, state.token_ids.gpu[requests, :most], ids[:, 1 : 1 + most]
    )
    scores = logits.gather(-1, ids).float() if raw else logprob.compute_token_logprobs(logits, ids)
    return found._replace(logprobs=scores)
