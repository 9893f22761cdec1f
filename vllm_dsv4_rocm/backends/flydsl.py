"""Our KV insert in FlyDSL, an optional dependency that loads only once it is chosen."""

import functools
import importlib.util

from dsv4_kernels.gpus import AMD_GPUS, Gpu
from vllm_dsv4_rocm.backends.interface import Backend, Functions

ARCHITECTURES = tuple(name for name, gpu in AMD_GPUS.items() if gpu.has_flydsl)


def _unavailable(family: str, gpu: Gpu) -> str | None:
    if not gpu.has_flydsl:
        return f"the FlyDSL kernel is for {' and '.join(ARCHITECTURES)}, not {gpu.name}"
    if importlib.util.find_spec("flydsl") is None:
        return "FlyDSL is not installed (it is the extra `flydsl`)"
    return None


def _ops(family: str, gpu: Gpu) -> Functions:
    from dsv4_kernels.ops.kv_insert_flydsl import kv_insert_flydsl

    return {"kv_insert": functools.partial(kv_insert_flydsl, gpu)}


FLYDSL = Backend(
    name="flydsl",
    families=("kv_insert",),
    unavailable=_unavailable,
    ops=_ops,
    is_automatic=lambda gpu, use_aiter: False,
    # FlyDSL comes with AITER, so its presence does not mean that anyone wants our kernel.
    doctor_checks_unasked=False,
)
