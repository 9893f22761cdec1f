"""One decoder layer, of the target or of a draft."""

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.layers.attention import Attention
from vllm_dsv4_rocm.layers.mhc import Connection
from vllm_dsv4_rocm.layers.moe import MoE
from vllm_dsv4_rocm.runtime import Runtime


class DecoderLayer(nn.Module):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, index: int, prefix: str
    ) -> None:
        super().__init__()
        self.attn = Attention(config, spec, runtime, spec.ratio(index), f"{prefix}.attn")
        self.ffn = MoE(config, spec, runtime, spec.is_hashed(index), f"{prefix}.ffn")
        self.into_attn = Connection(self, spec, "hc_attn", "attn_norm")
        self.into_ffn = Connection(self, spec, "hc_ffn", "ffn_norm")
        self.ops = runtime.ops

    def forward(
        self,
        y: torch.Tensor | None,
        residual: Residual,
        positions: torch.Tensor,
        token_ids: torch.Tensor | None,
    ) -> tuple[torch.Tensor, Residual]:
        """`y` is the previous layer's output, still to be mixed in. Ours is returned likewise."""
        x, residual = self.ops["mhc_step"](y, residual, self.into_attn.weights)
        x, residual = self.ops["mhc_step"](self.attn(x, positions), residual, self.into_ffn.weights)
        return self.ffn(x, token_ids), residual
