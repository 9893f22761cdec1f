"""The indexer of a C4 layer, which selects the compressed rows that each token attends to."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch
from dsv4_kernels.dims import INDEX_HEAD_DIM
from dsv4_kernels.indexer import select_rows
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.write_caches import Indexing
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.caches import IndexCache, Step
from vllm_dsv4_rocm.models.v4.compressor import Compressor
from vllm_dsv4_rocm.runtime.state import Runtime


class Indexer(nn.Module):
    """Attention runs its three projections, since it fuses them with its own."""

    def __init__(
        self, config: VllmConfig, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, prefix: str
    ) -> None:
        super().__init__()
        q_size = spec.index_n_heads * INDEX_HEAD_DIM
        in_bf16 = linear.Dsv4LinearMethod(runtime, "bf16")
        self.wq_b = linear.replicated(
            spec.q_lora_rank, [q_size], linear.method(spec, runtime), f"{prefix}.wq_b"
        )
        self.weights_proj = linear.replicated(
            spec.hidden_size, [spec.index_n_heads], in_bf16, f"{prefix}.weights_proj"
        )
        self.k_cache = IndexCache(config, layer.compress_ratio or 1, f"{prefix}.k_cache")
        self.compressor = Compressor(spec, layer, runtime, INDEX_HEAD_DIM, f"{prefix}.compressor")
        self.ops, self.index_topk = runtime.ops, spec.index_topk
        self._collectives = runtime.collectives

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

    def query(
        self, weights: torch.Tensor, q: torch.Tensor, positions: torch.Tensor, rotary: Any
    ) -> tuple[torch.Tensor, ...]:
        """From the outputs of `weights_proj` and `wq_b`."""
        q = q.unflatten(1, (-1, INDEX_HEAD_DIM))
        return self.ops.index_query(q, weights, positions, rotary.cos_sin_cache)

    def select_rows(
        self, query: tuple[torch.Tensor, ...], batch: Batch, step: Step
    ) -> torch.Tensor:
        keys, peers = self.k_cache.paged(step), self._collectives.indexer_peers()
        return select_rows(self.ops, IndexQuery(*query), keys, batch, self.index_topk, peers)

    def reserve(self, query: tuple[torch.Tensor, ...]) -> None:
        """Nothing: `scratch_bytes` covers this indexer."""
