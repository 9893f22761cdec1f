"""Our portable Triton kernels."""

from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm.backends.interface import FAMILIES, Backend, Functions


def is_interpreting() -> bool:
    import triton

    return triton.knobs.runtime.interpret


def _unavailable(family: str, gpu: Gpu) -> str | None:
    if gpu.interpreted and not is_interpreting():
        return "Triton needs a GPU or TRITON_INTERPRET=1"
    return None


def _ops(family: str, gpu: Gpu) -> Functions:
    from dsv4_kernels.registry import OPS

    return {name: op.on(gpu) for name, op in OPS.items() if op.family == family}


TRITON = Backend(
    name="triton",
    families=FAMILIES,
    unavailable=_unavailable,
    ops=_ops,
    # The interpreter is slower than the references.
    is_automatic=lambda gpu, use_aiter: not gpu.interpreted,
    preference=1,
)
