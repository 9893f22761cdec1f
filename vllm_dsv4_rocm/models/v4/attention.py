"""V4's attention: C4 and C128 layers, each with a compressor of its own."""

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch
from dsv4_kernels.dims import HEAD_DIM
from dsv4_kernels.ops.write_caches import Insertion
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.compat.vllm_names import build_deepseek_v4_rope, dsv4_swa_replay_enabled
from vllm_dsv4_rocm.models.layers import attention
from vllm_dsv4_rocm.models.layers.attention import IndexQueryParts, Projected
from vllm_dsv4_rocm.models.layers.caches import (
    CompressedCache,
    SharedKeys,
    Step,
    WindowCache,
    step_metadata,
)
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v4.compressor import Compressor
from vllm_dsv4_rocm.models.v4.indexer import Indexer
from vllm_dsv4_rocm.runtime.state import Runtime


def _indexer(
    config: VllmConfig, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, prefix: str
) -> Indexer:
    if runtime.index_format == "mxfp4":
        from vllm_dsv4_rocm.models.layers.aiter.mxfp4_indexer import Mxfp4Indexer

        return Mxfp4Indexer(config, spec, runtime, layer.compress_ratio or 1, prefix)
    return Indexer(config, spec, layer, runtime, prefix)


class Attention(attention.Attention):
    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        layer: LayerSpec,
        runtime: Runtime,
        shared: SharedKeys,
        prefix: str,
    ) -> None:
        super().__init__(config, spec, layer, runtime, shared, prefix)
        # For vLLM, a ratio of 1 means no compression.
        self.rotary_emb = attention.rotary_embedding(
            build_deepseek_v4_rope, config, layer.compress_ratio or 1
        )
        # vLLM groups caches by the order of their creation, so this follows its own class.
        self.indexer = self.compressed = self.compressor = None
        if layer.has_indexer:
            self.indexer = _indexer(config, spec, layer, runtime, f"{prefix}.indexer")
        self.window = WindowCache(
            config,
            runtime,
            spec.sliding_window,
            f"{prefix}.swa_cache",
            bounded_replay=dsv4_swa_replay_enabled(config),
        )
        if layer.has_compressor:
            shared.caches[layer.index] = CompressedCache(config, layer.compress_ratio or 1, prefix)
            self.compressor = Compressor(spec, layer, runtime, HEAD_DIM, f"{prefix}.compressor")
        if layer.kv_source is not None:
            self.compressed = shared.caches[layer.kv_source]

    def write_caches(
        self, x: torch.Tensor, positions: torch.Tensor, tokens: Tokens
    ) -> tuple[torch.Tensor, IndexQueryParts]:
        """A short batch has one launch for all projections of x, and one for the low-rank query's.

        Otherwise each runs on the stream that needs it.
        """
        of_x: list[nn.Module] = []
        if self.compressor is not None:
            of_x.append(self.compressor.fused_wkv_wgate)
        if self.indexer is not None:
            of_x += [self.indexer.compressor.fused_wkv_wgate, self.indexer.weights_proj]
        from_x = self.project(x, tokens, of_x, self.indexer and self.indexer.wq_b)
        if (step := step_metadata()) is not None and self._joins_writes(len(positions)):
            return self._write_joined(from_x, positions, step)
        return self._write_apart(from_x, positions, step)

    def _joins_writes(self, num_tokens: int) -> bool:
        runtime, families = self.runtime, ["kv_insert", "compressor"]
        # With FP8 keys, AITER's indexer leaves the query to Triton.
        if self.indexer is not None and runtime.backend("indexer", num_tokens) != "aiter":
            families.append("indexer")
        is_ours = self.indexer is None or runtime.index_format == "fp8"
        return self.compressor is not None and is_ours and runtime.joins(num_tokens, *families)

    def _write_joined(
        self, from_x: Projected, positions: torch.Tensor, step: Step
    ) -> tuple[torch.Tensor, IndexQueryParts]:
        compressor, indexer, indexing = self.compressor, self.indexer, None
        assert compressor is not None and self.compressed is not None
        queries, kv = from_x.low_rank()
        q = queries[0]().unflatten(1, (-1, HEAD_DIM))
        window = Insertion(q, kv, self.window.paged(step), self.query_eps)
        rows = compressor.job(from_x.others[compressor.fused_wkv_wgate](), self.compressed, step)
        if indexer is not None:
            key_score = from_x.others[indexer.compressor.fused_wkv_wgate]()
            indexing = indexer.job(
                key_score, from_x.others[indexer.weights_proj](), queries[1](), step
            )
        spans = step[self.window.prefix].batch.spans
        query = self.ops.write_caches(window, rows, indexing, spans, positions, self.cos_sin_cache)
        return q, query or ()

    def _write_apart(
        self, from_x: Projected, positions: torch.Tensor, step: Step | None
    ) -> tuple[torch.Tensor, IndexQueryParts]:
        compressor, indexer, rotary = self.compressor, self.indexer, self.rotary_emb
        index_query: IndexQueryParts = ()
        spans = None if step is None else step[self.window.prefix].batch.spans
        with self.streams.fork(len(positions)) as fork:
            if compressor is not None:
                with fork.side(0):
                    kv_score = from_x.others[compressor.fused_wkv_wgate]()
                    compressor(kv_score, self.cos_sin_cache, self.compressed, spans, step)
            if indexer is not None:
                with fork.side(1):
                    key_score = from_x.others[indexer.compressor.fused_wkv_wgate]()
                    indexer.write_keys(key_score, positions, rotary, spans, step)
                with fork.side(2):
                    head_weights = from_x.others[indexer.weights_proj]().contiguous()
            queries, kv = from_x.low_rank()
            if indexer is not None:
                with fork.side(2):
                    index_query = indexer.query(head_weights, queries[1](), positions, rotary)
            q = queries[0]().unflatten(1, (-1, HEAD_DIM))
            self.insert(q, kv, positions, step)
        return q, index_query

    def reserve_for_indexer(self, index_query: IndexQueryParts) -> None:
        if self.indexer is not None:
            self.indexer.reserve(index_query)

    def select_rows(self, index_query: IndexQueryParts, batch: Batch, step: Step) -> torch.Tensor:
        assert self.indexer is not None
        return self.indexer.select_rows(index_query, batch, step)
