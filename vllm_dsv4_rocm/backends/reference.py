"""Plain PyTorch, which defines each op's result. It is slow, and meant for finding faults."""

from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm.backends.interface import FAMILIES, Backend, Functions


def _ops(family: str, gpu: Gpu) -> Functions:
    from dsv4_kernels.registry import OPS

    return {name: op.reference for name, op in OPS.items() if op.family == family}


REFERENCE = Backend(
    name="reference",
    families=FAMILIES,
    unavailable=lambda family, gpu: None,
    ops=_ops,
    # On a GPU it would pass for a healthy server, at a fraction of the speed.
    is_automatic=lambda gpu, use_aiter: gpu.interpreted,
)
