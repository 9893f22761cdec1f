"""The experts' two GEMMs, over rows that are sorted by expert.

How many rows each expert has is known only on the GPU. So the grid is a guess, and its programs
take the entries of the tile list in turn.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.experts import gemm_step, row_tiles, staging
from dsv4_kernels.ops.experts.convert import fp4_to_fp8
from dsv4_kernels.ops.experts.plan import Plan
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.ops.experts.round_hidden import round_hidden
from dsv4_kernels.ops.experts.row_tiles import SortedRows
from dsv4_kernels.swiglu import swiglu_tile
from dsv4_kernels.weights import Weight


class _Hidden(NamedTuple):
    """The first GEMM's output [sorted rows, N], with its `Staging` for the second."""

    ptr: torch.Tensor
    PLANE_SIZE: tl.constexpr
    GAIN: tl.constexpr


@triton.jit
def _row_scales(x_scale_ptr, row, mask):
    """Only rows of FP8 activations have any."""
    return 1.0 if x_scale_ptr is None else tl.load(x_scale_ptr + row, mask)


@triton.jit
def _multiply(weight, row, first_k, x_ptrs, x_mask, method, tile):
    """One slice of K of weight rows [BLOCK_N, 1], from `first_k` on, by staged rows [1, M]."""
    BLOCK_K: tl.constexpr = tile.BLOCK_K
    DEPTH: tl.constexpr = weight.K // tile.SLICES
    max_scale = gemm_step.load_max_scale(weight, row)
    acc = tl.zeros((row.shape[0], x_ptrs.shape[1]), tl.float32)
    next_scales = gemm_step.prefetch_scales(weight, row, first_k, method, BLOCK_K)
    for k in tl.range(0, DEPTH, BLOCK_K, num_stages=tile.NUM_STAGES):
        next_k, scales = first_k + tl.minimum(k + BLOCK_K, DEPTH - BLOCK_K), next_scales
        next_scales = gemm_step.prefetch_scales(weight, row, next_k, method, BLOCK_K)
        x = gemm_step.load_rows(x_ptrs, k, x_mask, method, BLOCK_K)
        acc = gemm_step.accumulate(acc, weight, row, first_k + k, max_scale, scales, x, method)
    return gemm_step.rescale(acc, weight, max_scale, method)


@triton.jit
def _sweep(weight, row, x_ptrs, x_mask, x_scales, out_ptrs, method, tile, STEPS: tl.constexpr):
    """For a short K: hold the staged rows, and stream STEPS blocks of weight rows past them."""
    BLOCK_N: tl.constexpr = tile.BLOCK_N
    BLOCK_K: tl.constexpr = tile.BLOCK_K
    x = ()
    for i in tl.static_range(weight.K // BLOCK_K):
        x += (gemm_step.load_rows(x_ptrs, i * BLOCK_K, x_mask, method, BLOCK_K),)
    for n in tl.range(0, STEPS * BLOCK_N, BLOCK_N, num_stages=tile.NUM_STAGES):
        max_scale = gemm_step.load_max_scale(weight, row + n, IN_LOOP=True)
        acc = tl.zeros((BLOCK_N, x_ptrs.shape[1]), tl.float32)
        for i in tl.static_range(weight.K // BLOCK_K):
            k = i * BLOCK_K
            scales = gemm_step.prefetch_scales(weight, row + n, k, method, BLOCK_K)
            acc = gemm_step.accumulate(acc, weight, row + n, k, max_scale, scales, x[i], method)
        y = gemm_step.rescale(acc, weight, max_scale, method) * x_scales
        tl.store(out_ptrs + n, y.to(tl.bfloat16), x_mask)


@triton.jit(do_not_specialize=["min_rows"])
def _up_kernel(
    x_ptr,
    x_scale_ptr,
    weight,
    out,
    list_ptr,
    places_ptr,
    min_rows,
    swiglu_limit,
    method,
    tile,
    TOP_K: tl.constexpr,
):
    """Staged x [rows, K] by w [experts, 2 * N, K], and the SwiGLU, to staged [sorted rows, N].

    Grid: (blocks of N, programs that share the list). A tile holds gate and up rows in turn, and
    in the order that leaves its output staged for the next GEMM. Only entries of `min_rows` up to
    what the tile holds are served.
    """
    BLOCK_M: tl.constexpr = tile.BLOCK_M
    SLICES: tl.constexpr = tile.SLICES
    OUT_N: tl.constexpr = tile.BLOCK_N // SLICES // 2
    DEPTH: tl.constexpr = weight.K // SLICES
    step = tl.num_programs(1)
    entry, num_entries = row_tiles.load(list_ptr, tl.program_id(1), True), row_tiles.count(list_ptr)
    for index in tl.range(tl.program_id(1), num_entries, step, num_stages=1, disable_licm=True):
        expert, first_row, num_rows = entry.expert, entry.first_row, entry.num_rows
        if (num_rows >= min_rows) & (num_rows <= BLOCK_M // SLICES):
            i, j = tl.arange(0, tile.BLOCK_N)[:, None], tl.arange(0, BLOCK_M)[None, :]
            place = tl.program_id(0) * OUT_N + i // SLICES // 2
            row = (2 * expert.to(tl.int64) + i // SLICES % 2) * weight.N
            row += staging.channel_at(place, out.PLANE_SIZE)
            # Spare columns repeat the last row. In a large tile, that saves a mask's registers.
            source = first_row + tl.minimum(j // SLICES, num_rows - 1)
            x_mask = None if BLOCK_M > 32 else j // SLICES < num_rows
            if TOP_K is not None:
                source = tl.load(places_ptr + source) // TOP_K
            x_ptrs = x_ptr + source.to(tl.int64) * weight.K + j % SLICES * DEPTH
            first_k = i % SLICES * DEPTH
            y = _multiply(weight, row, first_k, x_ptrs, x_mask, method, tile)
            y *= _row_scales(x_scale_ptr, source, None)
            y = swiglu_tile(tl.trans(gemm_step.diagonal(y, SLICES)), swiglu_limit) * out.GAIN
            m = tl.arange(0, BLOCK_M // SLICES)[:, None]
            column = tl.program_id(0) * OUT_N + tl.arange(0, OUT_N)[None, :]
            out_ptrs = out.ptr + (first_row + m).to(tl.int64) * weight.N + column
            tl.store(out_ptrs, staging.saturate(y, out.ptr.dtype.element_ty), m < num_rows)
        entry = row_tiles.load(list_ptr, index + step, index + step < num_entries)


@triton.jit
def _down_kernel(
    x_ptr,
    x_scale_ptr,
    weight,
    out_ptr,
    list_ptr,
    places_ptr,
    method,
    tile,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Staged x [sorted rows, K] by w [experts, N, K], to each row's place in out [rows, N].

    Grid: (PARTS of a list's tile * stretches of STEPS blocks of N, programs that share the list).
    """
    BLOCK_M: tl.constexpr = tile.BLOCK_M
    BLOCK_N: tl.constexpr = tile.BLOCK_N
    step = tl.num_programs(1)
    entry, num_entries = row_tiles.load(list_ptr, tl.program_id(1), True), row_tiles.count(list_ptr)
    skipped = tl.program_id(0) % PARTS * BLOCK_M
    for index in tl.range(tl.program_id(1), num_entries, step, num_stages=1, disable_licm=True):
        first_row, num_rows = entry.first_row + skipped, entry.num_rows - skipped
        if num_rows > 0:
            column = tl.program_id(0) // PARTS * STEPS * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
            row, j = entry.expert.to(tl.int64) * weight.N + column, tl.arange(0, BLOCK_M)[None, :]
            mask = j < num_rows
            x_ptrs = x_ptr + (first_row + j).to(tl.int64) * weight.K
            place = tl.load(places_ptr + first_row + j, mask, 0)
            out_ptrs = out_ptr + place.to(tl.int64) * weight.N + column
            if STEPS > 1:
                scales = _row_scales(x_scale_ptr, first_row + j, mask)
                _sweep(weight, row, x_ptrs, mask, scales, out_ptrs, method, tile, STEPS)
            else:
                y = _multiply(weight, row, 0, x_ptrs, mask, method, tile)
                y *= _row_scales(x_scale_ptr, first_row + j, mask)
                tl.store(out_ptrs, y.to(tl.bfloat16), mask)
        entry = row_tiles.load(list_ptr, index + step, index + step < num_entries)


def _operand(plan: Plan, weight: Weight, row_type: torch.dtype) -> Weight:
    """The weight as the kernel takes it, beside rows of this type."""
    if plan.converts:
        return fp4_to_fp8(weight, row_type)
    if weight.format == "fp8" and row_type == torch.float8_e4m3fn:
        # If the kernel cast these bytes, they would pass through registers to the matrix unit.
        return weight._replace(values=weight.values.view(row_type))
    return weight


def _up(plan: Plan, rows: SortedRows, weights: ExpertWeights, num_programs: int) -> torch.Tensor:
    """One launch, or with a tile for short tails, one for those and one for the rest."""
    slices, size, min_rows = plan.up.slices, weights.intermediate_size, 1
    w13 = _operand(plan, weights.w13, rows.staged.dtype)
    hidden = rows.staged.new_empty(rows.places.shape[0], size, dtype=plan.hidden.dtype)
    out = _Hidden(hidden, constant(plan.hidden.plane_size), constant(plan.hidden.gain))
    for tile in filter(None, (plan.up.tile.tail, plan.up.tile)):
        block_n = math.gcd(tile.block_n, 2 * size)
        _up_kernel[2 * size * slices // block_n, num_programs](
            x_ptr=rows.staged,
            x_scale_ptr=rows.scales,
            weight=gemm_step.matrices(w13, size, weights.hidden_size),
            out=out,
            list_ptr=rows.tile_list,
            places_ptr=rows.places,
            min_rows=min_rows,
            swiglu_limit=weights.swiglu_limit,
            method=plan.up.method,
            tile=plan.up.fitted(tile, block_n),
            TOP_K=rows.top_k,
            num_stages=tile.num_stages,
            **plan.gpu.launch_options(tile),
        )
        min_rows = tile.block_m // slices + 1
    return hidden


def run_sorted(
    plan: Plan, rows: SortedRows, weights: ExpertWeights, out: torch.Tensor, expected_rows: int
) -> None:
    """Both GEMMs, into BF16 out [..., hidden size]. `expected_rows` sizes the grid."""
    w2, tile, n = weights.w2, plan.down.tile, weights.hidden_size
    weights.w13.check_layout()
    w2.check_layout()
    checks.contiguous(out=out)
    expected_rows = min(expected_rows, rows.places.shape[0])
    num_programs = row_tiles.max_entries(expected_rows, weights.num_local_experts, plan.tile_rows)
    hidden, hidden_scales = _up(plan, rows, weights, num_programs), None
    if plan.fp8_activations:
        hidden, hidden_scales = round_hidden(plan, hidden, rows.tile_list, expected_rows)
    w2 = _operand(plan, w2, hidden.dtype)
    block_n = math.gcd(tile.block_n, n)
    parts, steps = dims.cdiv(plan.tile_rows, tile.block_m), math.gcd(tile.steps, n // block_n)
    _down_kernel[parts * n // (steps * block_n), num_programs](
        x_ptr=hidden,
        x_scale_ptr=hidden_scales,
        weight=gemm_step.matrices(w2, n, weights.intermediate_size),
        out_ptr=out,
        list_ptr=rows.tile_list,
        places_ptr=rows.places,
        method=plan.down.method,
        tile=plan.down.fitted(tile, block_n),
        PARTS=parts,
        STEPS=steps,
        num_stages=tile.num_stages,
        **plan.gpu.launch_options(tile),
    )
