"""The compressor of a layer's KV rows, or of its indexer's keys."""

import torch
from torch import nn

from dsv4_kernels.dims import state_dim
from dsv4_kernels.ops.compress import CompressorWeights
from dsv4_kernels.ops.write_caches import Compression
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.caches import Paged, StateCache, Step
from vllm_dsv4_rocm.models.layers.parameters import NormWeight, parameter
from vllm_dsv4_rocm.runtime.state import Runtime


class Compressor(nn.Module):
    def __init__(
        self, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, head_dim: int, prefix: str
    ) -> None:
        super().__init__()
        assert layer.compress_ratio is not None
        channels = state_dim(head_dim, layer.overlap)
        method = linear.Dsv4LinearMethod(runtime, "bf16", out_dtype=torch.float32)
        self.fused_wkv_wgate = linear.replicated(
            spec.hidden_size, [channels, channels], method, f"{prefix}.fused_wkv_wgate"
        )
        self.ape = parameter(layer.compress_ratio, channels)
        self.norm = NormWeight(head_dim)
        self.state_cache = StateCache(
            2 * channels, torch.float32, layer.compress_ratio, f"{prefix}.state_cache"
        )
        self.ops, self.eps = runtime.ops, spec.rms_norm_eps

    def job(self, kv_score: torch.Tensor, cache: Paged, step: Step) -> Compression:
        weights = CompressorWeights(self.ape, self.norm.weight, self.eps)
        return Compression(kv_score, weights, self.state_cache.paged(step), cache.paged(step))

    def forward(
        self,
        kv_score: torch.Tensor,
        cos_sin_cache: torch.Tensor,
        cache: Paged,
        spans: torch.Tensor | None,
        step: Step | None,
    ) -> None:
        """`kv_score` is the output of `fused_wkv_wgate`, which attention fuses with others."""
        if step is not None and spans is not None:
            job = self.job(kv_score, cache, step)
            self.ops.compress(kv_score, job.weights, spans, cos_sin_cache, job.state, job.cache)
