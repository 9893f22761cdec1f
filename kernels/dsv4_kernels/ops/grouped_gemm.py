"""The GEMM at the heart of the experts: rows sorted by expert, times each expert's weights.

Quantized weights are dequantized to FP16, which every GPU multiplies two at a time. The
rows must therefore be staged as FP16 too: `Staging` says how. An expert's input is the
output of an RMSNorm or of a clamp, far inside FP16's range. docs/kernels.md explains FP4's planes.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, quant, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.swiglu import swiglu_tile
from dsv4_kernels.tl_dims import FP4_BLOCK, FP8_BLOCK
from dsv4_kernels.weights import Weight

_FP16_MAX = tl.constexpr(65504.0)
_FP16_MAX_EXPONENT = tl.constexpr(30)
"""The biased exponent of 2**15, the largest power of two that FP16 holds."""
_NATIVE_MAX_SCALE = tl.constexpr(13)
"""FP4's largest value is 6, and 6 * 2**13 is the last such product that FP16 holds."""

# An FP4 code `seem` becomes the top byte of an FP16, for two codes in each 32-bit word.
#   FP16   s 000 eem 0 00000000     worth the code's value / 2**14, subnormal codes included
#   mask   1 000 111 0 00000000     Triton's integers are signed
_FP4_IN_FP16_PAIR = tl.constexpr(0x8E008E00 - 2**32)
_FP4_MAGNITUDE_IN_BYTES = tl.constexpr(0x0E0E0E0E)


class Staging(NamedTuple):
    """The form in which a weight wants its input rows."""

    dtype: torch.dtype
    planes: int
    """Channel c of a row sits at c % planes * K / planes + c // planes.

    Shifting a word of FP4 yields every fourth channel. Permuting the rows the same way
    once spares each GEMM the work of putting the weights back in order.
    """


def staging(gpu: Gpu, weight: Weight) -> Staging:
    dtype = torch.bfloat16 if weight.format == "bf16" else torch.float16
    return Staging(dtype, 4 if weight.format == "fp4" and not gpu.fp4_dot else 1)


@triton.jit
def _saturate(x, dtype: tl.constexpr):
    if dtype == tl.float16:
        x = tl.minimum(tl.maximum(x, -_FP16_MAX), _FP16_MAX)
    return x.to(dtype)


@triton.jit
def store_staged_row(values, out_ptr, K: tl.constexpr, PLANES: tl.constexpr):
    """Store one float32 row, which may be padded past K, in the form that `Staging` names."""
    PLANE_SIZE: tl.constexpr = values.shape[0] // PLANES
    place = tl.arange(0, PLANE_SIZE)[:, None]
    values = _saturate(tl.reshape(values, (PLANE_SIZE, PLANES)), out_ptr.dtype.element_ty)
    offs = tl.arange(0, PLANES)[None, :] * (K // PLANES) + place
    tl.store(out_ptr + offs, values, place < K // PLANES)


@triton.jit
def _fp4_plane(words, scale, PLANE: tl.constexpr):
    """Nibbles PLANE and PLANE + 4 of each word, times `scale` / 2**14, as FP16."""
    # Rebuild each byte around one of its two nibbles. Two planes share this step.
    #   byte               SEEMseem
    #   from the high one  S...EEM.    an odd plane
    #   from the low one   s...eem.    an even plane
    signs = words if PLANE % 2 else words << 4
    magnitudes = words >> 3 if PLANE % 2 else words << 1
    bytes_ = signs ^ ((signs ^ magnitudes) & _FP4_MAGNITUDE_IN_BYTES)
    bits = (bytes_ if PLANE // 2 else bytes_ << 8) & _FP4_IN_FP16_PAIR
    # With the high half first, the ptxas of Triton 3.6 pairs the products without swapping halves.
    high = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True) * scale
    low = bits.to(tl.int16).to(tl.float16, bitcast=True) * scale
    return tl.reshape(tl.join(low, high), (words.shape[0], 2 * words.shape[1]))


@triton.jit
def _fp4_gemm(
    w_ptrs, scale_ptrs, max_scale_ptrs, x_ptrs, x_mask, acc, K: tl.constexpr, BLOCK_K: tl.constexpr
):
    """`_gemm` for FP4, unpacked by integer arithmetic: one dot for each of four planes."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    NUM_GROUPS: tl.constexpr = BLOCK_K // FP4_BLOCK
    # FP16 cannot hold every UE8M0 scale, so scales count from their row's largest, which becomes
    # 2**15. What then underflows is under 2**-24 of that. Everything below derives from loads
    # alone, which lets Triton 3.6 and 3.8 unpack in the matrix unit's register layout.
    max_scale = tl.load(max_scale_ptrs).to(tl.int32)
    word_ptrs = w_ptrs.to(tl.pointer_type(tl.int32)) + tl.arange(0, BLOCK_K // 8)[None, :]
    scale_ptrs += tl.arange(0, NUM_GROUPS)[None, :]
    x_ptrs += tl.arange(0, BLOCK_K // 4)[:, None]
    for k in range(K // BLOCK_K):
        words = tl.load(word_ptrs + k * (BLOCK_K // 8))
        exponents = tl.load(scale_ptrs + k * NUM_GROUPS).to(tl.int32)
        scale = (tl.maximum(exponents - max_scale + _FP16_MAX_EXPONENT, 0) << 10).to(tl.int16)
        # A group of 32 channels is four words.
        scale = scale.to(tl.float16, bitcast=True)[:, :, None]
        scale = tl.reshape(
            tl.broadcast_to(scale, (BLOCK_N, NUM_GROUPS, 4)), (BLOCK_N, BLOCK_K // 8)
        )
        for plane in tl.static_range(4):
            x = tl.load(x_ptrs + plane * (K // 4) + k * (BLOCK_K // 4), x_mask, 0.0)
            acc = tl.dot(_fp4_plane(words, scale, plane), x, acc)
    # The weights were 2**15 / 2**14 times too large.
    return acc * 0.5 * quant.ue8m0_to_fp32(max_scale)


@triton.jit
def _gemm(
    w_ptr,
    scale_ptr,
    max_scale_ptr,
    row,
    x_ptrs,
    x_mask,
    acc,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    FP4_DOT: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """Weight rows [BLOCK_N, 1], counted over all experts, times staged rows [1, BLOCK_M]."""
    offs_k = tl.arange(0, BLOCK_K)
    if FORMAT == "fp4" and not FP4_DOT:
        scale_ptrs = scale_ptr + row * (K // FP4_BLOCK)
        w_ptrs = w_ptr + row * (K // 2)
        acc = _fp4_gemm(w_ptrs, scale_ptrs, max_scale_ptr + row, x_ptrs, x_mask, acc, K, BLOCK_K)
    else:
        if FORMAT == "fp4":
            max_scale = tl.load(max_scale_ptr + row).to(tl.int32)
        for start_k in tl.range(0, K, BLOCK_K, num_stages=NUM_STAGES):
            x = tl.load(x_ptrs + start_k + offs_k[:, None], x_mask, 0.0)
            if FORMAT == "fp4":
                offs = row * K + start_k
                w = tl.load(w_ptr + offs // 2 + tl.arange(0, BLOCK_K // 2)[None, :])
                group = tl.arange(0, BLOCK_K // FP4_BLOCK)[None, :]
                scale = tl.load(scale_ptr + offs // FP4_BLOCK + group).to(tl.int32)
                # As in `_fp4_gemm`, scales count from the row's largest. 127 is UE8M0's bias.
                scale = tl.maximum(scale - max_scale + 127 + _NATIVE_MAX_SCALE, 0).to(tl.uint8)
                # No scale is NaN now, and Triton 3.8's test for one would double the loop.
                acc = tl.dot_scaled(w, scale, "e2m1", x, None, "fp16", acc, fast_math=True)
            elif FORMAT == "fp8":
                w = tl.load(w_ptr + row * K + start_k + offs_k[None, :])
                w = quant.fp8_to_fp16(w, FP8_CASTS)
                block = row // FP8_BLOCK * (K // FP8_BLOCK) + start_k // FP8_BLOCK
                acc += tl.dot(w, x) * tl.load(scale_ptr + block)
            else:
                acc = tl.dot(tl.load(w_ptr + row * K + start_k + offs_k[None, :]), x, acc)
        if FORMAT == "fp4":
            acc = acc * (1 / (1 << _NATIVE_MAX_SCALE)) * quant.ue8m0_to_fp32(max_scale)
    return acc


@triton.jit
def _grouped_kernel(
    x_ptr,
    w_ptr,
    scale_ptr,
    max_scale_ptr,
    out_ptr,
    counts_ptr,
    source_ptr,
    destination_ptr,
    num_experts,
    swiglu_limit,
    N: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    FP4_DOT: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """x [rows, K] by w [experts, N, K]. Grid: (blocks of N, programs that share the rows).

    Each expert's rows make whole tiles of BLOCK_M. The counts are known only here, so a program
    loops over the tiles, and finds each one's expert from a prefix sum.
    """
    OUT_N: tl.constexpr = N if swiglu_limit is None else N // 2
    OUT_BLOCK_N: tl.constexpr = BLOCK_N if swiglu_limit is None else BLOCK_N // 2
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if swiglu_limit is not None:
        # Read gate and up rows in turn, and in the order that leaves the output staged.
        place = row // 2
        row = row % 2 * OUT_N + place % (OUT_N // PLANES) * PLANES + place // (OUT_N // PLANES)
    column = tl.program_id(0) * OUT_BLOCK_N + tl.arange(0, OUT_BLOCK_N)

    offs_e = tl.arange(0, BLOCK_E)
    counts = tl.load(counts_ptr + offs_e, offs_e < num_experts, 0)
    num_tiles = (counts + BLOCK_M - 1) // BLOCK_M
    tile_ends = tl.cumsum(num_tiles, 0)
    for tile in range(tl.program_id(1), tl.sum(num_tiles), tl.num_programs(1)):
        is_earlier = tile_ends <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        offs_m = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * BLOCK_M + tl.arange(
            0, BLOCK_M
        )
        mask = offs_m < tl.load(counts_ptr + expert)
        source = tl.sum(tl.where(is_earlier, counts, 0)) + offs_m
        destination = source
        if destination_ptr is not None:
            destination = tl.load(destination_ptr + source, mask, 0)
        if source_ptr is not None:
            source = tl.load(source_ptr + source, mask, 0)
        y = _gemm(
            w_ptr,
            scale_ptr,
            max_scale_ptr,
            row=expert.to(tl.int64) * N + row[:, None],
            x_ptrs=x_ptr + source[None, :].to(tl.int64) * K,
            x_mask=mask[None, :],
            acc=tl.zeros((BLOCK_N, BLOCK_M), tl.float32),
            K=K,
            FORMAT=FORMAT,
            FP4_DOT=FP4_DOT,
            FP8_CASTS=FP8_CASTS,
            BLOCK_K=BLOCK_K,
            NUM_STAGES=NUM_STAGES,
        )
        y = tl.trans(y)
        if swiglu_limit is not None:
            y = swiglu_tile(y, swiglu_limit)
        out_ptrs = out_ptr + destination[:, None].to(tl.int64) * OUT_N + column[None, :]
        tl.store(out_ptrs, _saturate(y, out_ptr.dtype.element_ty), mask[:, None])


def grouped_gemm(
    gpu: Gpu,
    x: torch.Tensor,
    weight: Weight,
    out: torch.Tensor,
    counts: torch.Tensor,
    expected_m: int,
    *,
    source: torch.Tensor | None = None,
    destination: torch.Tensor | None = None,
    swiglu_limit: float | None = None,
) -> None:
    """Multiply `counts[e]` sorted rows of x [rows, K] by each expert e's [N, K]. One launch.

    `expected_m` is a guess at those counts, which chooses the tile. Sorted row i is x[source[i]]
    and goes to out[destination[i]]; both default to i. With `swiglu_limit`, the result passes
    through the SwiGLU and is staged for the next GEMM.
    """
    (num_experts, n, _), k = weight.values.shape, x.shape[1]
    table = gpu.tiles.experts_fp4 if weight.format == "fp4" else gpu.tiles.experts
    tile = tiles.pick(table, expected_m)
    block_n = math.gcd(tile.block_n, n)
    # An FP8 step has one scale for each row.
    block_k = math.gcd(tile.block_k, dims.FP8_BLOCK if weight.format == "fp8" else k)
    # Enough programs for the expected rows; the loop takes whatever else arrives.
    max_rows = len(x if source is None else source)
    expected_tiles = num_experts + min(max_rows, num_experts * expected_m) // tile.block_m
    _grouped_kernel[n // block_n, min(max_rows, expected_tiles)](
        x_ptr=x,
        w_ptr=weight.values,
        scale_ptr=weight.scales,
        max_scale_ptr=weight.max_scales,
        out_ptr=out,
        counts_ptr=counts,
        source_ptr=source,
        destination_ptr=destination,
        num_experts=num_experts,
        swiglu_limit=swiglu_limit,
        N=n,
        K=k,
        FORMAT=weight.format,
        FP4_DOT=gpu.fp4_dot,
        FP8_CASTS=gpu.fp8_casts,
        PLANES=staging(gpu, weight).planes,
        BLOCK_E=dims.next_power_of_2(num_experts),
        BLOCK_M=tile.block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        NUM_STAGES=tile.num_stages,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
