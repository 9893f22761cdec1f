"""The half of an indexer that asks. Each generation makes the keys in its own way."""

from typing import Any

import torch
from torch import nn

from dsv4_kernels.dims import INDEX_HEAD_DIM
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.runtime.state import Runtime


class IndexQueries(nn.Module):
    """Attention runs its projections, since it fuses them with its own."""

    def add_queries(self, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        q_size = spec.index_n_heads * INDEX_HEAD_DIM
        in_bf16 = linear.Dsv4LinearMethod(runtime, "bf16")
        self.wq_b = linear.replicated(
            spec.q_lora_rank, [q_size], linear.method(spec, runtime), f"{prefix}.wq_b"
        )
        self.weights_proj = linear.replicated(
            spec.hidden_size, [spec.index_n_heads], in_bf16, f"{prefix}.weights_proj"
        )
        self.ops = runtime.ops

    def query(
        self, weights: torch.Tensor, q: torch.Tensor, positions: torch.Tensor, rotary: Any
    ) -> tuple[torch.Tensor, ...]:
        """From the outputs of `weights_proj` and `wq_b`."""
        q = q.unflatten(1, (-1, INDEX_HEAD_DIM))
        return self.ops.index_query(q, weights, positions, rotary.cos_sin_cache)
