"""Attention backends and metadata builders, the same on every platform.

The kernels look rows up in the block tables themselves. So a step costs one small launch,
for the window's spans, and a step with prefills also copies a table of them. No buffer here
grows with the context limit.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from dsv4_kernels.batch import MIN_PREFILL_TOKENS, Batch, Run, split_runs
from dsv4_kernels.dims import SPAN_SIZE
from dsv4_kernels.registry import Ops
from vllm_dsv4_rocm.compat.vllm_names import (
    CompressorBackend,
    DeepseekSparseSWABackend,
    DeepseekSparseSWAMetadataBuilder,
    DeepseekV4IndexerBackend,
    DeepseekV4SparseMLABackend,
)


@dataclass
class PageMetadata:
    block_table: torch.Tensor
    slot_mapping: torch.Tensor


class SpanInputs(NamedTuple):
    """A draft advances these tensors in place."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    replay_start: torch.Tensor
    window: int
    causal: bool


@dataclass
class WindowMetadata(PageMetadata):
    batch: Batch
    span_inputs: SpanInputs

    def fill_spans(self, ops: Ops) -> None:
        query_start_loc, seq_lens, replay_start, window, causal = self.span_inputs
        ops.fill_spans(
            self.batch.spans,
            query_start_loc,
            seq_lens,
            self.slot_mapping,
            replay_start,
            window,
            causal,
        )


class PageBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # By name: the window builder's other base would allocate lists that we never read.
        AttentionMetadataBuilder.__init__(self, *args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PageMetadata:
        step = common_attn_metadata
        return PageMetadata(step.block_table_tensor, step.slot_mapping)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Both tensors are the runner's own."""


class WindowBuilder(PageBuilder, DeepseekSparseSWAMetadataBuilder):
    """vLLM passes `replay_start` only to subclasses of its own window builder."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        scheduler = self.vllm_config.scheduler_config
        max_tokens = max(scheduler.max_num_batched_tokens, scheduler.max_num_seqs)
        self._spans = torch.zeros(max_tokens, SPAN_SIZE, dtype=torch.int32, device=self.device)
        self._no_replay = self._spans.new_zeros(max_tokens + 1)
        self._window = self.vllm_config.model_config.hf_config.sliding_window
        cache = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        self._ops: Ops = cache.runtime.ops

    def _query_len(self, step: CommonAttentionMetadata) -> int:
        return self.vllm_config.uniform_decode_query_len if step.max_query_len > 1 else 1

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        replay_start: torch.Tensor | None = None,
    ) -> WindowMetadata:
        step = common_attn_metadata
        num_tokens = step.num_actual_tokens
        causal = step.causal
        seq_lens = step.seq_lens_cpu_upper_bound
        decode_query_len = self.vllm_config.uniform_decode_query_len
        query_len = self._query_len(step)
        runs: tuple[Run, ...] = (Run(0, num_tokens, step.max_seq_len, None, query_len),)
        if not num_tokens:
            runs = ()  # The half of an overlapped step may be all padding.
        elif causal and step.max_query_len >= MIN_PREFILL_TOKENS and seq_lens is not None:
            starts = step.query_start_loc_cpu.tolist()
            runs = split_runs(starts, seq_lens.tolist(), num_tokens, self.device, decode_query_len)
        window = self._window if causal else self._window + step.max_query_len
        if replay_start is None:
            replay_start = self._no_replay
        metadata = WindowMetadata(
            step.block_table_tensor,
            step.slot_mapping,
            Batch(self._spans[:num_tokens], runs, window),
            SpanInputs(step.query_start_loc, step.seq_lens, replay_start, self._window, causal),
        )
        self.update_draft_decode_metadata(metadata)
        return metadata

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> WindowMetadata:
        """A graph must serve any split of its tokens among requests of any length."""
        metadata = self.build(0, common_attn_metadata)
        longest = self.vllm_config.model_config.max_model_len
        query_len = self._query_len(common_attn_metadata)
        run = Run(0, len(metadata.batch.spans), longest, None, query_len)
        metadata.batch = metadata.batch._replace(runs=(run,))
        return metadata

    def update_draft_decode_metadata(self, metadata: WindowMetadata) -> None:
        metadata.fill_spans(self._ops)


class Pinned:
    """vLLM's backends keep their names, which KV connectors compare, and get our builders."""

    @staticmethod
    def get_builder_cls() -> type[PageBuilder]:
        return PageBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


class WindowBackend(Pinned, DeepseekSparseSWABackend):
    @staticmethod
    def get_builder_cls() -> type[PageBuilder]:
        return WindowBuilder


class CompressedBackend(Pinned, DeepseekV4SparseMLABackend):
    @staticmethod
    def get_name() -> str:
        return "ROCM_FLASHMLA_SPARSE_DSV4"


class IndexBackend(Pinned, DeepseekV4IndexerBackend):
    pass


class StateBackend(Pinned, CompressorBackend):
    pass
