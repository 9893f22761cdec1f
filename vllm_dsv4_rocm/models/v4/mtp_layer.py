"""The layer of the MTP draft, with the ops that only it has."""

import torch
from vllm.config import VllmConfig

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.caches import SharedKeys
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.models.layers.parameters import NormWeight
from vllm_dsv4_rocm.models.v4.decoder import DecoderLayer
from vllm_dsv4_rocm.runtime.state import Runtime


class MtpLayer(DecoderLayer):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, index: int, prefix: str
    ) -> None:
        super().__init__(config, spec, runtime, index, SharedKeys(), prefix)
        self.enorm, self.hnorm = NormWeight(spec.hidden_size), NormWeight(spec.hidden_size)
        self.eps = spec.rms_norm_eps
        self.e_proj, self.h_proj = (
            linear.replicated(
                spec.hidden_size,
                [spec.hidden_size],
                linear.method(spec, runtime),
                f"{prefix}.{name}",
            )
            for name in ("e_proj", "h_proj")
        )
        self.head = HyperConnection(self, spec, "hc_head", "norm", head=True)

    def merge(self, embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """The layer's input, from the next token's embedding and the previous flat residual."""
        (e,) = self.ops.rms_norm(embedded, (self.enorm.weight,), self.eps)
        (h,) = self.ops.rms_norm(states.reshape(-1, e.shape[1]), (self.hnorm.weight,), self.eps)
        return self.h_proj(h).unflatten(0, (-1, HC_MULT)) + self.e_proj(e)[:, None]

    def normed(self, states: torch.Tensor) -> torch.Tensor:
        """The input of the language head, from a flat residual."""
        residual = Residual(states.unflatten(1, (HC_MULT, -1)).contiguous())
        return self.ops.mhc_step(None, residual, self.head.weights)[0]
