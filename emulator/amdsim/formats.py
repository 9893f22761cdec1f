"""The number formats that NumPy lacks."""

from typing import NamedTuple

import numpy as np

from amdsim.gpus import Gpu
from amdsim.memory import Array


def _minifloats(exponent_bits: int, mantissa_bits: int, bias: int) -> Array:
    """The value of each code, as if all were finite."""
    code = np.arange(2 << exponent_bits + mantissa_bits)
    exponent = code >> mantissa_bits & (1 << exponent_bits) - 1
    fraction = code / 2**mantissa_bits % 1
    size = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    return np.where(code < len(code) // 2, size, -size).astype(np.float32)


class Fp8(NamedTuple):
    """A dialect of e4m3."""

    values: Array
    """By code."""
    largest: int
    """The code of the largest number."""
    nan: int

    def encode(self, x: Array, saturate: bool) -> Array:
        """Round to nearest even. What is too large becomes the largest number, or else NaN."""
        sizes = self.values[: self.largest + 1]
        edges = sizes + np.diff(sizes, append=2 * sizes[-1] - sizes[-2]) / 2
        below, above = np.searchsorted(edges, abs(x)), np.searchsorted(edges, abs(x), "right")
        code = np.where(below % 2, above, below)
        if saturate:
            code = np.minimum(code, self.largest)
        signed = code | np.signbit(x) << 7
        if self.nan == 0x80:  # It takes the place of -0.
            signed = np.where(code == 0, 0, signed)
        return np.where(np.isnan(x) | (code > self.largest), self.nan, signed)


FP4 = _minifloats(2, 1, 1)
OCP = Fp8(_minifloats(4, 3, 7), largest=0x7E, nan=0x7F)
FNUZ = Fp8(_minifloats(4, 3, 8), largest=0x7F, nan=0x80)
OCP.values[[0x7F, 0xFF]] = FNUZ.values[0x80] = np.nan


def native_fp8(gpu: Gpu) -> Fp8:
    return FNUZ if gpu.architecture == "gfx942" else OCP


def pack_bf16(low: Array, high: Array) -> Array:
    """Two float32 arrays rounded to nearest even, as the halves of uint32."""

    def rounded(x: Array) -> Array:
        raw = x.view(np.uint32)
        return np.where(np.isnan(x), raw >> 16 | 0x40, (raw + 0x7FFF + (raw >> 16 & 1)) >> 16)

    return rounded(low) | rounded(high) << 16


def pack_f16(low: Array, high: Array) -> Array:
    low, high = (x.astype(np.float16).view(np.uint16).astype(np.uint32) for x in (low, high))
    return low | high << 16
