"""Build every kernel that the released models use for an AMD GPU, with no GPU present."""

import dataclasses
from collections.abc import Sequence

from dsv4_kernels import offline
from dsv4_kernels.device import AMD_TARGETS
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.doctor.launches import launch_all


def build(architecture: str) -> list[offline.Resources]:
    """Flash, Flash-Base and Pro, at TP1 and TP8."""
    flash, pro = (parse(released.config(name)) for name in released.NAMES)
    with offline.compiling_for(architecture) as built:
        for spec in (flash, dataclasses.replace(flash, format="fp8"), pro):
            for ranks in (1, 8):
                launch_all(spec, ranks, AMD_TARGETS[architecture])
    return sorted(map(offline.resources, built.values()))


def problems(architecture: str, kernels: Sequence[offline.Resources]) -> list[str]:
    """Spills only cost speed. They count on Instinct GPUs, which have twice the registers."""
    found = []
    for kernel in kernels:
        if kernel.lds_bytes > AMD_TARGETS[architecture].lds_bytes:
            found.append(f"{kernel.name} needs {kernel.lds_bytes} bytes of LDS")
        if kernel.products and not kernel.matrix_instructions:
            found.append(f"{kernel.name} multiplies without the matrix unit")
        if kernel.spills and architecture.startswith("gfx9"):
            found.append(f"{kernel.name} spills {kernel.spills} vector registers")
    return found
