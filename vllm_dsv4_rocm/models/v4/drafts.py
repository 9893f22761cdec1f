"""The layers of the two drafts, with the ops that only a draft has."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.kv_cache import PagedCache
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


class DSparkStages(nn.Module):
    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self.spec, self.ops = spec, runtime.ops
        self.layers: Any = nn.ModuleList(
            DecoderLayer(config, spec, runtime, index, SharedKeys(), f"{prefix}.layers.{index}")
            for index in range(spec.num_layers, spec.num_layers + spec.dspark_stages)
        )
        self.main_proj = linear.replicated(
            len(spec.dspark_layers) * spec.hidden_size,
            [spec.hidden_size],
            linear.method(spec, runtime),
            f"{prefix}.main_proj",
        )
        self.main_norm = NormWeight(spec.hidden_size)
        self.head = HyperConnection(self, spec, "hc_head", "norm", head=True)

    def context(self, aux_hidden_states: torch.Tensor) -> torch.Tensor:
        """The one vector for each token from which every stage derives its context."""
        projected, norms = self.main_proj(aux_hidden_states), (self.main_norm.weight,)
        (context,) = self.ops.rms_norm(projected, norms, self.spec.rms_norm_eps)
        return context

    def store_context(
        self, context: torch.Tensor, positions: torch.Tensor, mappings: list[torch.Tensor | None]
    ) -> None:
        """Write each stage's window at the slots of its mapping, if it has one."""
        for layer, slots in zip(self.layers, mappings, strict=True):
            attn = layer.attn
            kv = attn.project_kv(context)
            if slots is not None:
                # An insert reads no block table.
                cache = PagedCache(
                    attn.window.kv_cache, slots.new_empty(0, 0), slots, attn.window.format
                )
                self.ops.kv_insert(
                    None, kv, positions, attn.cos_sin_cache, cache, self.spec.rms_norm_eps
                )

    def mixed(self, y: torch.Tensor | None, residual: Residual) -> torch.Tensor:
        """The head's output before its norm."""
        return self.ops.mhc_step(y, residual, self.head.weights._replace(norm=None))[0]

    def normed(self, x: torch.Tensor) -> torch.Tensor:
        rows, norms = x.reshape(-1, self.spec.hidden_size), (self.head.norm.weight,)
        return self.ops.rms_norm(rows, norms, self.spec.rms_norm_eps)[0].view(x.shape)
