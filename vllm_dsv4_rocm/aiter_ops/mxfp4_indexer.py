"""vLLM's own indexer for gfx950, whose MXFP4 cache only AITER can write and read."""

import functools
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.models.deepseek_v4.amd.rocm import DeepseekV4RocmMxfp4Indexer

from vllm_dsv4_rocm.checkpoint.spec import INDEX_HEAD, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.indexer import RATIO
from vllm_dsv4_rocm.runtime import Runtime

Step = dict[str, Any] | None


@functools.cache
def _picks(tokens: int, count: int) -> torch.Tensor:
    """One buffer serves every layer."""
    return torch.empty(tokens, count, dtype=torch.int32)


class Mxfp4Indexer(DeepseekV4RocmMxfp4Indexer):
    """With the methods of our `Indexer`. Its parameters and caches have the same names."""

    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__(
            config, config.model_config.hf_config, spec.width, spec.q_rank,
            linear.FixedMethod(lambda _: linear.method(spec, runtime)), config.cache_config,
            _picks(config.scheduler_config.max_num_batched_tokens, spec.index_topk), RATIO, prefix,
        )  # fmt: skip

    def _runs_in(self, step: Step) -> bool:
        """Our warm-up has no metadata for these caches. vLLM's profile run has none for any."""
        return step is None or self.k_cache.prefix in step

    def write_keys(
        self, x: torch.Tensor, positions: torch.Tensor, rotary: nn.Module, _: Any, step: Step
    ) -> None:
        if self._runs_in(step):
            self.compressor(self.compressor.fused_wkv_wgate(x), positions, rotary)

    def head_weights(self, x: torch.Tensor) -> torch.Tensor:
        return self.weights_proj(x)[0]

    def query(
        self, weights: torch.Tensor, qr: torch.Tensor, positions: torch.Tensor, rotary: nn.Module
    ) -> tuple[torch.Tensor, ...]:
        q = self.wq_b(qr)[0].unflatten(1, (-1, INDEX_HEAD))
        (values, scales), weights = self._q_rope_quant(positions, q, rotary, weights)
        return values, scales, weights

    def choose(self, query: tuple[torch.Tensor, ...], _: Any, step: Step) -> torch.Tensor:
        values, scales, weights = query
        if self._runs_in(step):
            # Of its first argument, the op reads only the length and the device.
            self.indexer_op(weights, (values, scales), None, weights)
        return self.topk_indices_buffer

    def reserve(self, query: tuple[torch.Tensor, ...]) -> None:
        """vLLM's workspace cannot grow after the profile run."""
        self.choose(query, None, None)
