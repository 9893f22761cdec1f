"""One decoder layer, of the target or of the draft."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from vllm.config import VllmConfig

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from dsv4_kernels.registry import Ops
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.caches import SharedKeys
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.models.layers.moe import MoE
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v41.attention import Attention
from vllm_dsv4_rocm.models.v41.engram import Engram
from vllm_dsv4_rocm.runtime.state import Runtime

_MIXES_STREAM = 2
"""Neither sublayer forks to it."""


class Flow(NamedTuple):
    """What passes from one layer to the next."""

    y: torch.Tensor | None
    """The last sublayer's output, still to be mixed in."""
    residual: Residual
    pre_mix: torch.Tensor
    """The last sublayer's, by which the next one sums the states."""

    def states(self, ops: Ops) -> torch.Tensor:
        return self.residual.states if self.y is None else ops.mhc_post(self.y, self.residual)


def first_pre_mix(states: torch.Tensor) -> torch.Tensor:
    """The first layer takes the first copy."""
    return torch.eye(1, HC_MULT, dtype=torch.float32, device=states.device).repeat(len(states), 1)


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
        self.ops, self.streams, self.layer_spec = runtime.ops, runtime.streams, spec.layer(index)
        if self.layer_spec.has_engram:
            self.engram = Engram(config, spec, index, runtime, f"{prefix}.engram")
        self.attn = Attention(config, spec, self.layer_spec, runtime, shared, f"{prefix}.attn")
        self.ffn = MoE(config, spec, self.layer_spec, runtime, f"{prefix}.ffn")
        self.attn_hc = HyperConnection(self, spec, "hc_attn", "attn_norm")
        self.ffn_hc = HyperConnection(self, spec, "hc_ffn", "ffn_norm")

    def write_caches(self, positions: torch.Tensor, flow: Flow, tokens: Tokens) -> None:
        """Only that much of `forward`, for a layer with no Engram."""
        x, _, _ = self.ops.delayed_mhc_step(*flow, self.attn_hc.weights)
        self.attn.write_caches(x, positions, tokens)

    def _around(
        self, hc: HyperConnection, sublayer: Callable[..., torch.Tensor], flow: Flow, size: int
    ) -> Flow:
        """A sublayer needs none of its own mixes, so in a step of `size` they may run beside it."""
        weights = hc.weights
        if not self.streams.wants_apart(size, across_breaks=True):
            x, residual, pre_mix = self.ops.delayed_mhc_step(*flow, weights)
            return Flow(sublayer(x), residual, pre_mix)
        x, states = self.ops.mhc_input(*flow, weights.norm, weights.norm_eps)
        with self.streams.fork(size) as fork:
            with fork.side(_MIXES_STREAM):
                residual, pre_mix = self.ops.mhc_mixes(states, weights)
            return Flow(sublayer(x), residual, pre_mix)

    def forward(
        self,
        positions: torch.Tensor,
        flow: Flow,
        token_ids: torch.Tensor | None,
        tokens: Tokens,
        engram_rows: torch.Tensor | None = None,
    ) -> Flow:
        """`flow` is of this rank's `tokens`, and the other tensors of all."""
        if engram_rows is not None:
            states = self.engram(flow.states(self.ops), engram_rows, tokens)
            flow = Flow(None, Residual(states), flow.pre_mix)
        size = len(positions)
        flow = self._around(self.attn_hc, lambda x: self.attn(x, positions, tokens), flow, size)
        return self._around(self.ffn_hc, lambda x: self.ffn(x, token_ids, tokens), flow, size)
