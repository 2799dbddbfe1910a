"""The tensors that a draft loop carries from one step to the next.

R is the most requests in a batch, T the most tokens, K the draft's length and G the number of KV
cache groups. Every tensor is updated in place, so a CUDA graph can hold its address.
"""

from dataclasses import dataclass

import torch

NO_SLOT = -1


@dataclass(frozen=True)
class DraftBuffers:
    input_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T]
    hidden: torch.Tensor  # [T, H], the draft layer's other input
    seq_lens: torch.Tensor  # [R]
    query_start_loc: torch.Tensor  # [R + 1]
    sample_positions: torch.Tensor  # [R], keys the sampler's noise, so it is never clamped
    drafts: torch.Tensor  # [R, K]
    step: torch.Tensor  # [], the column of `drafts` that is being sampled
    # [R], the same for each row. One shared counter could not be read and raised in one launch.
    row_steps: torch.Tensor
    max_model_len: int


@dataclass(frozen=True)
class CacheMap:
    table_rows: torch.Tensor  # [R], each request's row in the tables; negative for padding
    tables: tuple[torch.Tensor, ...]  # G x [R, blocks]
    block_sizes: tuple[int, ...]  # G; 0 for a group without slots, such as a recurrent state
    slots: torch.Tensor  # [G, T]
