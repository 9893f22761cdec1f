"""Short and middling batches, whose time is that of reading the weights once.

Activations stay BF16, and FP8 weights are dequantized in registers. One launch serves several
weights that share an input, since a launch costs as much as reading several megabytes.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import quant
from dsv4_kernels.dims import cdiv, next_power_of_2
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.linear.reference import Projection
from dsv4_kernels.ops.linear.scales import load_scales, spread
from dsv4_kernels.ops.rms_norm import norm_row, rms_norm_triton, store_normed
from dsv4_kernels.swiglu import swiglu_tile
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.weights import Weight

_SUM_BLOCK = 512  # Untuned.


class _Job(NamedTuple):
    """One weight's share of a launch. Triton takes each None as a constant."""

    w_ptr: torch.Tensor
    scale_ptr: torch.Tensor | None
    out_ptr: torch.Tensor
    partials_ptr: torch.Tensor | None
    """With split-K, float32 [splits, M, N]."""
    N: int
    group_n: int
    swiglu_limit: float | None
    SCALE_BLOCK: tl.constexpr


class _Constants(NamedTuple):
    """A `LinearTile`, as the kernel takes it."""

    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    SLICES: tl.constexpr
    DIAGONAL: tl.constexpr
    NUM_STAGES: tl.constexpr
    UNROLL: tl.constexpr
    SCALES_FIRST: tl.constexpr
    IS_AMD: tl.constexpr
    FP8_CASTS: tl.constexpr
    FNUZ_CASTS: tl.constexpr
    CACHE: tl.constexpr


class Norms(NamedTuple):
    """A row has two parts to normalise. The second is stored apart from the first."""

    first_weight_ptr: torch.Tensor
    second_weight_ptr: torch.Tensor
    second_out_ptr: torch.Tensor
    second_size: int
    eps: float
    BLOCK: tl.constexpr
    """It holds either part."""

    @classmethod
    def of(cls, x: torch.Tensor, weights: tuple[torch.Tensor, torch.Tensor], eps: float) -> "Norms":
        """With room for the second part of x's tokens."""
        sizes = [len(weight) for weight in weights]
        second, block = x.new_empty(len(x), sizes[1]), next_power_of_2(max(sizes))
        return cls(*weights, second, sizes[1], eps, constant(block))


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
def _offsets(tile):
    """One step's offsets: w's row, slice and channel, and x's token, slice and channel.

    A tile of few rows gives many programs, but would leave warps idle. So a step takes SLICES
    neighbouring slices of K. They are the batch of a 3-D dot, or with DIAGONAL they are stacked as
    w's rows and x's columns, and only the diagonal blocks of the 2-D dot count.
    """
    offs_k = tl.arange(0, tile.BLOCK_K)
    if tile.DIAGONAL or tile.SLICES == 1:
        row = tl.arange(0, tile.SLICES * tile.BLOCK_N)[:, None]
        column = tl.arange(0, tile.SLICES * tile.BLOCK_M)[None, :]
        of_w = row % tile.BLOCK_N, row // tile.BLOCK_N, offs_k[None, :]
        of_x = column % tile.BLOCK_M, column // tile.BLOCK_M, offs_k[:, None]
    else:
        k_slice = tl.arange(0, tile.SLICES)[:, None, None]
        of_w = tl.arange(0, tile.BLOCK_N)[None, :, None], k_slice, offs_k[None, None, :]
        of_x = tl.arange(0, tile.BLOCK_M)[None, None, :], k_slice, offs_k[None, :, None]
    return of_w, of_x


@triton.jit
def multiply_tile(job, tile, start_n, x_ptr, x_stride, norms, M, K):
    """[BLOCK_N, BLOCK_M] of w @ x.T: matrix units want a long first operand, and tokens are few.

    The grid's first axis chooses the tokens, and its last the part of K.
    """
    BLOCK_M: tl.constexpr = tile.BLOCK_M
    BLOCK_N: tl.constexpr = tile.BLOCK_N
    BLOCK_K: tl.constexpr = tile.BLOCK_K
    SLICES: tl.constexpr = tile.SLICES
    start_m = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)
    of_w, of_x = _offsets(tile)
    row, w_slice, w_channel = of_w
    token, x_slice, x_channel = of_x
    row, token = (start_n + row) % job.N, start_m + token
    if job.swiglu_limit is not None:
        # Read gate and up rows in turn, so that each pair ends up in one tile.
        row = row % 2 * (job.N // 2) + row // 2
    row_ptrs = job.w_ptr + row.to(tl.int64) * K + w_slice * BLOCK_K
    w_ptrs = row_ptrs + w_channel
    x_channel += x_slice * BLOCK_K
    x_ptrs = x_ptr + start_n // job.group_n * K + token * x_stride + x_channel
    acc = tl.zeros((row + w_slice + token).shape, tl.float32)
    if norms is not None:
        inverse_rms = _inverse_rms(x_ptr, x_stride, offs_m, M, K, norms)[None, :]
        if len(acc.shape) == 2:
            inverse_rms = tl.broadcast_to(inverse_rms, (SLICES, BLOCK_M)).reshape(token.shape)

    split, num_splits, num_steps = tl.program_id(2), tl.num_programs(2), K // (SLICES * BLOCK_K)
    first, end = split * num_steps // num_splits, (split + 1) * num_steps // num_splits
    # Triton 3.6 and 3.8 prefetch only a dot's operands, unless the loop itself names its stages.
    for step in tl.range(first, end, num_stages=tile.NUM_STAGES, loop_unroll_factor=tile.UNROLL):
        k = step * (SLICES * BLOCK_K)
        if tile.FNUZ_CASTS and job.scale_ptr is not None:
            w = quant.words_as_fnuz(quant.load_words(row_ptrs + k, BLOCK_K, tile.CACHE))
        else:
            w = tl.load(w_ptrs + k, cache_modifier=tile.CACHE)
        x = tl.load(x_ptrs + k, token < M, 0.0)
        if norms is not None:
            norm_weight = tl.load(norms.first_weight_ptr + x_channel + k).to(tl.float32)
            x = (x.to(tl.float32) * inverse_rms * norm_weight).to(tl.bfloat16)
            # Without this select, Triton normalises in the dot's layout, and every wave repeats it.
            x = tl.where(token < M, x, tl.zeros_like(x))
        if job.scale_ptr is None:
            acc = tl.dot(w, x, acc)
        else:
            first_k = w_slice * BLOCK_K + k
            scale = load_scales(
                job.scale_ptr, row, first_k, K, job.SCALE_BLOCK, BLOCK_K, tile.IS_AMD
            )
            if tile.FNUZ_CASTS:
                w, scale = w.to(tl.float32), 2 * scale
            else:
                w = quant.fp8_to_fp32(w, tile.FP8_CASTS)
            if job.SCALE_BLOCK < BLOCK_K:
                # Such scales are powers of two, so BF16 holds the products whole.
                acc = tl.dot(quant.truncate_to_bf16(w * spread(scale, w)), x, acc)
            elif tile.SCALES_FIRST:
                acc = tl.dot((w * scale).to(tl.bfloat16), x, acc)
            else:
                acc += tl.dot(quant.truncate_to_bf16(w), x) * scale
    if SLICES > 1:
        if tile.DIAGONAL:
            acc = tl.where(w_slice == x_slice, acc, 0.0).reshape(SLICES * BLOCK_N, SLICES, BLOCK_M)
            acc = tl.sum(acc, 1).reshape(SLICES, BLOCK_N, BLOCK_M)
        acc = tl.sum(acc, 0)
    return acc


@triton.jit
def _run_job(job, tile, block, x_ptr, x_stride, norms, M, K):
    start_n, split = block * tile.BLOCK_N, tl.program_id(2)
    offs_m = tl.program_id(0).to(tl.int64) * tile.BLOCK_M + tl.arange(0, tile.BLOCK_M)
    acc = multiply_tile(job, tile, start_n, x_ptr, x_stride, norms, M, K)
    if job.partials_ptr is None:
        _finish(job, tl.trans(acc), offs_m[:, None], start_n, M)
    else:
        offs_n = start_n + tl.arange(0, tile.BLOCK_N)[:, None]
        partials_ptrs = job.partials_ptr + (split * M + offs_m[None, :]) * job.N + offs_n
        tl.store(partials_ptrs, acc, (offs_m[None, :] < M) & (offs_n < job.N))


@triton.jit(do_not_specialize=["M"])
def _linear_kernel(x_ptr, x_stride, norms, jobs, tile, M, K, NUM_JOBS: tl.constexpr):
    """x [M, groups * K] by each job's w [N, K]. Grid: (blocks of M, of every N, splits of K).

    The jobs' blocks of N follow one another. With `norms`, a last BLOCK_M take x's second part.
    """
    block = tl.program_id(1)
    for i in tl.static_range(NUM_JOBS):
        num_blocks = tl.cdiv(jobs[i].N, tile.BLOCK_N)
        if (block >= 0) & (block < num_blocks):
            _run_job(jobs[i], tile, block, x_ptr, x_stride, norms, M, K)
        block -= num_blocks
    if norms is not None:
        token = tl.program_id(0).to(tl.int64) * tile.BLOCK_M + block
        if (block >= 0) & (token < M):
            norm_row(
                x_ptr + token * x_stride + K,
                norms.second_weight_ptr,
                norms.second_out_ptr + token * norms.second_size,
                norms.second_size,
                norms.eps,
                norms.BLOCK,
            )


@triton.jit
def _sum_splits(job, offs_n, stop, M, num_splits, MAX_SPLITS: tl.constexpr):
    """Of this program's token, in a fixed order. Columns from `stop` on are zeros."""
    acc = tl.zeros(offs_n.shape, tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        row_ptr = job.partials_ptr + (split * M + tl.program_id(0)) * job.N
        acc += tl.load(row_ptr + offs_n, (offs_n < stop) & (split < num_splits), 0.0)
    return acc


@triton.jit(do_not_specialize=["M", "num_splits"])
def _sum_kernel(
    jobs,
    norms,
    M,
    num_splits,
    NUM_JOBS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add each job's partial sums. Grid: (M, blocks of every N).

    With `norms`, the first job's blocks are its two parts, which are normalised too.
    """
    token, block = tl.program_id(0), tl.program_id(1)
    if norms is not None:
        size, column = jobs[0].N - norms.second_size, tl.arange(0, norms.BLOCK)
        if block == 0:
            y = _sum_splits(jobs[0], column, size, M, num_splits, MAX_SPLITS)
            out_ptr = jobs[0].out_ptr + token * size
            store_normed(y.to(tl.bfloat16), norms.first_weight_ptr, out_ptr, size, norms.eps)
        elif block == 1:
            y = _sum_splits(jobs[0], size + column, jobs[0].N, M, num_splits, MAX_SPLITS)
            out_ptr = norms.second_out_ptr + token * norms.second_size
            store_normed(
                y.to(tl.bfloat16), norms.second_weight_ptr, out_ptr, norms.second_size, norms.eps
            )
        block -= 2
    for i in tl.static_range(0 if norms is None else 1, NUM_JOBS):
        num_blocks = tl.cdiv(jobs[i].N, BLOCK)
        if (block >= 0) & (block < num_blocks):
            offs_n = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            acc = _sum_splits(jobs[i], offs_n, jobs[i].N, M, num_splits, MAX_SPLITS)
            _finish(jobs[i], acc, token, block * BLOCK, M)
        block -= num_blocks


def _num_splits(gpu: Gpu, tile: LinearTile, m: int, k: int, num_blocks: int) -> int:
    """As many as the GPU runs at once: one more would double some compute units' work.

    They change only where m passes a power of two.
    """
    if k < tile.min_k_to_split:
        return 1
    programs = next_power_of_2(cdiv(m, tile.block_m)) * num_blocks
    most = min(tile.split_k, k // (tile.warp_split_k * tile.block_k))
    return max(1, min(most, gpu.compute_units * (tile.programs_per_cu or 1) // max(programs, 1)))


@functools.cache
def _fitted(tile: LinearTile, k: int) -> LinearTile:
    """With slices that divide K.

    A diagonal dot keeps the 16 rows and columns of a matrix unit.
    """
    slices = math.gcd(tile.warp_split_k, k // tile.block_k)
    if not tile.diagonal:
        return dataclasses.replace(tile, warp_split_k=slices)
    block_m, block_n = tile.block_m * tile.warp_split_k // slices, max(tile.block_n, 16 // slices)
    return dataclasses.replace(tile, warp_split_k=slices, block_m=block_m, block_n=block_n)


@functools.cache
def _constants(tile: LinearTile, is_amd: bool, fp8_casts: bool, fnuz_casts: bool) -> _Constants:
    return _Constants(
        BLOCK_M=constant(tile.block_m),
        BLOCK_N=constant(tile.block_n),
        BLOCK_K=constant(tile.block_k),
        SLICES=constant(tile.warp_split_k),
        DIAGONAL=constant(tile.diagonal),
        NUM_STAGES=constant(tile.num_stages),
        UNROLL=constant(tile.unroll if tile.unroll > 1 else None),
        SCALES_FIRST=constant(tile.scales_first),
        IS_AMD=constant(is_amd),
        FP8_CASTS=constant(fp8_casts),
        FNUZ_CASTS=constant(fnuz_casts and tile.fnuz_casts),
        CACHE=constant(tile.cache_modifier),
    )


def _job(x: torch.Tensor, projection: Projection, groups: int, num_splits: int) -> _Job:
    weight, swiglu_limit, out_dtype = projection
    m, n = x.shape[0], weight.values.shape[0]
    partials = None if num_splits == 1 else x.new_empty(num_splits, m, n, dtype=torch.float32)
    return _Job(
        w_ptr=weight.values,
        scale_ptr=weight.scales,
        out_ptr=x.new_empty(m, n if swiglu_limit is None else n // 2, dtype=out_dtype),
        partials_ptr=partials,
        N=n,
        group_n=n // groups,
        swiglu_limit=swiglu_limit,
        SCALE_BLOCK=constant(weight.scale_block),
    )


class Unsplit(NamedTuple):
    """What another kernel needs to call `multiply_tile` for one weight."""

    job: _Job
    constants: _Constants
    grid: tuple[int, int]


def unsplit(gpu: Gpu, tile: LinearTile, x: torch.Tensor, weight: Weight) -> Unsplit | None:
    """None if this GEMM is better off with split-K."""
    m, (n, k) = len(x), weight.values.shape
    tile = _fitted(tile, k)
    if _num_splits(gpu, tile, m, k, num_blocks := cdiv(n, tile.block_n)) > 1:
        return None
    job, constants = (
        _job(x, Projection(weight), 1, 1),
        _constants(tile, gpu.is_amd, gpu.fp8_casts, gpu.fnuz_casts),
    )
    return Unsplit(job, constants, (cdiv(m, tile.block_m), num_blocks))


def _launch(
    gpu: Gpu,
    tile: LinearTile,
    x: torch.Tensor,
    projections: Sequence[Projection],
    groups: int,
    norms: Norms | None,
) -> tuple[_Job, ...]:
    weights = [projection.weight for projection in projections]
    m, k = x.shape[0], weights[0].values.shape[1]
    tile = _fitted(tile, k)
    num_blocks = sum(cdiv(w.values.shape[0], tile.block_n) for w in weights)
    if norms is None:
        num_splits = _num_splits(gpu, tile, m, k, num_blocks)
    else:
        num_splits, num_blocks = 1, num_blocks + tile.block_m
    jobs = tuple(_job(x, projection, groups, num_splits) for projection in projections)
    _linear_kernel[cdiv(m, tile.block_m), num_blocks, num_splits](
        x_ptr=x,
        x_stride=x.stride(0),
        norms=norms,
        jobs=jobs,
        tile=_constants(tile, gpu.is_amd, gpu.fp8_casts, gpu.fnuz_casts),
        M=m,
        K=k,
        NUM_JOBS=len(jobs),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return jobs


def _add_splits(tile: LinearTile, jobs: tuple[_Job, ...], norms: Norms | None = None) -> None:
    assert jobs[0].partials_ptr is not None
    num_splits, m, _ = jobs[0].partials_ptr.shape
    blocks = [cdiv(job.N, _SUM_BLOCK) for job in jobs]
    _sum_kernel[m, sum(blocks) if norms is None else 2 + sum(blocks[1:])](
        jobs, norms, m, num_splits, NUM_JOBS=len(jobs), MAX_SPLITS=tile.split_k, BLOCK=_SUM_BLOCK
    )


def multiply(
    gpu: Gpu,
    tile: LinearTile,
    x: torch.Tensor,
    projections: Sequence[Projection],
    groups: int = 1,
    norms: Norms | None = None,
) -> tuple[torch.Tensor, ...]:
    """One launch, and with split-K a second that adds the splits. `norms` are those of x."""
    jobs = _launch(gpu, tile, x, projections, groups, norms)
    if jobs[0].partials_ptr is not None:
        _add_splits(tile, jobs)
    return tuple(job.out_ptr for job in jobs)


def multiply_and_norm(
    gpu: Gpu,
    tile: LinearTile,
    x: torch.Tensor,
    projections: Sequence[Projection],
    weights: tuple[torch.Tensor, torch.Tensor],
    eps: float,
) -> tuple[torch.Tensor, ...]:
    """Two launches. The second normalises the first result's parts, and adds any splits."""
    head, *others = _launch(gpu, tile, x, projections, 1, None)
    results = [job.out_ptr for job in others]
    if head.partials_ptr is None:
        return *rms_norm_triton(gpu, head.out_ptr, weights, eps), *results
    first, norms = x.new_empty(len(x), len(weights[0])), Norms.of(x, weights, eps)
    _add_splits(tile, (head._replace(out_ptr=first), *others), norms)
    return first, norms.second_out_ptr, *results
