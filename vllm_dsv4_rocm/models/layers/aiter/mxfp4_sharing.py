"""Share the rows of vLLM's MXFP4 indexer among the tensor-parallel ranks.

vLLM can do that for decode, once its builder is told of the ranks. For prefill, a rank cuts vLLM's
chunks down to its own rows, as vLLM cuts a long request.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dsv4_kernels.batch import Run
from vllm_dsv4_rocm.compat.vllm_mxfp4 import (
    DeepseekV4RocmMxfp4IndexerBackend,
    DeepseekV4RocmMxfp4IndexerCache,
    RocmMxfp4IndexerMetadataBuilder,
)
from vllm_dsv4_rocm.runtime.collectives import Collectives


class _Builder(RocmMxfp4IndexerMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        cache = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        # By the limit on lengths, so that a step agrees with the graph that it replays.
        longest = self.vllm_config.model_config.max_model_len
        run = Run(0, common_attn_metadata.num_actual_tokens, longest)
        self.decode_shard_rank, self.decode_shard_world = 0, 1
        peers = cache.collectives and cache.collectives.indexer_peers()
        if peers and peers.pays(run, self.compress_ratio):
            self.decode_shard_rank, self.decode_shard_world = peers.rank, peers.size
        return super().build(common_prefix_len, common_attn_metadata, fast_build)


class _Backend(DeepseekV4RocmMxfp4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return _Builder


class SharedMxfp4Cache(DeepseekV4RocmMxfp4IndexerCache):
    collectives: Collectives | None = None

    def get_attn_backend(self) -> type:
        return _Backend


def _cut(chunk: Any, plan: Any, start: int, stop: int) -> tuple[Any, Any]:
    """A chunk and its plan, for the rows from `start` to `stop` of that chunk."""
    kept = [
        (max(first, start) - start, min(end, stop) - start, request)
        for first, end, request in plan.requests
        if first < stop and end > start
    ]
    lowest, past = kept[0][2], kept[-1][2] + 1
    chunk = replace(
        chunk,
        token_start=chunk.token_start + start,
        token_end=chunk.token_start + stop,
        block_table=chunk.block_table[lowest:past],
        num_reqs=past - lowest,
    )
    return chunk, replace(
        plan,
        requests=[(first, end, request - lowest) for first, end, request in kept],
        row_ends=plan.row_ends[start:stop],
        context_lens=plan.context_lens[lowest:past],
        query_start_loc=plan.query_start_loc[lowest : past + 1].clamp(start, stop) - start,
        first_request=plan.first_request + lowest,
    )


def _pieces(metadata: Any, wanted: Sequence[range]) -> Iterator[tuple[Any, Any]]:
    for chunk, plan in zip(metadata.prefill.chunks, metadata.prefill_plans, strict=True):
        for rows in wanted:
            start, stop = max(rows.start, chunk.token_start), min(rows.stop, chunk.token_end)
            if start < stop:
                yield _cut(chunk, plan, start - chunk.token_start, stop - chunk.token_start)


def narrowed(metadata: Any, wanted: Sequence[range]) -> Any:
    """The step's metadata, with only these of its prefills' rows."""
    pieces = list(_pieces(metadata, wanted))
    prefill = replace(metadata.prefill, chunks=[chunk for chunk, _ in pieces])
    return replace(metadata, prefill=prefill, prefill_plans=[plan for _, plan in pieces])
