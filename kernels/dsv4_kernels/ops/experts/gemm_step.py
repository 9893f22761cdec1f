"""One step of the experts' GEMMs: a block of weights, dequantized in registers, times staged rows.

Weights are the first operand, since matrix units want that one long and decode has few tokens.
A `weight` here is a `Matrices`, and its rows count over all experts.
docs/kernels.md explains FP4's planes.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import quant
from dsv4_kernels.groups import constant
from dsv4_kernels.tl_dims import FP4_BLOCK, GEMM_BLOCK
from dsv4_kernels.weights import Weight

MethodName = Literal[
    "fp4_words", "fp4_joined", "fp4_halves", "fp4_dot", "fp8_casts", "fp8_bits", "plain"
]
"""`plain` weights already have the type of the rows."""


class GemmMethod(NamedTuple):
    """How to multiply, as a kernel takes it."""

    NAME: tl.constexpr
    """A `MethodName`."""
    ROW_TYPE: tl.constexpr
    ROW_GAIN: tl.constexpr
    WEIGHT_GAIN: tl.constexpr
    CACHE: tl.constexpr
    """The cache modifier of the weights' loads."""


class GemmTile(NamedTuple):
    """An `ExpertTile` that is fitted to one GEMM, as a kernel takes it."""

    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    SLICES: tl.constexpr
    """See `diagonal`."""
    NUM_STAGES: tl.constexpr


class Matrices(NamedTuple):
    """The experts' `Weight` for one GEMM, as a kernel takes it."""

    ptr: torch.Tensor
    """[experts, N, K], or for the gate and up projections [experts, 2 * N, K]."""
    scale_ptr: torch.Tensor | None
    max_scale_ptr: torch.Tensor | None
    N: tl.constexpr
    K: tl.constexpr


def matrices(weight: Weight, n: int, k: int) -> Matrices:
    weight.require_whole_scale_blocks("FP8 experts")
    return Matrices(weight.values, weight.scales, weight.max_scales, constant(n), constant(k))


CONVERTED_MAX_SCALE = constant(5)
"""In FP4 that was converted to FP8, the largest value is 6 * 2**5, which fnuz holds too."""

_FP16_MAX_EXPONENT = constant(30)
"""The biased exponent of 2**15, the largest power of two that FP16 holds."""
_NATIVE_MAX_SCALE = constant(13)
"""FP4's largest value is 6, and 6 * 2**13 is the last such product that FP16 holds."""
_CONVERTED_FACTOR = constant(2.0**-CONVERTED_MAX_SCALE.value)
_NATIVE_FACTOR = constant(2.0**-_NATIVE_MAX_SCALE.value)

# An FP4 code `seem` becomes the top byte of an FP16. Triton's integers are signed.
#   FP16   s 000 eem 0 00000000     worth the code's value / 2**14, subnormal codes included
#   mask   1 000 111 0 00000000
_FP4_IN_FP16 = constant(0x8E00 - 2**16)


@triton.jit
def load_rows(x_ptrs, k, mask, method, BLOCK_K: tl.constexpr):
    """Staged rows [1, BLOCK_M] from channel k on, as a tuple of planes [plane size, BLOCK_M]."""
    PLANES: tl.constexpr = 4 if method.NAME == "fp4_words" or method.NAME == "fp4_halves" else 1
    x_ptrs += tl.arange(0, BLOCK_K // PLANES)[:, None]
    planes = ()
    for plane in tl.static_range(PLANES):
        plane_ptrs = x_ptrs + (k + plane * (BLOCK_K // PLANES))
        planes += (tl.load(plane_ptrs) if mask is None else tl.load(plane_ptrs, mask, 0.0),)
    return planes


@triton.jit
def load_max_scale(weight, row, IN_LOOP: tl.constexpr = False):
    """FP16 cannot hold every UE8M0 scale, so FP4's scales count from their row's largest."""
    max_scale = 0
    if weight.max_scale_ptr is not None and IN_LOOP:
        # Triton 3.6 prefetches no load of under four bytes a lane.
        word = tl.load(weight.max_scale_ptr.to(tl.pointer_type(tl.int32)) + row // 4)
        max_scale = (word >> row.to(tl.int32) % 4 * 8) & 0xFF
    elif weight.max_scale_ptr is not None:
        max_scale = tl.load(weight.max_scale_ptr + row).to(tl.int32)
    return max_scale


@triton.jit
def _relative(exponents, max_scale, TOP: tl.constexpr):
    """Biased exponents, TOP for a row's largest. That of a group of zeros may be larger still."""
    return tl.minimum(tl.maximum(exponents.to(tl.int32) - max_scale + TOP, 0), TOP)


@triton.jit
def _plane_scales(exponents, max_scale, REPEAT: tl.constexpr):
    """FP16 scales, each REPEAT times. A row's largest becomes 2**15, and 2**-30 of that is 0."""
    BLOCK_N: tl.constexpr = exponents.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    bits = _relative(exponents, max_scale, _FP16_MAX_EXPONENT) << 10
    scales = bits.to(tl.int16).to(tl.float16, bitcast=True)[:, :, None]
    scales = tl.broadcast_to(scales, (BLOCK_N, GROUPS, REPEAT))
    return tl.reshape(scales, (BLOCK_N, GROUPS * REPEAT))


@triton.jit
def _as_fp16(bits):
    return (bits.to(tl.int16) & _FP4_IN_FP16).to(tl.float16, bitcast=True)


@triton.jit
def _fp4_by_words(acc, w_ptrs, scale_ptrs, max_scale, x, BLOCK_K: tl.constexpr):
    """Plane p is nibbles p and p + 4 of each word: one from its low half, and one from its high."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    words = tl.load(w_ptrs.to(tl.pointer_type(tl.int32)) + tl.arange(0, BLOCK_K // 8)[None, :])
    exponents = tl.load(scale_ptrs + tl.arange(0, BLOCK_K // FP4_BLOCK)[None, :])
    scales = _plane_scales(exponents, max_scale, FP4_BLOCK // 8)
    low, high = (), ()
    for plane in tl.static_range(4):
        # Move a nibble to the top byte of each half. An addition then carries its sign into place.
        #   moved    000seem0
        #   + 0x70   s...eem0
        moved = (words >> 3) & 0x1E1E1E1E if plane % 2 else (words & 0x0F0F0F0F) << 1
        bits = (moved if plane // 2 else moved << 8) + 0x70007000
        low += (_as_fp16(bits) * scales,)
        high += (_as_fp16(bits >> 16) * scales,)
    if len(x) == 4:
        for plane in tl.static_range(4):
            w = tl.reshape(tl.join(low[plane], high[plane]), (BLOCK_N, BLOCK_K // 4))
            acc = tl.dot(w, x[plane], acc)
    else:
        w = tl.permute(tl.join(_stack(low), _stack(high)), (0, 2, 3, 1, 4))
        acc = tl.dot(tl.reshape(w, (BLOCK_N, BLOCK_K)), x[0], acc)
    return acc


@triton.jit
def _stack(planes):
    """Four tiles as one, with plane 2a + b at [..., a, b]."""
    return tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))


@triton.jit
def _fp4_by_halves(acc, w_ptrs, exponents, max_scale, x, method):
    """With no `tl.join`, Triton 3.8 unpacks in the matrix unit's layout, and LDS holds only FP4."""
    half_ptrs = w_ptrs.to(tl.pointer_type(tl.int16)) + tl.arange(0, x[0].shape[0])[None, :]
    halves = tl.load(half_ptrs, cache_modifier=method.CACHE)
    scales = _plane_scales(exponents, max_scale, FP4_BLOCK // 4)
    for plane in tl.static_range(4):
        # The nibble goes to the top, and its magnitude then back down, while its sign spreads.
        w = _as_fp16(halves << 12 - 4 * plane >> 3)
        if method.WEIGHT_GAIN != 1:
            w *= method.WEIGHT_GAIN
        acc = tl.dot(w * scales, x[plane], acc)
    return acc


@triton.jit
def _fp4_by_dot(acc, w_ptrs, exponents, max_scale, x, CACHE: tl.constexpr):
    w = tl.load(w_ptrs + tl.arange(0, x.shape[0] // 2)[None, :], cache_modifier=CACHE)
    # 127 is UE8M0's bias. No scale is then NaN, and Triton 3.8's test would double the loop.
    scales = _relative(exponents, max_scale, 127 + _NATIVE_MAX_SCALE).to(tl.uint8)
    X_FORMAT: tl.constexpr = "fp16" if x.dtype == tl.float16 else "e4m3"
    return tl.dot_scaled(w, scales, "e2m1", x, None, X_FORMAT, acc, fast_math=True)


@triton.jit
def _fp8(acc, w_ptrs, scale_ptrs, x, FP8_CASTS: tl.constexpr, CACHE: tl.constexpr):
    w, scale = tl.load(w_ptrs, cache_modifier=CACHE), tl.load(scale_ptrs)
    if x.dtype == tl.float16:
        w = quant.fp8_to_fp16(w, FP8_CASTS)
    elif x.dtype == tl.float8e4b8:
        w, scale = quant.without_negative_zero(w).to(x.dtype, bitcast=True), 2 * scale
    return acc + tl.dot(w, x) * scale


@triton.jit
def prefetch_scales(weight, row, k, method, BLOCK_K: tl.constexpr):
    """The scales that `accumulate` needs from channel k on, which AMD's compiler would load late.

    The other methods load their own scales, and get a 0 here.
    """
    exponents = 0
    if method.NAME == "fp4_halves" or method.NAME == "fp4_dot":
        scale_ptrs = weight.scale_ptr + row * (weight.K // FP4_BLOCK) + k // FP4_BLOCK
        exponents = tl.load(scale_ptrs + tl.arange(0, BLOCK_K // FP4_BLOCK)[None, :])
    return exponents


@triton.jit
def accumulate(acc, weight, row, k, max_scale, prefetched_scales, x, method):
    """Add weight rows [BLOCK_N, 1], from channel k on, times the planes of `load_rows`."""
    K: tl.constexpr = weight.K
    BLOCK_K: tl.constexpr = len(x) * x[0].shape[0]
    w_ptr, scale_ptr = weight.ptr, weight.scale_ptr
    if method.NAME == "plain":
        w_ptrs = w_ptr + row * K + k + tl.arange(0, BLOCK_K)[None, :]
        w = tl.load(w_ptrs, cache_modifier=method.CACHE)
        # Hopper's FP8 sums keep about 14 bits, so they restart at every block.
        acc = tl.dot(w, x[0], acc, max_num_imprecise_acc=BLOCK_K)
    elif method.NAME == "fp8_casts" or method.NAME == "fp8_bits":
        w_ptrs = w_ptr + row * K + k + tl.arange(0, BLOCK_K)[None, :]
        scale_ptrs = scale_ptr + row // GEMM_BLOCK * (K // GEMM_BLOCK) + k // GEMM_BLOCK
        acc = _fp8(acc, w_ptrs, scale_ptrs, x[0], method.NAME == "fp8_casts", method.CACHE)
    else:
        w_ptrs = w_ptr + row * (K // 2) + k // 2
        if method.NAME == "fp4_words" or method.NAME == "fp4_joined":
            scale_ptrs = scale_ptr + row * (K // FP4_BLOCK) + k // FP4_BLOCK
            acc = _fp4_by_words(acc, w_ptrs, scale_ptrs, max_scale, x, BLOCK_K)
        elif method.NAME == "fp4_halves":
            acc = _fp4_by_halves(acc, w_ptrs, prefetched_scales, max_scale, x, method)
        else:
            acc = _fp4_by_dot(acc, w_ptrs, prefetched_scales, max_scale, x[0], method.CACHE)
    return acc


@triton.jit
def rescale(acc, weight, max_scale, method):
    """From the sums of `accumulate` to the GEMM's result."""
    if method.ROW_GAIN * method.WEIGHT_GAIN != 1:
        acc *= 1 / (method.ROW_GAIN * method.WEIGHT_GAIN)
    if method.NAME == "fp4_dot":
        acc *= quant.ue8m0_to_fp32(max_scale) * _NATIVE_FACTOR
    elif method.NAME == "plain" and weight.max_scale_ptr is not None:
        acc *= quant.ue8m0_to_fp32(max_scale) * _CONVERTED_FACTOR
    elif weight.max_scale_ptr is not None:
        # The FP16 weights were 2**15 (a row's largest scale) / 2**14 (a code) times too large.
        acc *= quant.ue8m0_to_fp32(max_scale) * 0.5
    return acc


@triton.jit
def diagonal(acc, SLICES: tl.constexpr):
    """Finish a GEMM whose rows and columns each hold SLICES slices of K, side by side.

    With few tokens most columns of the matrix unit are idle. Slices use them, and turn a matrix
    into that many times more rows, for more programs. This keeps the sums where the weight's slice
    of K and the token's slice are the same, and adds them.
    """
    if SLICES > 1:
        ROWS: tl.constexpr = acc.shape[0]
        COLUMNS: tl.constexpr = acc.shape[1]
        is_same = tl.arange(0, ROWS)[:, None] % SLICES == tl.arange(0, COLUMNS)[None, :] % SLICES
        acc = tl.sum(tl.reshape(tl.where(is_same, acc, 0.0), (ROWS, COLUMNS // SLICES, SLICES)), 2)
        acc = tl.sum(tl.reshape(acc, (ROWS // SLICES, SLICES, COLUMNS // SLICES)), 1)
    return acc
