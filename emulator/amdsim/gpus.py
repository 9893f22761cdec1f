"""The GPUs that can be emulated."""

from typing import NamedTuple

from amdsim.errors import Unsupported
from dsv4_kernels.gpus import AMD_GPUS


class Gpu(NamedTuple):
    architecture: str
    compute_units: int
    lds_bytes: int
    lanes: int
    cdna: bool


GPUS = {
    name: Gpu(name, gpu.compute_units, gpu.lds_bytes, gpu.wave_size, gpu.is_instinct)
    for name, gpu in AMD_GPUS.items()
}
MOST_THREADS = 1024
"""In one workgroup."""


def find(architecture: str) -> Gpu:
    if architecture not in GPUS:
        raise Unsupported(f"the architecture {architecture}; the known ones are {', '.join(GPUS)}")
    return GPUS[architecture]
