"""The GEMM x @ weight.T for block-FP8 and BF16 weights, with `wo_a`'s groups and a fused SwiGLU.

Activations stay BF16: FP8 weights are dequantized in registers, so nothing is quantized
on the way in, and a decode step reads each weight byte once.
"""

import math

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant, tiles
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.swiglu import swiglu, swiglu_reference, swiglu_tile
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.tl_dims import FP8_BLOCK
from dsv4_kernels.weights import Weight

_SUM_BLOCK = 512  # Untuned, as is the next.
_DEQUANTIZE_BLOCK_N = 64
_MIN_K_TO_SPLIT = 4096
"""On an H100, with a smaller K the launch that adds the splits costs more than they save."""


def linear_reference(
    x: torch.Tensor,
    weight: Weight,
    groups: int = 1,
    swiglu_limit: float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """x [tokens, groups * K] by weight [N, K]. Multiply in float32, and round once.

    With `groups`, each slice of x's columns meets its own slice of the weight's rows.
    With `swiglu_limit`, the rows are a gate and then an up projection, and the result has N / 2.
    """
    matrix = weight.dequantize().unflatten(0, (groups, -1))
    y = torch.einsum("tgk,gnk->tgn", x.float().unflatten(1, (groups, -1)), matrix).flatten(1)
    return (y if swiglu_limit is None else swiglu_reference(y, swiglu_limit)).to(out_dtype)


@triton.jit(do_not_specialize=["M"])
def _linear_kernel(
    x_ptr,
    x_stride,
    w_ptr,
    scale_ptr,
    out_ptr,
    M,
    N,
    K,
    group_n,
    swiglu_limit,
    IS_FP8: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARP_SPLIT_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """x [M, groups * K] by w [N, K] to out [splits, M, N]. Grid: (blocks of M, of N, splits of K).

    It computes w @ x.T, since matrix units want a long first operand and decode has few tokens.
    Each step takes one FP8 block of K. With WARP_SPLIT_K it takes that many side by side, in a
    batched dot, so that a tile of 16 rows still keeps every warp busy.
    """
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    start_n = tl.program_id(1) * BLOCK_N
    offs_n = (start_n + tl.arange(0, BLOCK_N)) % N
    if swiglu_limit is not None:
        # Read gate and up rows in turn, so that each pair ends up in one tile.
        offs_n = offs_n % 2 * (N // 2) + offs_n // 2
    offs_k = tl.arange(0, FP8_BLOCK)
    w_ptrs = w_ptr + offs_n[:, None].to(tl.int64) * K + offs_k[None, :]
    x_ptrs = x_ptr + start_n // group_n * K + offs_m[None, :] * x_stride + offs_k[:, None]
    x_mask = offs_m[None, :] < M
    offs_scale = offs_n[:, None] // FP8_BLOCK * (K // FP8_BLOCK)
    if WARP_SPLIT_K > 1:
        k_slice = tl.arange(0, WARP_SPLIT_K)[:, None, None]
        w_ptrs = w_ptrs[None, :, :] + k_slice * FP8_BLOCK
        x_ptrs = x_ptrs[None, :, :] + k_slice * FP8_BLOCK
        offs_scale = offs_scale[None, :, :] + k_slice
        x_mask = x_mask[None, :, :]
        acc = tl.zeros((WARP_SPLIT_K, BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    split, k_blocks = tl.program_id(2), K // FP8_BLOCK // tl.num_programs(2)
    # Triton 3.6 and 3.8 prefetch only a dot's operands, unless the loop itself names its stages.
    for k in tl.range(
        split * k_blocks, (split + 1) * k_blocks, WARP_SPLIT_K, num_stages=NUM_STAGES
    ):
        w = tl.load(w_ptrs + k * FP8_BLOCK)
        x = tl.load(x_ptrs + k * FP8_BLOCK, x_mask, 0.0)
        if IS_FP8:
            w = quant.truncate_to_bf16(quant.fp8_to_fp32(w, FP8_CASTS))
            acc += tl.dot(w, x) * tl.load(scale_ptr + offs_scale + k)
        else:
            acc = tl.dot(w, x, acc)
    if WARP_SPLIT_K > 1:
        acc = tl.sum(acc, 0)
    y = tl.trans(acc)
    if swiglu_limit is not None:
        y = swiglu_tile(y, swiglu_limit)
        start_n, N = start_n // 2, N // 2
    column = start_n + tl.arange(0, y.shape[1])[None, :]
    out_mask = (offs_m[:, None] < M) & (column < N)
    tl.store(out_ptr + (split * M + offs_m[:, None]) * N + column, y, out_mask)


@triton.jit(do_not_specialize=["M"])
def _sum_kernel(partials_ptr, out_ptr, M, N, SPLIT_K: tl.constexpr, BLOCK: tl.constexpr):
    """partials [SPLIT_K, M, N] to out [M, N], in a fixed order. Grid: (blocks of M * N,)."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    size = M * N
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(partials_ptr + split * size + offs, offs < size)
    tl.store(out_ptr + offs, acc, offs < size)


@triton.jit
def _dequantize_kernel(
    w_ptr, scale_ptr, out_ptr, K, FP8_CASTS: tl.constexpr, BLOCK_N: tl.constexpr
):
    """FP8 w [N, K] to BF16. Grid: (FP8 blocks of K, blocks of N). A program has one scale."""
    start_n = tl.program_id(1).to(tl.int64) * BLOCK_N
    offs_k = tl.program_id(0) * FP8_BLOCK + tl.arange(0, FP8_BLOCK)
    offs = (start_n + tl.arange(0, BLOCK_N))[:, None] * K + offs_k[None, :]
    scale = tl.load(scale_ptr + start_n // FP8_BLOCK * (K // FP8_BLOCK) + tl.program_id(0))
    tl.store(out_ptr + offs, quant.fp8_to_fp32(tl.load(w_ptr + offs), FP8_CASTS) * scale)


def _through_blas(
    gpu: Gpu, x: torch.Tensor, weight: Weight, groups: int, out_dtype: torch.dtype
) -> torch.Tensor:
    """Long batches hide the cost of dequantizing, and each vendor tunes BF16 for its own GPUs."""
    matrix, (n, k) = weight.values, weight.values.shape
    if weight.format == "fp8":
        matrix = x.new_empty(n, k)
        _dequantize_kernel[k // dims.FP8_BLOCK, n // _DEQUANTIZE_BLOCK_N](
            weight.values,
            weight.scales,
            matrix,
            K=k,
            FP8_CASTS=gpu.fp8_casts,
            BLOCK_N=_DEQUANTIZE_BLOCK_N,
        )
    if groups == 1:
        return x @ matrix.T if out_dtype == x.dtype else torch.mm(x, matrix.T, out_dtype=out_dtype)
    out = x.new_empty(len(x), groups, n // groups)
    by_group = x.unflatten(1, (groups, k)).transpose(0, 1)
    torch.bmm(by_group, matrix.view(groups, -1, k).mT, out=out.transpose(0, 1))
    return out.flatten(1).to(out_dtype)


def _table(gpu: Gpu, weight: Weight) -> tiles.Table[LinearTile | None]:
    n = weight.values.shape[0]
    if weight.format == "bf16":
        return gpu.tiles.linear_bf16_thin if n <= 512 else gpu.tiles.linear_bf16
    if n <= 2048:
        return gpu.tiles.linear_narrow
    if n <= 4096:
        return gpu.tiles.linear_medium
    return gpu.tiles.linear_wide if n <= 8192 else gpu.tiles.linear_widest


def linear_triton(
    gpu: Gpu,
    x: torch.Tensor,
    weight: Weight,
    groups: int = 1,
    swiglu_limit: float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """BF16 x [tokens, groups * K], whose rows may be strided, by a contiguous weight [N, K].

    A short batch is one launch, a middling one adds split-K, and a long one goes to BLAS.
    """
    m, (n, k) = len(x), weight.values.shape
    checks.shaped("x", x, torch.bfloat16, None, groups * k)
    checks.contiguous_rows(x=x)
    checks.contiguous(weight=weight.values, scales=weight.scales)
    if weight.format == "fp4":
        raise ValueError("only the experts take FP4 weights")
    needs_whole_blocks = groups > 1 or weight.format == "fp8"
    if k % dims.FP8_BLOCK or (needs_whole_blocks and n % (groups * dims.FP8_BLOCK)):
        raise ValueError(f"widths must be multiples of 128: {groups} of [{n}, {k}]")
    tile = tiles.pick(_table(gpu, weight), m)
    if tile is None:
        y = _through_blas(gpu, x, weight, groups, out_dtype)
        return y if swiglu_limit is None else swiglu(y, swiglu_limit)

    k_blocks = k // dims.FP8_BLOCK
    # The SwiGLU needs whole sums, so it rules split-K out.
    can_split = swiglu_limit is None and k >= _MIN_K_TO_SPLIT
    split_k = math.gcd(tile.split_k, k_blocks) if can_split else 1
    out = x.new_empty(m, n if swiglu_limit is None else n // 2, dtype=out_dtype)
    partials = out if split_k == 1 else out.new_empty(split_k, m, n, dtype=torch.float32)
    _linear_kernel[cdiv(m, tile.block_m), cdiv(n, tile.block_n), split_k](
        x_ptr=x,
        x_stride=x.stride(0),
        w_ptr=weight.values,
        scale_ptr=weight.scales,
        out_ptr=partials,
        M=m,
        N=n,
        K=k,
        group_n=n // groups,
        swiglu_limit=swiglu_limit,
        IS_FP8=weight.format == "fp8",
        FP8_CASTS=gpu.fp8_casts,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        WARP_SPLIT_K=math.gcd(tile.warp_split_k, k_blocks // split_k),
        NUM_STAGES=tile.num_stages,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    if split_k > 1:
        grid = (cdiv(m * n, _SUM_BLOCK),)
        _sum_kernel[grid](partials, out, M=m, N=n, SPLIT_K=split_k, BLOCK=_SUM_BLOCK)
    return out
