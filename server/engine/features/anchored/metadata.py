"""Gives every step its anchors and window, whichever way vLLM asks for its metadata."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from typing_extensions import override
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import RSWASpec

from galley.kernels.anchored_attention.batch import Batch


@dataclass
class AnchoredMetadata(TritonAttentionMetadata):
    batch: Batch | None = None
    workspace: Any = None


class AnchoredBuilder(TritonAttentionMetadataBuilder):
    """The parent's `build_for_drafting` calls `build`."""

    # A graph recorded on single tokens holds no prefill launch, so each length needs its own.
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        spec = self.kv_cache_spec
        # The mask takes its window from the spec, as eviction does, so the two cannot differ.
        if type(spec) is not RSWASpec or spec.rswa_window != self.rswa_window:
            raise RuntimeError(f"The model's window is {self.rswa_window}, not {spec}'s.")
        self.window: int = spec.rswa_window
        # Graphs record this address.
        seqs = self.vllm_config.scheduler_config.max_num_seqs
        self.anchors = torch.zeros(seqs, dtype=torch.int32, device=self.device)
        self.workspace: Any = None

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AnchoredMetadata:
        common = common_attn_metadata
        if common.causal is not True or common.mm_req_doc_ranges:
            raise RuntimeError("The anchored window was given a batch that is not causal.")
        seqs = common.num_reqs
        batch = Batch(
            query_starts=common.query_start_loc[: seqs + 1],
            seq_lens=common.seq_lens[:seqs],
            anchors=self._stage_anchors(common),
            block_table=common.block_table_tensor[:seqs],
            window=self.window,
            max_query_len=common.max_query_len,
        )
        # The parent's own copy of the anchors fails on a padded batch.
        plain = super().build(common_prefix_len, common.replace(rswa_prefix_lens=None), fast_build)
        fields = vars(plain) | {"rswa_prefix_lens": batch.anchors, "rswa_window": batch.window}
        return AnchoredMetadata(**fields, batch=batch, workspace=self.workspace)

    @override
    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AnchoredMetadata:
        """The parent sets every length to 1, which is less than a draft's own tokens."""
        return self.build(0, common_attn_metadata)

    def _stage_anchors(self, common: CommonAttentionMetadata) -> torch.Tensor:
        anchors, given = self.anchors[: common.num_reqs], common.rswa_prefix_lens
        if given is None:
            # Warm-up and capture run on made-up batches, which write to no slot.
            if (common.slot_mapping >= 0).any():
                raise RuntimeError("A batch of real tokens came without its anchors.")
            return anchors.zero_()
        real = min(len(given), len(anchors))
        if real < len(anchors):
            starts = common.query_start_loc_cpu
            if starts[real] != starts[len(anchors)]:
                raise RuntimeError(f"A batch of more than {real} requests has {real} anchors.")
            anchors[real:].zero_()
        anchors[:real].copy_(given[:real], non_blocking=True)
        return anchors
