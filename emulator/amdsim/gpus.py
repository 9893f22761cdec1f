"""The GPUs that can be emulated."""

from typing import NamedTuple

from amdsim.errors import Unsupported


class Gpu(NamedTuple):
    architecture: str
    compute_units: int
    lds_bytes: int = 64 * 1024

    @property
    def cdna(self) -> bool:
        return self.architecture.startswith("gfx9")

    @property
    def lanes(self) -> int:
        return 64 if self.cdna else 32


GPUS = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("gfx90a", 104),
        Gpu("gfx942", 304),
        Gpu("gfx950", 256, 160 * 1024),
        Gpu("gfx1100", 48),
        Gpu("gfx1151", 20),
        Gpu("gfx1201", 32),
    )
}
MOST_THREADS = 1024
"""In one workgroup."""


def find(architecture: str) -> Gpu:
    if architecture not in GPUS:
        raise Unsupported(f"the architecture {architecture}; the known ones are {', '.join(GPUS)}")
    return GPUS[architecture]
