"""Short and middling batches, whose time is that of reading the weights once.

Activations stay BF16, and FP8 weights are dequantized in registers. One launch serves several
weights that share an input, since a launch costs as much as reading several megabytes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, quant
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.linear.reference import Projection
from dsv4_kernels.ops.rms_norm import norm_row
from dsv4_kernels.swiglu import swiglu_tile
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.tl_dims import FP8_BLOCK

_SUM_BLOCK = 512  # Untuned.
_MIN_K_TO_SPLIT = 4096
"""On an H100, with a smaller K the launch that adds the splits costs more than they save."""


class _Job(NamedTuple):
    """One weight's share of a launch. Triton takes each None and constexpr as a constant."""

    w_ptr: torch.Tensor
    scale_ptr: torch.Tensor | None
    out_ptr: torch.Tensor
    partials_ptr: torch.Tensor | None
    """With split-K, float32 [splits, M, N]."""
    N: int
    group_n: int
    swiglu_limit: float | None
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    SLICES: tl.constexpr


class Norms(NamedTuple):
    """x has two parts to normalise. The first is the products' input, and the second is stored."""

    first_weight_ptr: torch.Tensor
    second_weight_ptr: torch.Tensor
    second_out_ptr: torch.Tensor
    second_size: int
    eps: float
    BLOCK: tl.constexpr
    """It holds either part."""


@triton.jit
def _inverse_rms(x_ptr, x_stride, offs_m, M, K, norms):
    """[BLOCK_M], of the first K channels."""
    offs_k = tl.arange(0, norms.BLOCK)[None, :]
    mask = (offs_m[:, None] < M) & (offs_k < K)
    x = tl.load(x_ptr + offs_m[:, None] * x_stride + offs_k, mask, 0.0).to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) / K + norms.eps)


@triton.jit
def _finish(job, y, offs_m, start_n, M):
    """Store whole sums y [tokens, columns]. With a SwiGLU, gate and up columns alternate."""
    N = job.N
    if job.swiglu_limit is not None:
        y = swiglu_tile(y, job.swiglu_limit)
        start_n, N = start_n // 2, N // 2
    offs_n = start_n + tl.arange(0, y.shape[1])[None, :]
    tl.store(job.out_ptr + offs_m * N + offs_n, y, (offs_m < M) & (offs_n < N))


@triton.jit
def _run_job(
    job,
    block,
    x_ptr,
    x_stride,
    norms,
    M,
    K,
    FP8_CASTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """One tile of w @ x.T, since matrix units want a long first operand and tokens are few.

    A tile of few rows gives many programs, but would leave warps idle. So each step stacks SLICES
    neighbouring slices of K: w's as rows, and x's as columns. Only the diagonal blocks are kept.
    """
    BLOCK_N: tl.constexpr = job.BLOCK_N
    BLOCK_K: tl.constexpr = job.BLOCK_K
    SLICES: tl.constexpr = job.SLICES
    start_m, start_n = tl.program_id(0).to(tl.int64) * BLOCK_M, block * BLOCK_N
    offs_m, offs_k = start_m + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    row = tl.arange(0, SLICES * BLOCK_N)[:, None]
    column = tl.arange(0, SLICES * BLOCK_M)[None, :]
    w_row, w_start = (start_n + row % BLOCK_N) % job.N, row // BLOCK_N * BLOCK_K
    if job.swiglu_limit is not None:
        # Read gate and up rows in turn, so that each pair ends up in one tile.
        w_row = w_row % 2 * (job.N // 2) + w_row // 2
    w_ptrs = job.w_ptr + w_row.to(tl.int64) * K + w_start + offs_k[None, :]
    token, channel = start_m + column % BLOCK_M, column // BLOCK_M * BLOCK_K + offs_k[:, None]
    x_ptrs = x_ptr + start_n // job.group_n * K + token * x_stride + channel
    if norms is not None:
        inverse_rms = _inverse_rms(x_ptr, x_stride, offs_m, M, K, norms)
        inverse_rms = tl.broadcast_to(inverse_rms[None, :], (SLICES, BLOCK_M))
        inverse_rms = tl.reshape(inverse_rms, (1, SLICES * BLOCK_M))

    acc = tl.zeros((SLICES * BLOCK_N, SLICES * BLOCK_M), tl.float32)
    split, num_steps = tl.program_id(2), K // (SLICES * BLOCK_K) // tl.num_programs(2)
    # Triton 3.6 and 3.8 prefetch only a dot's operands, unless the loop itself names its stages.
    for step in tl.range(split * num_steps, (split + 1) * num_steps, num_stages=NUM_STAGES):
        k = step * (SLICES * BLOCK_K)
        w = tl.load(w_ptrs + k)
        x = tl.load(x_ptrs + k, token < M, 0.0)
        if norms is not None:
            norm_weight = tl.load(norms.first_weight_ptr + channel + k).to(tl.float32)
            x = (x.to(tl.float32) * inverse_rms * norm_weight).to(tl.bfloat16)
        if job.scale_ptr is None:
            acc = tl.dot(w, x, acc)
        else:
            offs_scale = w_row // FP8_BLOCK * (K // FP8_BLOCK) + (w_start + k) // FP8_BLOCK
            w = quant.truncate_to_bf16(quant.fp8_to_fp32(w, FP8_CASTS))
            acc += tl.dot(w, x) * tl.load(job.scale_ptr + offs_scale)
    if SLICES > 1:
        acc = tl.where(row // BLOCK_N == column // BLOCK_M, acc, 0.0)
        acc = tl.sum(tl.reshape(acc, (SLICES * BLOCK_N, SLICES, BLOCK_M)), 1)
        acc = tl.sum(tl.reshape(acc, (SLICES, BLOCK_N, BLOCK_M)), 0)

    if job.partials_ptr is None:
        _finish(job, tl.trans(acc), offs_m[:, None], start_n, M)
    else:
        offs_n = start_n + tl.arange(0, BLOCK_N)[:, None]
        partials_ptrs = job.partials_ptr + (split * M + offs_m[None, :]) * job.N + offs_n
        tl.store(partials_ptrs, acc, (offs_m[None, :] < M) & (offs_n < job.N))


@triton.jit(do_not_specialize=["M"])
def _linear_kernel(
    x_ptr,
    x_stride,
    norms,
    jobs,
    M,
    K,
    NUM_JOBS: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """x [M, groups * K] by each job's w [N, K]. Grid: (blocks of M, of every N, splits of K).

    The jobs' blocks of N follow one another. With `norms`, a last BLOCK_M take x's second part.
    """
    block = tl.program_id(1)
    for i in tl.static_range(NUM_JOBS):
        num_blocks = tl.cdiv(jobs[i].N, jobs[i].BLOCK_N)
        if (block >= 0) & (block < num_blocks):
            _run_job(jobs[i], block, x_ptr, x_stride, norms, M, K, FP8_CASTS, BLOCK_M, NUM_STAGES)
        block -= num_blocks
    if norms is not None:
        token = tl.program_id(0).to(tl.int64) * BLOCK_M + block
        if (block >= 0) & (token < M):
            norm_row(
                x_ptr + token * x_stride + K,
                norms.second_weight_ptr,
                norms.second_out_ptr + token * norms.second_size,
                norms.second_size,
                norms.eps,
                norms.BLOCK,
            )


@triton.jit(do_not_specialize=["M"])
def _sum_kernel(jobs, M, NUM_JOBS: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK: tl.constexpr):
    """Add each job's partial sums in a fixed order. Grid: (M, blocks of every N)."""
    token, block = tl.program_id(0), tl.program_id(1)
    for i in tl.static_range(NUM_JOBS):
        num_blocks = tl.cdiv(jobs[i].N, BLOCK)
        if (block >= 0) & (block < num_blocks):
            offs_n = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            acc = tl.zeros((1, BLOCK), tl.float32)
            for split in tl.static_range(SPLIT_K):
                row_ptr = jobs[i].partials_ptr + (split * M + token) * jobs[i].N
                acc += tl.load(row_ptr + offs_n, offs_n < jobs[i].N, 0.0)
            _finish(jobs[i], acc, token, block * BLOCK, M)
        block -= num_blocks


def _job(
    x: torch.Tensor, projection: Projection, tile: LinearTile, groups: int, split_k: int
) -> _Job:
    weight, swiglu_limit, out_dtype = projection
    m, (n, k) = x.shape[0], weight.values.shape
    return _Job(
        w_ptr=weight.values,
        scale_ptr=weight.scales,
        out_ptr=x.new_empty(m, n if swiglu_limit is None else n // 2, dtype=out_dtype),
        partials_ptr=None if split_k == 1 else x.new_empty(split_k, m, n, dtype=torch.float32),
        N=n,
        group_n=n // groups,
        swiglu_limit=swiglu_limit,
        BLOCK_N=tl.constexpr(tile.block_n),
        BLOCK_K=tl.constexpr(dims.FP8_BLOCK),
        SLICES=tl.constexpr(math.gcd(tile.warp_split_k, k // dims.FP8_BLOCK // split_k)),
    )


def multiply(
    gpu: Gpu,
    tile: LinearTile,
    x: torch.Tensor,
    projections: Sequence[Projection],
    groups: int = 1,
    norms: Norms | None = None,
) -> tuple[torch.Tensor, ...]:
    """One launch, and with split-K a second that adds the splits."""
    m, k = x.shape[0], projections[0].weight.values.shape[1]
    can_split = norms is None and k >= _MIN_K_TO_SPLIT
    split_k = math.gcd(tile.split_k, k // dims.FP8_BLOCK) if can_split else 1
    jobs = tuple(_job(x, projection, tile, groups, split_k) for projection in projections)
    num_blocks = sum(cdiv(job.N, job.BLOCK_N.value) for job in jobs)
    if norms is not None:
        num_blocks += tile.block_m
    _linear_kernel[cdiv(m, tile.block_m), num_blocks, split_k](
        x_ptr=x,
        x_stride=x.stride(0),
        norms=norms,
        jobs=jobs,
        M=m,
        K=k,
        NUM_JOBS=len(jobs),
        FP8_CASTS=gpu.fp8_casts,
        BLOCK_M=tile.block_m,
        NUM_STAGES=tile.num_stages,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    if split_k > 1:
        grid = (m, sum(cdiv(job.N, _SUM_BLOCK) for job in jobs))
        _sum_kernel[grid](jobs, M=m, NUM_JOBS=len(jobs), SPLIT_K=split_k, BLOCK=_SUM_BLOCK)
    return tuple(job.out_ptr for job in jobs)
