"""One decoder layer, of the target or of a draft."""

import torch
from vllm.config import VllmConfig

from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.caches import SharedKeys
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.models.layers.moe import MoE
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v4.attention import Attention
from vllm_dsv4_rocm.runtime.state import Runtime


class DecoderLayer(Layer):
    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        runtime: Runtime,
        index: int,
        shared: SharedKeys,
        prefix: str,
    ) -> None:
        super().__init__()
        self.ops, self.layer_spec = runtime.ops, spec.layer(index)
        self.attn = Attention(config, spec, self.layer_spec, runtime, shared, f"{prefix}.attn")
        self.ffn = MoE(config, spec, self.layer_spec, runtime, f"{prefix}.ffn")
        self.attn_hc = HyperConnection(self, spec, "hc_attn", "attn_norm")
        self.ffn_hc = HyperConnection(self, spec, "hc_ffn", "ffn_norm")

    def forward(
        self,
        positions: torch.Tensor,
        y: torch.Tensor | None,
        residual: Residual,
        token_ids: torch.Tensor | None,
        tokens: Tokens,
    ) -> tuple[torch.Tensor, Residual]:
        """`y` is the previous layer's output, still to be mixed in. Ours is returned likewise.

        It and the residual are of this rank's `tokens`, and the positions and ids of all.
        vLLM's prefetching offloader needs a tensor as the first argument, and as the first result.
        """
        x, residual = self.ops.mhc_step(y, residual, self.attn_hc.weights)
        y = self.attn(x, positions, tokens)
        x, residual = self.ops.mhc_step(y, residual, self.ffn_hc.weights)
        return self.ffn(x, token_ids, tokens), residual
