"""FP8, FP4 and UE8M0 arithmetic, in PyTorch and as Triton device functions.

FP8 travels as uint8. A fnuz byte is worth half of the same OCP byte, so fnuz data is
OCP data with each exponent one higher and with 0x80, fnuz's NaN, stored as 0.
"""

import torch
import triton
import triton.language as tl

FP8_BLOCK = 128
"""Rows and columns that share one scale of an FP8 weight."""
FP4_BLOCK = 32
"""Columns that share one exponent of an MXFP4 weight."""

SMALLEST_PEAK = tl.constexpr(1e-4)
# The mantissa bits of 448 = 1.75 * 2**8. Adding the complement carries into the exponent
# exactly when a peak's mantissa is larger, which rounds log2(peak / 448) up.
CARRY = tl.constexpr(0x7FFFFF - 0x600000)
# Between the exponent biases of float32 and FP8.
_REBIAS = tl.constexpr(2.0**120)


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """UE8M0 bytes as float32."""
    return exponents.view(torch.float8_e8m0fnu).float()


def quantize_fp8(x: torch.Tensor, fnuz: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Round to BF16, then give FP8 bytes and one UE8M0 byte for each group on the last axis."""
    dtype, largest = (torch.float8_e4m3fnuz, 224) if fnuz else (torch.float8_e4m3fn, 448)
    x = x.bfloat16().float()
    peak = x.abs().amax(-1).clamp(min=SMALLEST_PEAK.value)
    fraction, exponent = torch.frexp(peak.double() / largest)
    exponents = (exponent - (fraction == 0.5).int() + 127).clamp(0, 254).to(torch.uint8)
    scaled = (x / powers_of_two(exponents)[..., None]).clamp(-largest, largest)
    return scaled.to(dtype).view(torch.uint8), exponents


def decode_fp8(codes: torch.Tensor, fnuz: bool = False) -> torch.Tensor:
    """FP8 bytes as float32. fnuz's NaN reads as the zero that an OCP writer means by it."""
    if fnuz:
        return codes.view(torch.float8_e4m3fnuz).float().nan_to_num(0.0)
    return codes.view(torch.float8_e4m3fn).float()


def decode_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Two E2M1 codes a byte, the even column in the low nibble, as float32."""
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    exponent, mantissa = (codes >> 1 & 3).float(), (codes & 1).float()
    size = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * exponent.exp2() / 4)
    return torch.where(codes > 7, -size, size)


def dequantize(values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """A weight matrix as float32: BF16, FP8 with float32 scales, or MXFP4 with UE8M0 bytes."""
    if scales is None:
        return values.float()
    if scales.dtype == torch.uint8:
        return decode_fp4(values) * powers_of_two(scales).repeat_interleave(FP4_BLOCK, -1)
    spread = scales.repeat_interleave(FP8_BLOCK, -2).repeat_interleave(FP8_BLOCK, -1)
    return decode_fp8(values) * spread


def fp4_peaks(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each row's largest exponent. Groups of zeros may hold any, so theirs are first cleared."""
    for packed, exponents in zip(values, scales, strict=True):
        sizes = packed.view(torch.int64).unflatten(-1, (-1, 2)) & 0x7777777777777777
        exponents.mul_(sizes.any(-1))
    return scales.amax(-1)


@triton.jit
def power_of_two(exponents):
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def widen_fp8(codes, CASTS: tl.constexpr):
    """OCP bytes as float32."""
    if CASTS:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # Sign extension fills the top bits; the mask keeps one of them and the seven others.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & -0x78100000
        values = bits.to(tl.float32, bitcast=True) * _REBIAS
    return values


@triton.jit
def exact_bf16(x):
    """Narrow float32 values that BF16 holds exactly. Rounding is software before gfx950."""
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def encode_fp8(x, FNUZ: tl.constexpr, CASTS: tl.constexpr):
    """`quantize_fp8` for a [groups, width] tile."""
    x = x.to(tl.bfloat16).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(x), 1), SMALLEST_PEAK)
    exponents = ((peak.to(tl.int32, bitcast=True) + CARRY) >> 23) - 8
    scaled = tl.minimum(tl.maximum(x * power_of_two(254 - exponents)[:, None], -448.0), 448.0)
    if CASTS:
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        # With the bias removed, float32's subnormals line up with FP8's.
        bits = (tl.abs(scaled) * (1 / _REBIAS)).to(tl.int32, bitcast=True)
        size = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        codes = (size | ((scaled.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    if FNUZ:
        codes = without_negative_zero(codes)
        exponents += 1
    return codes, exponents


@triton.jit
def without_negative_zero(codes):
    return tl.where(codes == 0x80, 0, codes).to(tl.uint8)


@triton.jit
def widen_fp8_half(codes, CASTS: tl.constexpr):
    """OCP bytes as FP16."""
    if CASTS:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values
