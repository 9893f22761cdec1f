"""The compressor of a layer's KV rows, or of its indexer's keys."""

from typing import Any

import torch
from torch import nn

from dsv4_kernels.compressor import CompressorWeights
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.caches import Paged, StateCache
from vllm_dsv4_rocm.layers.parameters import NormWeight, parameter
from vllm_dsv4_rocm.runtime import Runtime


class Compressor(nn.Module):
    def __init__(
        self, spec: ModelSpec, runtime: Runtime, ratio: int, width: int, prefix: str
    ) -> None:
        super().__init__()
        channels = width * (2 if ratio == 4 else 1)
        how = linear.Dsv4LinearMethod(runtime, fp8=False, dtype=torch.float32)
        self.fused_wkv_wgate = linear.by_outputs(
            spec.width, [channels, channels], how, f"{prefix}.fused_wkv_wgate"
        )
        self.ape = parameter(ratio, channels)
        self.norm = NormWeight(width)
        self.state_cache = StateCache(2 * channels, torch.float32, ratio, f"{prefix}.state_cache")
        self.eps = spec.norm_eps
        self.ops = runtime.ops

    def forward(
        self,
        x: torch.Tensor,
        angles: torch.Tensor,
        cache: Paged,
        spans: torch.Tensor | None,
        step: dict[str, Any] | None,
    ) -> None:
        projected = self.fused_wkv_wgate(x)
        if step is not None:
            weights = CompressorWeights(self.ape, self.norm.weight, self.eps)
            state = self.state_cache.pages(step)
            self.ops["compress"](projected, weights, spans, angles, state, cache.pages(step))
