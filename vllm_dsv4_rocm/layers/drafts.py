"""The layers of the two drafts, with the ops that only a draft has."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.cache_layout import Pages
from dsv4_kernels.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import DSPARK_STAGES, STREAMS, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.layers.mhc import Connection
from vllm_dsv4_rocm.layers.parameters import NormWeight
from vllm_dsv4_rocm.runtime import Runtime


class MtpLayer(DecoderLayer):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, index: int, prefix: str
    ) -> None:
        super().__init__(config, spec, runtime, index, prefix)
        self.enorm, self.hnorm = NormWeight(spec.width), NormWeight(spec.width)
        self.eps = spec.norm_eps
        self.e_proj, self.h_proj = (
            linear.by_outputs(
                spec.width, [spec.width], linear.method(spec, runtime), f"{prefix}.{name}"
            )
            for name in ("e_proj", "h_proj")
        )
        self.head = Connection(self, spec, "hc_head", "norm", head=True)

    def merge(self, embedded: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
        """The layer's input, from the next token's embedding and flat previous streams."""
        (e,) = self.ops["rms_norm"](embedded, (self.enorm.weight,), self.eps)
        (h,) = self.ops["rms_norm"](streams.reshape(-1, e.shape[1]), (self.hnorm.weight,), self.eps)
        return self.h_proj(h).unflatten(0, (-1, STREAMS)) + self.e_proj(e)[:, None]

    def normed(self, streams: torch.Tensor) -> torch.Tensor:
        """The input of the language head, from flat streams."""
        residual = Residual(streams.unflatten(1, (STREAMS, -1)).contiguous())
        return self.ops["mhc_step"](None, residual, self.head.weights)[0]

    def warm_up(self, x: torch.Tensor, positions: torch.Tensor, residual: Residual) -> None:
        self.normed(self.merge(x, residual.streams.flatten(1)).flatten(1))


class DSparkStages(nn.Module):
    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self.spec, self.ops = spec, runtime.ops
        self.layers: Any = nn.ModuleList(
            DecoderLayer(config, spec, runtime, index, f"{prefix}.layers.{index}")
            for index in range(spec.layers, spec.layers + DSPARK_STAGES)
        )
        self.main_proj = linear.by_outputs(
            len(spec.dspark_layers) * spec.width, [spec.width], linear.method(spec, runtime),
            f"{prefix}.main_proj",
        )  # fmt: skip
        self.main_norm = NormWeight(spec.width)
        self.head = Connection(self, spec, "hc_head", "norm", head=True)

    def context(self, taps: torch.Tensor) -> torch.Tensor:
        """The one vector for each token from which every stage derives its context."""
        norms = (self.main_norm.weight,)
        return self.ops["rms_norm"](self.main_proj(taps), norms, self.spec.norm_eps)[0]

    def store_context(
        self, context: torch.Tensor, positions: torch.Tensor, mappings: list[torch.Tensor | None]
    ) -> None:
        """Write each stage's window at the slots of its mapping, if it has one."""
        for layer, slots in zip(self.layers, mappings, strict=True):
            attn = layer.attn
            _, kv = attn.project(context)
            if slots is not None:
                # An insert reads no block table.
                cache = Pages(attn.window.kv_cache, slots.new_empty(0, 0), slots, attn.window.fnuz)
                self.ops["kv_insert"](None, kv, positions, attn.angles, cache, self.spec.norm_eps)

    def mixed(self, y: torch.Tensor | None, residual: Residual) -> torch.Tensor:
        """The head's output before its norm."""
        return self.ops["mhc_step"](y, residual, self.head.weights._replace(norm=None))[0]

    def normed(self, x: torch.Tensor) -> torch.Tensor:
        rows, norms = x.reshape(-1, self.spec.width), (self.head.weights.norm,)
        return self.ops["rms_norm"](rows, norms, self.spec.norm_eps)[0].view(x.shape)

    def warm_up(self, x: torch.Tensor, positions: torch.Tensor, residual: Residual) -> None:
        context = self.context(x.repeat(1, len(self.spec.dspark_layers)))
        self.store_context(context, positions, [torch.full_like(positions, -1)] * DSPARK_STAGES)
        self.normed(self.mixed(x, residual))
