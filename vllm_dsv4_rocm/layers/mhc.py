"""The parameters of a hyper-connection, which checkpoints keep loose on their layer."""

from torch import nn

from dsv4_kernels.mhc import MhcWeights
from vllm_dsv4_rocm.checkpoint.spec import STREAMS, ModelSpec
from vllm_dsv4_rocm.layers.parameters import NormWeight, parameter


class Connection:
    """Adds `{name}_fn`, `{name}_scale`, `{name}_base` and the norm that follows to `owner`."""

    def __init__(
        self, owner: nn.Module, spec: ModelSpec, name: str, norm: str, head: bool = False
    ) -> None:
        outputs, parts = (STREAMS, 1) if head else ((2 + STREAMS) * STREAMS, 3)
        shapes = {"fn": (outputs, STREAMS * spec.width), "scale": (parts,), "base": (outputs,)}
        self._names = [f"{name}_{part}" for part in shapes]
        for full_name, shape in zip(self._names, shapes.values(), strict=True):
            owner.register_parameter(full_name, parameter(*shape))
        self._norm = NormWeight(spec.width)
        owner.add_module(norm, self._norm)
        self._owner, self._spec = owner, spec

    @property
    def weights(self) -> MhcWeights:
        projection, scale, base = (getattr(self._owner, name) for name in self._names)
        spec = self._spec
        return MhcWeights(
            projection, scale, base, self._norm.weight,
            spec.norm_eps, spec.mhc_eps, spec.sinkhorn_iterations,
        )  # fmt: skip
