"""The layers of a DSpark draft, with the ops that only it has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.kv_cache import PagedCache
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.caches import SharedKeys
from vllm_dsv4_rocm.models.layers.parameters import NormWeight
from vllm_dsv4_rocm.runtime.state import Runtime


class DSparkStages(nn.Module):
    """A generation adds the head, whose norm is `norm`."""

    make_layer: Callable[..., Layer]
    norm: NormWeight

    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self.spec, self.runtime, self.ops = spec, runtime, runtime.ops
        self.layers: Any = nn.ModuleList(
            self.make_layer(
                config, spec.of_dspark, runtime, index, SharedKeys(), f"{prefix}.layers.{index}"
            )
            for index in range(spec.num_layers, spec.num_layers + spec.dspark_stages)
        )
        self.main_proj = linear.replicated(
            len(spec.dspark_layers) * spec.hidden_size,
            [spec.hidden_size],
            linear.method(spec, runtime),
            f"{prefix}.main_proj",
        )
        self.main_norm = NormWeight(spec.hidden_size)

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
                self.ops.kv_insert(None, kv, positions, attn.cos_sin_cache, cache, attn.query_eps)

    def run(
        self,
        layers: Sequence[Layer],
        states: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> torch.Tensor:
        """The head's output before its norm."""
        raise NotImplementedError

    def normed(self, x: torch.Tensor) -> torch.Tensor:
        rows, norms = x.reshape(-1, self.spec.hidden_size), (self.norm.weight,)
        return self.ops.rms_norm(rows, norms, self.spec.rms_norm_eps)[0].view(x.shape)
