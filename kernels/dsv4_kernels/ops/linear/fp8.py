"""Long batches with FP8 activations, which the matrix unit multiplies twice as fast as BF16.

A token has one power-of-two scale. That rounds as the model's 128-channel groups do, but for
values under 2**-14 of the token's largest, and keeps the scale out of the inner loop.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import chiplets, dims, quant, tiles
from dsv4_kernels.dims import cdiv, next_power_of_2
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.linear.scales import load_scales, spread
from dsv4_kernels.swiglu import swiglu
from dsv4_kernels.tl_dims import GEMM_BLOCK
from dsv4_kernels.weights import Weight

_COPY_BLOCK = 4096  # Untuned.
_LEAST_NORMAL = constant(2.0**-126)
_GROUP_M = 8
"""On an H100, 16 is as fast at Pro's and Flash's shapes."""
_CHIPLET_RUN = constant(32)
"""Untuned: about as many programs as a chiplet has compute units."""


@triton.jit
def _quantize_kernel(
    x_ptr,
    x_stride,
    out_ptr,
    scale_ptr,
    K,
    FNUZ: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """x [tokens, K] to codes and scales, or with no `scale_ptr` to their BF16 product.

    Grid: (tokens,). A row fits in one block.
    """
    token = tl.program_id(0).to(tl.int64)
    offs_k = tl.arange(0, BLOCK)[None, :]
    x = tl.load(x_ptr + token * x_stride + offs_k, offs_k < K, 0.0).to(tl.float32)
    out, exponent = quant.quantize_fp8_tile(x, FNUZ, FP8_CASTS)
    scale = quant.ue8m0_to_fp32(exponent)
    if scale_ptr is None:
        out = quant.fp8_to_fp32(out, FP8_CASTS) * scale[:, None]
    else:
        # The weight's bytes, read as fnuz, are worth half as well.
        tl.store(scale_ptr + token + tl.arange(0, 1), 2 * scale if FNUZ else scale)
    tl.store(out_ptr + token * K + offs_k, out, offs_k < K)


@triton.jit
def _fnuz_kernel(w_ptr, out_ptr, BLOCK: tl.constexpr):
    """Copy a weight without 0x80, which is fnuz's NaN. Grid: (blocks of N * K,)."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, quant.without_negative_zero(tl.load(w_ptr + offs)))


@triton.jit
def _rescale_kernel(
    w_ptr,
    scale_ptr,
    out_ptr,
    out_scale_ptr,
    N,
    K,
    SCALE_BLOCK: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Copy a weight, with scales [steps of K, N]. Grid: (steps of K, blocks of N).

    Its smaller blocks' scales are powers of two, so only a value under 2**-14 of the largest
    in its row and step can change.
    """
    row = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.program_id(0) * GEMM_BLOCK
    offs = row[:, None] * K + k + tl.arange(0, GEMM_BLOCK)[None, :]
    scales = load_scales(scale_ptr, row[:, None], k, K, SCALE_BLOCK, GEMM_BLOCK)
    # Counted from their largest, the values stay clear of the quantizer's least scale.
    largest = tl.maximum(tl.max(scales, 1), _LEAST_NORMAL)
    w = quant.fp8_to_fp32(tl.load(w_ptr + offs), FP8_CASTS)
    w *= spread(scales * (1 / largest)[:, None], w)
    codes, exponents = quant.quantize_fp8_tile(w, False, FP8_CASTS)
    tl.store(out_ptr + offs, quant.without_negative_zero(codes))
    tl.store(out_scale_ptr + tl.program_id(0) * N + row, quant.ue8m0_to_fp32(exponents) * largest)


@triton.jit
def _store(out_ptr, x_scale_ptr, acc, offs_m, offs_n, M, N):
    acc *= tl.load(x_scale_ptr + offs_m, offs_m < M)
    tl.store(out_ptr + offs_m * N + offs_n, acc, offs_m < M)


@triton.jit(do_not_specialize=["M"])
def _fp8_linear_kernel(
    x_ptr,
    x_scale_ptr,
    w_ptr,
    w_scale_ptr,
    out_ptr,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    GROUP_M: tl.constexpr,
    CHIPLETS: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    SCALES_AHEAD: tl.constexpr,
):
    """FP8 x [M, K] by FP8 w [N, K] to out [M, N]. Grid: (blocks of M * FP8 blocks of N,).

    Each step's sum is scaled and added in float32, since Hopper's own FP8 sums keep only 14 bits.
    That takes a second accumulator, which the tile's two halves use in turn to save registers.
    """
    # Programs that run together cover GROUP_M blocks of M, so that they share operands in L2.
    group_size = GROUP_M * (N // GEMM_BLOCK)
    program = chiplets.reorder(tl.program_id(0), tl.num_programs(0), _CHIPLET_RUN, CHIPLETS)
    first_m, in_group = program // group_size * GROUP_M, program % group_size
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first_m, GROUP_M)
    block_m, block_n = first_m + in_group % height, in_group // height
    upper_m = block_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M // 2)[:, None]
    lower_m = upper_m + BLOCK_M // 2
    offs_n = block_n * GEMM_BLOCK + tl.arange(0, GEMM_BLOCK)[None, :]
    offs_k = tl.arange(0, GEMM_BLOCK)
    upper_ptrs = x_ptr + tl.minimum(upper_m, M - 1) * K + offs_k[None, :]
    lower_ptrs = x_ptr + tl.minimum(lower_m, M - 1) * K + offs_k[None, :]
    w_ptrs = w_ptr + offs_n.to(tl.int64) * K + offs_k[:, None]
    num_steps = K // GEMM_BLOCK
    if ROW_SCALES:
        w_scale_ptr, scale_stride = w_scale_ptr + offs_n, N
    else:
        w_scale_ptr, scale_stride = w_scale_ptr + block_n * num_steps, 1
    upper = tl.zeros((BLOCK_M // 2, GEMM_BLOCK), tl.float32)
    lower = tl.zeros((BLOCK_M // 2, GEMM_BLOCK), tl.float32)
    next_scale = tl.load(w_scale_ptr)
    for step in range(num_steps):
        next_step = tl.minimum(step + 1, num_steps - 1)
        scale, next_scale = next_scale, tl.load(w_scale_ptr + next_step * scale_stride)
        if not SCALES_AHEAD:
            scale = tl.load(w_scale_ptr + step * scale_stride)
        k = step * GEMM_BLOCK
        upper_x, w, lower_x = tl.load(upper_ptrs + k), tl.load(w_ptrs + k), tl.load(lower_ptrs + k)
        upper += tl.dot(upper_x, w) * scale
        lower += tl.dot(lower_x, w) * scale
    _store(out_ptr, x_scale_ptr, upper, upper_m, offs_n, M, N)
    _store(out_ptr, x_scale_ptr, lower, lower_m, offs_n, M, N)


def _quantize(gpu: Gpu, x: torch.Tensor, out: torch.Tensor, scales: torch.Tensor | None) -> None:
    m, k = x.shape
    block = next_power_of_2(k)
    _quantize_kernel[(m,)](
        x_ptr=x,
        x_stride=x.stride(0),
        out_ptr=out,
        scale_ptr=scales,
        K=k,
        FNUZ=gpu.fp8_gemm == "fnuz",
        FP8_CASTS=gpu.fp8_casts,
        BLOCK=block,
        num_warps=quant.warps_for_row(block),
    )


def rounded(gpu: Gpu, x: torch.Tensor) -> torch.Tensor:
    """The values that FP8 leaves of x, as BF16, for a GPU that cannot multiply FP8."""
    out = x.new_empty(x.shape)
    _quantize(gpu, x, out, None)
    return out


def _operand(gpu: Gpu, weight: Weight) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Codes that the matrix unit can read, and scales that hold for a whole step of K."""
    values, (n, k) = weight.values, weight.values.shape
    if weight.scale_block < dims.GEMM_BLOCK:
        values, block_n = torch.empty_like(values), _COPY_BLOCK // dims.GEMM_BLOCK
        scales = values.new_empty(k // dims.GEMM_BLOCK, n, dtype=torch.float32)
        _rescale_kernel[len(scales), n // block_n](
            w_ptr=weight.values,
            scale_ptr=weight.scales,
            out_ptr=values,
            out_scale_ptr=scales,
            N=n,
            K=k,
            SCALE_BLOCK=weight.scale_block,
            FP8_CASTS=gpu.fp8_casts,
            BLOCK_N=block_n,
        )
        return values, scales
    if gpu.fp8_gemm == "fnuz":
        values = torch.empty_like(values)
        _fnuz_kernel[(n * k // _COPY_BLOCK,)](weight.values, values, BLOCK=_COPY_BLOCK)
    return values, weight.scales


def multiply(gpu: Gpu, x: torch.Tensor, weight: Weight, swiglu_limit: float | None) -> torch.Tensor:
    """x [tokens, K] by an FP8 weight [N, K], to BF16."""
    assert gpu.fp8_gemm is not None
    m, (n, k) = x.shape[0], weight.values.shape
    codes, scales = x.new_empty(m, k, dtype=torch.uint8), x.new_empty(m, dtype=torch.float32)
    _quantize(gpu, x, codes, scales)
    values, weight_scales = _operand(gpu, weight)
    has_row_scales = weight.scale_block < dims.GEMM_BLOCK
    out, tile = x.new_empty(m, n), tiles.pick(gpu.tiles.linear_fp8, m)
    _fp8_linear_kernel[(cdiv(m, tile.block_m) * (n // dims.GEMM_BLOCK),)](
        x_ptr=codes.view(quant.FP8_TYPES[gpu.fp8_gemm]),
        x_scale_ptr=scales,
        w_ptr=values.view(quant.FP8_TYPES[gpu.fp8_gemm]),
        w_scale_ptr=weight_scales,
        out_ptr=out,
        M=m,
        N=n,
        K=k,
        BLOCK_M=tile.block_m,
        GROUP_M=_GROUP_M,
        CHIPLETS=gpu.chiplets,
        ROW_SCALES=has_row_scales,
        # A Radeon has no registers for two steps' rows of them.
        SCALES_AHEAD=not (has_row_scales and gpu.is_amd and not gpu.is_instinct),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return out if swiglu_limit is None else swiglu(out, swiglu_limit)
