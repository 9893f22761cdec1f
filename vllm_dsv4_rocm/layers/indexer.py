"""The indexer of a C4 layer, which picks the compressed rows that each token attends to."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch
from dsv4_kernels.cache_layout import INDEX_ROW_BYTES
from dsv4_kernels.index_query import IndexQuery
from dsv4_kernels.indexer import choose_rows
from vllm_dsv4_rocm import backends
from vllm_dsv4_rocm.checkpoint.spec import INDEX_HEAD, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.caches import IndexCache
from vllm_dsv4_rocm.layers.compressor import Compressor

RATIO = 4


class Indexer(nn.Module):
    def __init__(self, config: VllmConfig, spec: ModelSpec, prefix: str) -> None:
        super().__init__()
        self.wq_b = linear.by_outputs(
            spec.q_rank, [spec.index_heads * INDEX_HEAD], linear.method(spec), f"{prefix}.wq_b"
        )
        self.weights_proj = linear.by_outputs(
            spec.width, [spec.index_heads], linear.Dsv4LinearMethod(False), f"{prefix}.weights_proj"
        )
        self.k_cache = IndexCache(
            INDEX_ROW_BYTES, torch.uint8, f"{prefix}.k_cache", config.cache_config, RATIO
        )
        self.compressor = Compressor(spec, RATIO, INDEX_HEAD, f"{prefix}.compressor")
        self.count = spec.index_topk
        self.ops = backends.runtime().ops

    def query(
        self, weights: torch.Tensor, qr: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor
    ) -> IndexQuery:
        q = self.wq_b(qr).unflatten(1, (-1, INDEX_HEAD))
        return self.ops["index_query"](q, weights, positions, angles)

    def choose(self, query: IndexQuery, batch: Batch, step: dict[str, Any]) -> torch.Tensor:
        keys = self.k_cache.pages(step)
        return choose_rows(
            query, keys, batch, self.count, self.ops["index_logits"], self.ops["top_k"]
        )
