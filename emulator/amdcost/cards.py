"""The rates of one card for each target. docs/emulator.md says which are measured, and by whom."""

from typing import NamedTuple

SIMDS = 4
"""In a compute unit. On a Radeon that is a workgroup processor, which is what its driver counts."""
MEMORY_LATENCY_US, CACHE_LATENCY_US, LDS_LATENCY_US = 0.5, 0.1, 0.03
"""Assumed, for every card."""
_SUSTAINED = 0.77
"""Of the peak bandwidth, as both measured cards reach."""


class Card(NamedTuple):
    name: str
    gigahertz: float
    terabytes_per_second: float
    launch_us: float
    """What a trivial kernel takes in a graph."""
    matrix_flops: int
    """A SIMD's in a cycle, in 16-bit types. FP8 doubles it."""
    read_banks: int = 32
    """Of LDS, for reads of 8 bytes or more."""

    def microseconds(self, cycles: float) -> float:
        return cycles / self.gigahertz / 1e3

    def cycles(self, microseconds: float) -> float:
        return microseconds * self.gigahertz * 1e3

    def streaming(self, num_bytes: float) -> float:
        """In microseconds."""
        return num_bytes / self.terabytes_per_second / 1e6


CARDS = {
    "gfx90a": Card("one die of an MI250", 1.7, 1.6 * _SUSTAINED, 4.2, 256),
    "gfx942": Card("MI300X", 2.1, 4.1, 4.2, 512),
    "gfx950": Card("MI355X", 2.4, 6.2, 4.0, 1024, read_banks=64),
    "gfx1100": Card("RX 7900 XTX", 2.5, 0.96 * _SUSTAINED, 3.3, 256),
    "gfx1151": Card("Strix Halo", 2.9, 0.256 * _SUSTAINED, 3.3, 256),
    "gfx1201": Card("R9700", 2.92, 0.64 * _SUSTAINED, 3.3, 512),
}
