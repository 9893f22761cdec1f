"""FP4 weights as FP8, for a batch so long that the matrix unit's FP8 rate repays the copy.

A row's values count from its largest scale. They are exact while their group's scale is at least
2**-10 of that. A smaller group would be subnormal in FP8, and becomes zero. So layers ask for
this only if `ExpertWeights.has_even_scales`.
"""

import math

import torch
import triton
import triton.language as tl

from dsv4_kernels.ops.experts import gemm_step
from dsv4_kernels.tl_dims import FP4_BLOCK
from dsv4_kernels.weights import Weight

_BLOCK_N, _BLOCK_K = 8, 1024  # Untuned.


@triton.jit
def _to_fp8(codes, half_exponent):
    """The four FP4 codes in the low half of a word, as the four bytes of a word of FP8.

    `half_exponent` is the exponent field of the code that means 0.5. Every step acts on all bytes.
    """
    codes = (codes & 0xFF) | (codes & 0xFF00) << 8
    codes = (codes | codes << 4) & 0x0F0F0F0F
    # A code `s ee m` becomes `s 00ee m00`. Only 0.5 has no leading one, so it loses its m.
    has_exponent = (codes >> 1 | codes >> 2) & 0x01010101
    magnitudes = (codes & (has_exponent | 0x06060606)) << 2
    # Zero gets neither an exponent nor a sign, since -0 is fnuz's NaN.
    is_nonzero = (has_exponent | codes) & 0x01010101
    signs = (codes & is_nonzero << 3) << 4
    return tl.where(half_exponent > 0, magnitudes + is_nonzero * (half_exponent << 3) | signs, 0)


@triton.jit
def _convert_kernel(
    w_ptr,
    scale_ptr,
    max_scale_ptr,
    out_ptr,
    K: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """FP4 w [rows, K] to FP8, both as words. Grid: (blocks of rows, blocks of K)."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    word = tl.program_id(1) * (BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8)[None, :]
    words = tl.load(w_ptr + row * (K // 8) + word)
    exponents = tl.load(scale_ptr + row * (K // FP4_BLOCK) + word // (FP4_BLOCK // 8)).to(tl.int32)
    half_exponent = (
        exponents
        - tl.load(max_scale_ptr + row).to(tl.int32)
        + gemm_step.CONVERTED_MAX_SCALE
        + BIAS
        - 1
    )
    out = tl.interleave(_to_fp8(words, half_exponent), _to_fp8(words >> 16, half_exponent))
    out_word = tl.program_id(1) * (BLOCK_K // 4) + tl.arange(0, BLOCK_K // 4)[None, :]
    tl.store(out_ptr + row * (K // 4) + out_word, out)


def fp4_to_fp8(weight: Weight, dtype: torch.dtype) -> Weight:
    """Values of this FP8 type, which `gemm_step.rescale` multiplies by each row's largest scale."""
    num_experts, n, k = *weight.values.shape[:2], 2 * weight.values.shape[2]
    out = weight.values.new_empty(num_experts, n, k, dtype=dtype)
    block_k = math.gcd(_BLOCK_K, k)
    _convert_kernel[num_experts * n // _BLOCK_N, k // block_k](
        w_ptr=weight.values.view(torch.int32),
        scale_ptr=weight.scales,
        max_scale_ptr=weight.max_scales,
        out_ptr=out.view(torch.int32),
        K=k,
        BIAS=8 if dtype == torch.float8_e4m3fnuz else 7,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=block_k,
    )
    return Weight("fp8", out, None, weight.max_scales)
