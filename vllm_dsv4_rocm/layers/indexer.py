"""The indexer of a C4 layer, which picks the compressed rows that each token attends to."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch
from dsv4_kernels.cache_layout import INDEX_ROW_BYTES
from dsv4_kernels.index_query import IndexQuery
from dsv4_kernels.indexer import choose_rows
from vllm_dsv4_rocm.checkpoint.spec import INDEX_HEAD, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.caches import IndexCache
from vllm_dsv4_rocm.layers.compressor import Compressor
from vllm_dsv4_rocm.runtime import Runtime

RATIO = 4


class Indexer(nn.Module):
    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self.wq_b = linear.by_outputs(
            spec.q_rank,
            [spec.index_heads * INDEX_HEAD],
            linear.method(spec, runtime),
            f"{prefix}.wq_b",
        )
        self.weights_proj = linear.by_outputs(
            spec.width,
            [spec.index_heads],
            linear.Dsv4LinearMethod(runtime, False),
            f"{prefix}.weights_proj",
        )
        self.k_cache = IndexCache(
            INDEX_ROW_BYTES, torch.uint8, f"{prefix}.k_cache", config.cache_config, RATIO
        )
        self.compressor = Compressor(spec, runtime, RATIO, INDEX_HEAD, f"{prefix}.compressor")
        self.count = spec.index_topk
        self.ops = runtime.ops

    def write_keys(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        rotary: Any,
        spans: torch.Tensor | None,
        step: dict[str, Any] | None,
    ) -> None:
        self.compressor(x, rotary.cos_sin_cache, self.k_cache, spans, step)

    def head_weights(self, x: torch.Tensor) -> torch.Tensor:
        return self.weights_proj(x)

    def query(
        self, weights: torch.Tensor, qr: torch.Tensor, positions: torch.Tensor, rotary: Any
    ) -> tuple[torch.Tensor, ...]:
        q = self.wq_b(qr).unflatten(1, (-1, INDEX_HEAD))
        return self.ops["index_query"](q, weights, positions, rotary.cos_sin_cache)

    def choose(
        self, query: tuple[torch.Tensor, ...], batch: Batch, step: dict[str, Any]
    ) -> torch.Tensor:
        keys, ops = self.k_cache.pages(step), self.ops
        return choose_rows(
            IndexQuery(*query), keys, batch, self.count, ops["index_logits"], ops["top_k"]
        )

    def reserve(self, query: tuple[torch.Tensor, ...]) -> None:
        """Nothing: `scratch_bytes` covers this indexer."""


def build(config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> Indexer:
    if config.attention_config.indexer_kv_dtype == "mxfp4":
        from vllm_dsv4_rocm.aiter_ops.mxfp4_indexer import Mxfp4Indexer

        return Mxfp4Indexer(config, spec, runtime, prefix)
    return Indexer(config, spec, runtime, prefix)
