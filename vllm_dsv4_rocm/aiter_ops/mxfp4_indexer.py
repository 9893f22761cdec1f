"""vLLM's own indexer for gfx950, whose MXFP4 cache only AITER can write and read."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.models.deepseek_v4.amd.rocm import DeepseekV4RocmMxfp4Indexer

from vllm_dsv4_rocm.aiter_ops import mxfp4_metadata
from vllm_dsv4_rocm.checkpoint.spec import INDEX_HEAD, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.indexer import RATIO
from vllm_dsv4_rocm.layers.metadata import WindowMetadata
from vllm_dsv4_rocm.runtime import Runtime

Step = dict[str, Any] | None


@functools.cache
def _picks(tokens: int, count: int, device: torch.device) -> torch.Tensor:
    """One buffer serves every layer."""
    return torch.empty(tokens, count, dtype=torch.int32, device=device)


class Mxfp4Indexer(DeepseekV4RocmMxfp4Indexer):
    """With the methods of our `Indexer`. Its parameters and caches have the same names."""

    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        most = config.scheduler_config.max_num_batched_tokens
        # vLLM later lowers the block size in its own, from which the warm-up would cut pages.
        cache_config = copy.copy(config.cache_config)
        super().__init__(
            config, config.model_config.hf_config, spec.width, spec.q_rank,
            linear.FixedMethod(lambda _: linear.method(spec, runtime)), cache_config,
            _picks(most, spec.index_topk, runtime.device), RATIO, prefix,
        )  # fmt: skip
        # These run on side streams, so they take our product. vLLM's may pick AITER's split-K,
        # which makes a semaphore for each stream on first use: here, inside a capture.
        self.weights_proj = linear.by_outputs(
            spec.width,
            [spec.index_heads],
            linear.Dsv4LinearMethod(runtime, fp8=False),
            f"{prefix}.weights_proj",
        )
        self.compressor.fused_wkv_wgate = linear.by_outputs(
            spec.width,
            [2 * INDEX_HEAD, 2 * INDEX_HEAD],
            linear.Dsv4LinearMethod(runtime, fp8=False, dtype=torch.float32),
            f"{prefix}.compressor.fused_wkv_wgate",
        )

    def caches(self) -> tuple[Any, Any]:
        """The keys, and the compressor's state."""
        return self.k_cache, self.compressor.state_cache

    def _join(self, step: Step) -> None:
        """Add this layer's caches to a step of our warm-up, which describes only our own.

        The streams' race runs each step once before it captures it, so this is never timed.
        """
        if step is None or self.k_cache.prefix in step:
            return
        window = next(each for each in step.values() if isinstance(each, WindowMetadata))
        (run,) = window.batch.runs
        for cache in self.caches():
            step[cache.prefix] = mxfp4_metadata.padding(self.vllm_config, cache, run)

    def write_keys(
        self, x: torch.Tensor, positions: torch.Tensor, rotary: nn.Module, _: Any, step: Step
    ) -> None:
        self._join(step)
        self.compressor(self.compressor.fused_wkv_wgate(x), positions, rotary)

    def head_weights(self, x: torch.Tensor) -> torch.Tensor:
        return self.weights_proj(x)

    def query(
        self, weights: torch.Tensor, qr: torch.Tensor, positions: torch.Tensor, rotary: nn.Module
    ) -> tuple[torch.Tensor, ...]:
        q = self.wq_b(qr)[0].unflatten(1, (-1, INDEX_HEAD))
        (values, scales), weights = self._q_rope_quant(positions, q, rotary, weights)
        return values, scales, weights

    def choose(self, query: tuple[torch.Tensor, ...], _: Any, step: Step) -> torch.Tensor:
        values, scales, weights = query
        self._join(step)
        # Of its first argument, the op reads only the length and the device.
        self.indexer_op(weights, (values, scales), None, weights)
        return self.topk_indices_buffer

    def reserve(self, query: tuple[torch.Tensor, ...]) -> None:
        """vLLM's workspace cannot grow after the profile run."""
        self.choose(query, None, None)
