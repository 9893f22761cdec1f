"""The product at the heart of the experts: rows sorted by expert, times packed weights.

Quantised weights are widened to FP16, which every target multiplies two at a time. The
rows must therefore be staged as FP16 too: `Staging` says how. An expert's input is the
output of an RMSNorm or of a clamp, far inside FP16's range.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import quant
from dsv4_kernels.device import Target
from dsv4_kernels.linear import Weight
from dsv4_kernels.swiglu import swiglu_tile

_BF16, _FP8, _FP4, _FP4_DOT = (tl.constexpr(kind) for kind in range(4))
_FP8_BLOCK, _FP4_BLOCK = tl.constexpr(quant.FP8_BLOCK), tl.constexpr(quant.FP4_BLOCK)


class Staging(NamedTuple):
    """The form in which a weight wants its input rows."""

    dtype: torch.dtype
    planes: int
    """Channel c of a row sits at c % planes * width / planes + c // planes.

    Shifting a word of FP4 yields every fourth channel. Dealing the rows out the same way
    once spares each product the work of putting the weights back in order.
    """


def _kind(weight: Weight, target: Target) -> int:
    if weight.scales is None:
        return _BF16.value
    if weight.scales.dtype != torch.uint8:
        return _FP8.value
    return _FP4_DOT.value if target.fp4_dot else _FP4.value


def staging(weight: Weight, target: Target) -> Staging:
    kind = _kind(weight, target)
    dtype = torch.bfloat16 if kind == _BF16.value else torch.float16
    return Staging(dtype, 4 if kind == _FP4.value else 1)


@triton.jit
def saturate(x, dtype: tl.constexpr):
    if dtype == tl.float16:
        x = tl.minimum(tl.maximum(x, -65504.0), 65504.0)
    return x.to(dtype)


@triton.jit
def _fp4_plane(words, scale, PLANE: tl.constexpr):
    """Nibbles PLANE and PLANE + 4 of each word, times `scale` / 2**14, as FP16."""
    # Make each byte the top half of an FP16: its sign stays and its size moves down three
    # places. Two planes share this step.
    signs = words if PLANE % 2 else words << 4
    sizes = words >> 3 if PLANE % 2 else words << 1
    bytes_ = signs ^ ((signs ^ sizes) & 0x0E0E0E0E)
    bits = (bytes_ if PLANE // 2 else bytes_ << 8) & -0x71FF7200
    # In this order NVIDIA's assembler pairs the two products without swapping halves.
    high = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True) * scale
    low = bits.to(tl.int16).to(tl.float16, bitcast=True) * scale
    return tl.reshape(tl.join(low, high), (words.shape[0], 2 * words.shape[1]))


@triton.jit
def _fp4_product(
    w_ptrs, scale_ptrs, peak_ptrs, x_ptrs, live, acc, INPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    ROWS: tl.constexpr = acc.shape[0]
    GROUPS: tl.constexpr = DEPTH // _FP4_BLOCK
    # FP16 cannot hold every UE8M0 scale, so scales count from their row's largest. What
    # then underflows is under 2**-24 of that. Everything below derives from loads alone,
    # which lets Triton unpack in the matrix unit's register layout.
    top = tl.load(peak_ptrs).to(tl.int32)
    word_ptrs = w_ptrs.to(tl.pointer_type(tl.int32)) + tl.arange(0, DEPTH // 8)[None, :]
    scale_ptrs += tl.arange(0, GROUPS)[None, :]
    x_ptrs += tl.arange(0, DEPTH // 4)[:, None]
    for step in range(INPUTS // DEPTH):
        words = tl.load(word_ptrs + step * (DEPTH // 8))
        exponents = tl.load(scale_ptrs + step * GROUPS).to(tl.int32)
        scale = (tl.maximum(exponents - top + 30, 0) << 10).to(tl.int16)
        scale = tl.broadcast_to(scale.to(tl.float16, bitcast=True)[:, :, None], (ROWS, GROUPS, 4))
        scale = tl.reshape(scale, (ROWS, DEPTH // 8))
        for plane in tl.static_range(4):
            x = tl.load(x_ptrs + plane * (INPUTS // 4) + step * (DEPTH // 4), live, 0.0)
            acc = tl.dot(_fp4_plane(words, scale, plane), x, acc)
    return acc * 0.5 * quant.power_of_two(top)


@triton.jit
def _product(
    w_ptr, scale_ptr, peak_ptr, row, x_ptrs, live, acc,
    INPUTS: tl.constexpr, KIND: tl.constexpr, CASTS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Weight rows [ROWS, 1], counted over all experts, times staged rows [1, TOKENS]."""
    k = tl.arange(0, DEPTH)
    if KIND == _FP4:
        scale_ptrs = scale_ptr + row * (INPUTS // _FP4_BLOCK)
        w_ptrs = w_ptr + row * (INPUTS // 2)
        acc = _fp4_product(w_ptrs, scale_ptrs, peak_ptr + row, x_ptrs, live, acc, INPUTS, DEPTH)
    else:
        if KIND == _FP4_DOT:
            top = tl.load(peak_ptr + row).to(tl.int32)
        for done in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):
            x = tl.load(x_ptrs + done + k[:, None], live, 0.0)
            if KIND == _FP4_DOT:
                at = row * INPUTS + done
                w = tl.load(w_ptr + at // 2 + tl.arange(0, DEPTH // 2)[None, :])
                group = tl.arange(0, DEPTH // _FP4_BLOCK)[None, :]
                scale = tl.load(scale_ptr + at // _FP4_BLOCK + group).to(tl.int32)
                # As in `_fp4_product`, counting from the row's largest: here that is 2**13.
                scale = tl.maximum(scale - top + 127 + 13, 0).to(tl.uint8)
                # No scale is NaN now, and the test for one would double the loop.
                acc = tl.dot_scaled(w, scale, "e2m1", x, None, "fp16", acc, fast_math=True)
            elif KIND == _FP8:
                w = quant.widen_fp8_half(tl.load(w_ptr + row * INPUTS + done + k[None, :]), CASTS)
                block = row // _FP8_BLOCK * (INPUTS // _FP8_BLOCK) + done // _FP8_BLOCK
                acc += tl.dot(w, x) * tl.load(scale_ptr + block)
            else:
                acc = tl.dot(tl.load(w_ptr + row * INPUTS + done + k[None, :]), x, acc)
        if KIND == _FP4_DOT:
            acc = acc * 2.0**-13 * quant.power_of_two(top)
    return acc


@triton.jit
def _grouped_kernel(
    x_ptr, w_ptr, scale_ptr, peak_ptr, out_ptr, counts_ptr, source_ptr, destination_ptr,
    experts, limit,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, CASTS: tl.constexpr,
    PLANES: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = OUTPUTS if limit is None else OUTPUTS // 2
    COLUMNS: tl.constexpr = ROWS if limit is None else ROWS // 2
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if limit is not None:
        # Gate and up rows alternate, in the order that leaves the output staged.
        place = row // 2
        row = row % 2 * WIDTH + place % (WIDTH // PLANES) * PLANES + place // (WIDTH // PLANES)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)

    lane = tl.arange(0, EXPERTS)
    counts = tl.load(counts_ptr + lane, lane < experts, 0)
    tiles = (counts + TOKENS - 1) // TOKENS
    ends = tl.cumsum(tiles, 0)
    for tile in range(tl.program_id(1), tl.sum(tiles), tl.num_programs(1)):
        before = ends <= tile
        expert = tl.sum(before.to(tl.int32))
        local = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        live = local < tl.load(counts_ptr + expert)
        source = tl.sum(tl.where(before, counts, 0)) + local
        destination = source
        if destination_ptr is not None:
            destination = tl.load(destination_ptr + source, live, 0)
        if source_ptr is not None:
            source = tl.load(source_ptr + source, live, 0)
        y = _product(
            w_ptr, scale_ptr, peak_ptr, expert.to(tl.int64) * OUTPUTS + row[:, None],
            x_ptr + source[None, :].to(tl.int64) * INPUTS, live[None, :],
            tl.zeros((ROWS, TOKENS), tl.float32), INPUTS, KIND, CASTS, DEPTH, STAGES,
        )  # fmt: skip
        y = tl.trans(y)
        if limit is not None:
            y = swiglu_tile(y, limit)
        out_ptrs = out_ptr + destination[:, None].to(tl.int64) * WIDTH + column[None, :]
        tl.store(out_ptrs, saturate(y, out_ptr.dtype.element_ty), live[:, None])


def grouped_matmul(
    x: torch.Tensor,
    weight: Weight,
    out: torch.Tensor,
    counts: torch.Tensor,
    typical: int,
    target: Target,
    *,
    source: torch.Tensor | None = None,
    destination: torch.Tensor | None = None,
    limit: float | None = None,
) -> None:
    """Multiply `counts[e]` sorted rows by each expert e. `typical` is a guess at those counts.

    Sorted row i is x[source[i]] and goes to out[destination[i]]; both default to i.
    With `limit`, the result passes through the SwiGLU and is staged for the next product.
    """
    experts, outputs, inputs = *weight.values.shape[:2], x.shape[1]
    kind = _kind(weight, target)
    tile = target.tile("experts_fp4" if kind >= _FP4.value else "experts", typical)
    depth = math.gcd(tile["DEPTH"], quant.FP8_BLOCK if kind == _FP8.value else inputs)
    tile = tile | {"ROWS": math.gcd(tile["ROWS"], outputs), "DEPTH": depth}
    # Enough programs for the expected rows; the loop takes whatever else arrives.
    rows = len(x if source is None else source)
    programs = min(rows, experts + min(rows, experts * typical) // tile["TOKENS"])
    _grouped_kernel[outputs // tile["ROWS"], programs](
        x, *weight, out, counts, source, destination, experts, limit, outputs, inputs, kind,
        target.fp8_casts, staging(weight, target).planes, triton.next_power_of_2(experts), **tile,
    )  # fmt: skip
