"""The form in which the experts' weights want their input rows.

Quantized weights are dequantized to FP16, which every GPU multiplies two at a time, so rows are
staged as FP16 too. An expert's input is the output of an RMSNorm or of a clamp, far inside FP16's
range. With FP8 activations, a row is staged as FP8 with one scale.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import quant
from dsv4_kernels.groups import constant

_FP16_MAX = constant(65504.0)
_MAX_GAIN_EXPONENT = 9
"""FP16's smallest normal number over 2**9 is about its smallest subnormal one."""


class Staging(NamedTuple):
    dtype: torch.dtype
    plane_size: int
    """Each block of 4 * plane_size channels holds channels 0, 4, 8 ... and then 1, 5, 9 ...

    Shifting a word of FP4 yields every fourth channel. Permuting the rows the same way once
    spares each GEMM the work of putting the weights back in order. A size of 1 changes nothing.
    """
    gain: float = 1.0
    """A power of two that multiplies the staged values, and divides the GEMM's result."""


def hidden_gain(swiglu_limit: float) -> float:
    """It lifts a SwiGLU's small outputs out of FP16's subnormals. None exceeds limit**2."""
    room = _FP16_MAX.value / swiglu_limit / swiglu_limit
    return 2.0 ** min(math.floor(math.log2(max(room, 1))), _MAX_GAIN_EXPONENT)


@triton.jit
def channel_at(place, PLANE_SIZE: tl.constexpr):
    """The channel that a place in a staged row holds."""
    within = place % (4 * PLANE_SIZE)
    return place - within + within % PLANE_SIZE * 4 + within // PLANE_SIZE


@triton.jit
def saturate(x, dtype: tl.constexpr):
    if dtype == tl.float16:
        x = tl.clamp(x, -_FP16_MAX, _FP16_MAX)
    return x.to(dtype)


@triton.jit
def store_row(
    values,
    out_ptr,
    scale_ptr,
    K: tl.constexpr,
    PLANE_SIZE: tl.constexpr,
    FP8_CASTS: tl.constexpr,
):
    """Stage one float32 row, which may be padded past K. With a `scale_ptr`, round it to FP8."""
    SIZE: tl.constexpr = values.shape[0]
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    if scale_ptr is None:
        values = saturate(values, DTYPE)
    else:
        codes, exponent = quant.quantize_fp8_tile(
            values[None, :], tl.float8e4b8 == DTYPE, FP8_CASTS
        )
        tl.store(scale_ptr + tl.arange(0, 1), quant.ue8m0_to_fp32(exponent))
        if tl.float16 == DTYPE:
            values = quant.fp8_to_fp16(codes, FP8_CASTS)
        else:
            values, out_ptr = codes, out_ptr.to(tl.pointer_type(tl.uint8))
    planes = values
    if PLANE_SIZE > 1:
        blocks = tl.reshape(values, (SIZE // (4 * PLANE_SIZE), PLANE_SIZE, 4))
        planes = tl.permute(blocks, (0, 2, 1))
    place = tl.arange(0, SIZE)
    tl.store(out_ptr + place, tl.reshape(planes, (SIZE,)), place < K)
