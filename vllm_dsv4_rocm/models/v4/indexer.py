"""The indexer of a C4 layer, which selects the compressed rows that each token attends to."""

from typing import Any

import torch
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch
from dsv4_kernels.dims import INDEX_HEAD_DIM
from dsv4_kernels.indexer import select_rows
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.write_caches import Indexing
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.models.layers.caches import IndexCache, Step
from vllm_dsv4_rocm.models.layers.indexer import IndexQueries
from vllm_dsv4_rocm.models.v4.compressor import Compressor
from vllm_dsv4_rocm.runtime.state import Runtime


class Indexer(IndexQueries):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, prefix: str
    ) -> None:
        super().__init__()
        self.add_queries(spec, runtime, prefix)
        self.k_cache = IndexCache(config, layer.compress_ratio or 1, f"{prefix}.k_cache")
        self.compressor = Compressor(spec, layer, runtime, INDEX_HEAD_DIM, f"{prefix}.compressor")
        self.index_topk, self._collectives = spec.index_topk, runtime.collectives

    def job(
        self, kv_score: torch.Tensor, weights: torch.Tensor, q: torch.Tensor, step: Step
    ) -> Indexing:
        """The work of `write_keys` and `query`, for a launch that attention shares."""
        keys = self.compressor.job(kv_score, self.k_cache, step)
        return Indexing(keys, q.unflatten(1, (-1, INDEX_HEAD_DIM)), weights.contiguous())

    def write_keys(
        self,
        kv_score: torch.Tensor,
        positions: torch.Tensor,
        rotary: Any,
        spans: torch.Tensor | None,
        step: Step | None,
    ) -> None:
        self.compressor(kv_score, rotary.cos_sin_cache, self.k_cache, spans, step)

    def select_rows(
        self, query: tuple[torch.Tensor, ...], batch: Batch, step: Step
    ) -> torch.Tensor:
        keys, peers = self.k_cache.paged(step), self._collectives.indexer_peers()
        return select_rows(self.ops, IndexQuery(*query), keys, batch, self.index_topk, peers)

    def reserve(self, query: tuple[torch.Tensor, ...]) -> None:
        """Nothing: `scratch_bytes` covers this indexer."""
