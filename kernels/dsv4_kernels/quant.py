"""FP8, FP4 and UE8M0 arithmetic, in PyTorch and as Triton device functions.

FP8 (E4M3) travels as uint8. It comes in two formats: OCP, and gfx942's fnuz. A fnuz byte is worth
half of the same OCP byte, and OCP's negative zero, 0x80, is fnuz's NaN. So fnuz data is OCP data
with each scale doubled and 0x80 stored as 0. A UE8M0 scale is a bare exponent: 2 ** (byte - 127).
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels.dims import cdiv
from dsv4_kernels.groups import constant

FP8_TYPES = {"ocp": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz}
MIN_AMAX = constant(1e-4)
"""As in vLLM, a group's largest magnitude counts as at least this."""
ROUND_UP_TO_448 = constant(0x7FFFFF - 0x600000)
"""FP8's largest value is 448 = 1.75 * 2**8, and 1.75 has the mantissa bits 0x600000.

Added to a float32's bits, this carries into the exponent exactly when the mantissa is larger.
The exponent, less 8, is then log2(x / 448) rounded up.
"""

# The exponent biases of float32, FP16 and FP8 are 127, 15 and 7.
_REBIAS_FP32 = constant(2.0 ** (127 - 7))
_REBIAS_FP16 = constant(2.0 ** (15 - 7))

# An FP8 byte `seeeemmm` is sign-extended, shifted and masked. Triton's integers are signed.
#   float32   s ssss eeee mmm 00000000000000000000      FP16   s s eeee mmm 0000000
#   mask      1 0000 1111 111 00000000000000000000      mask   1 0 1111 111 0000000
_FP8_IN_FP32 = constant(0x87F00000 - 2**32)
_FP8_IN_FP16 = constant(0xBF80 - 2**16)

_CHANNELS_PER_WARP, _MAX_WARPS = 1024, 16  # Untuned.


def warps_for_row(block: int) -> int:
    """For a program that quantizes one row of `block` channels."""
    return min(cdiv(block, _CHANNELS_PER_WARP), _MAX_WARPS)


def decode_ue8m0(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def quantize_fp8(x: torch.Tensor, fnuz: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Round to BF16, then give FP8 bytes and one UE8M0 byte for each group on the last axis."""
    dtype, fp8_max = (torch.float8_e4m3fnuz, 224) if fnuz else (torch.float8_e4m3fn, 448)
    x = x.bfloat16().float()
    amax = x.abs().amax(-1).clamp(min=MIN_AMAX.value)
    fraction, exponent = torch.frexp(amax.double() / fp8_max)
    exponents = (exponent - (fraction == 0.5).int() + 127).clamp(0, 254).to(torch.uint8)
    scaled = (x / decode_ue8m0(exponents)[..., None]).clamp(-fp8_max, fp8_max)
    return scaled.to(dtype).view(torch.uint8), exponents


def decode_fp8(codes: torch.Tensor, fnuz: bool = False) -> torch.Tensor:
    """FP8 bytes as float32. fnuz's NaN reads as the zero that an OCP writer means by it."""
    if fnuz:
        return codes.view(torch.float8_e4m3fnuz).float().nan_to_num(0.0)
    return codes.view(torch.float8_e4m3fn).float()


def round_to_fp8(x: torch.Tensor) -> torch.Tensor:
    """The float32 values that FP8 leaves of x, with one power-of-two scale for each row."""
    codes, exponents = quantize_fp8(x)
    return decode_fp8(codes) * decode_ue8m0(exponents)[..., None]


def decode_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Two E2M1 codes a byte, the even column in the low nibble, as float32."""
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    exponent, mantissa = (codes >> 1 & 3).float(), (codes & 1).float()
    magnitude = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * exponent.exp2() / 4)
    return torch.where(codes > 7, -magnitude, magnitude)


@triton.jit
def ue8m0_to_fp32(exponents):
    """A UE8M0 byte is the exponent field of a float32."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def fp8_to_fp32(codes, FP8_CASTS: tl.constexpr):
    """OCP bytes as float32, by the GPU's own instruction if `FP8_CASTS`."""
    if FP8_CASTS:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & _FP8_IN_FP32
        values = bits.to(tl.float32, bitcast=True) * _REBIAS_FP32
    return values


@triton.jit
def fp8_to_fp16(codes, FP8_CASTS: tl.constexpr):
    """OCP bytes as FP16."""
    if FP8_CASTS:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & _FP8_IN_FP16
        values = bits.to(tl.float16, bitcast=True) * _REBIAS_FP16
    return values


@triton.jit
def truncate_to_bf16(x):
    """The top half of each float32. Rounding would take several instructions before gfx950."""
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def quantize_fp8_tile(x, FNUZ: tl.constexpr, FP8_CASTS: tl.constexpr):
    """`quantize_fp8` for a float32 [groups, channels] tile."""
    x = x.to(tl.bfloat16).to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(x), 1), MIN_AMAX)
    exponents = ((amax.to(tl.int32, bitcast=True) + ROUND_UP_TO_448) >> 23) - 8
    # The byte 254 - e is the reciprocal of the byte e.
    scaled = tl.minimum(tl.maximum(x * ue8m0_to_fp32(254 - exponents)[:, None], -448.0), 448.0)
    if FP8_CASTS:
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        # With the bias removed, subnormals too, the bits read 0 0000 eeee mmm and then 20 to drop.
        bits = (tl.abs(scaled) * (1 / _REBIAS_FP32)).to(tl.int32, bitcast=True)
        # Round to nearest even: add just under a half, and one more if the last kept bit is set.
        magnitude = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        codes = (magnitude | ((scaled.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    if FNUZ:
        codes = without_negative_zero(codes)
        exponents += 1
    return codes, exponents


@triton.jit
def without_negative_zero(codes):
    return tl.where(codes == 0x80, 0, codes).to(tl.uint8)


_CACHED = constant("")
"""Triton 3.6 cannot compile a call whose default argument is a plain string."""


@triton.jit
def load_words(
    row_ptrs, WIDTH: tl.constexpr, CACHE: tl.constexpr = _CACHED, SHORT_LOADS: tl.constexpr = False
):
    """WIDTH bytes from each aligned row [..., 1], four to an int32. A short load has 8 bytes."""
    word_ptrs = row_ptrs.to(tl.pointer_type(tl.int32))
    # Triton 3.6 takes these tuples only as literals.
    if len(row_ptrs.shape) == 2:
        word_ptrs = tl.multiple_of(word_ptrs, (16, 16))
    else:
        word_ptrs = tl.multiple_of(word_ptrs, (16, 16, 16))
    word = tl.arange(0, WIDTH // 4)
    if SHORT_LOADS:
        word = tl.max_contiguous(word, 2)
    return tl.load(word_ptrs + word, cache_modifier=CACHE)


@triton.jit
def words_as_bytes(words):
    """The bytes of `load_words`. Triton converts them as they were loaded, and not for a dot."""
    codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    return tl.reshape(codes, words.shape[:-1] + (4 * words.shape[-1],))  # noqa: RUF005


@triton.jit
def without_negative_zeros(words):
    """The words of `load_words`, with 0 for each byte 0x80, which is fnuz's NaN."""
    # This mask clears a zero's sign in four bytes at a time.
    #   byte     s mmmmmmm
    #   & 0x7F   0 mmmmmmm
    #   + 0x7F   c .......    c is 1 unless every m is 0
    #   | 0x7F   c 1111111
    return words & (((words & 0x7F7F7F7F) + 0x7F7F7F7F) | 0x7F7F7F7F)


@triton.jit
def words_as_fnuz(words):
    """The OCP bytes of `load_words` as fnuz, in which they have half their value."""
    return words_as_bytes(without_negative_zeros(words)).to(tl.float8e4b8, bitcast=True)
