"""The parameters of a hyper-connection, which checkpoints keep loose on their layer."""

import torch
from torch import nn

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import MhcWeights
from vllm_dsv4_rocm.checkpoint.schema import mhc_shapes
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.parameters import NormWeight, parameter


def copies(x: torch.Tensor) -> torch.Tensor:
    """The first states, from embeddings."""
    return x[:, None].repeat(1, HC_MULT, 1)


class HyperConnection:
    """Adds `{name}_fn`, `{name}_scale`, `{name}_base` and the norm that follows to `owner`."""

    def __init__(
        self, owner: nn.Module, spec: ModelSpec, name: str, norm: str, head: bool = False
    ) -> None:
        shapes = mhc_shapes(spec, head)
        self._names = [f"{name}_{part}" for part in ("fn", "scale", "base")]
        for part, shape in shapes.items():
            owner.register_parameter(f"{name}_{part}", parameter(*shape))
        self.norm = NormWeight(spec.hidden_size)
        owner.add_module(norm, self.norm)
        self._owner, self._spec = owner, spec

    @property
    def weights(self) -> MhcWeights:
        fn, scale, base = (getattr(self._owner, name) for name in self._names)
        spec = self._spec
        return MhcWeights(
            fn,
            scale,
            base,
            self.norm.weight,
            norm_eps=spec.rms_norm_eps,
            eps=spec.hc_eps,
            sinkhorn_iters=spec.hc_sinkhorn_iters,
        )
