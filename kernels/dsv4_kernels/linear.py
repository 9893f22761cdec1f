"""x @ weight.T for block-FP8 and BF16 weights, with `wo_a`'s groups and a fused SwiGLU.

Activations stay BF16: FP8 weights are widened in registers, so nothing is quantised
on the way in and a decode step reads each weight byte once.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, quant
from dsv4_kernels.device import Target
from dsv4_kernels.swiglu import swiglu, swiglu_reference, swiglu_tile

_BLOCK = tl.constexpr(quant.FP8_BLOCK)
_SUM_BLOCK = 512
# With fewer inputs, the launch that adds the parts costs more than sharing them saves.
_SHARED_FROM = 4096


class Weight(NamedTuple):
    """A matrix [..., outputs, inputs] in the form that the checkpoint stores."""

    values: torch.Tensor
    """BF16, or uint8 holding OCP FP8 or pairs of FP4."""
    scales: torch.Tensor | None = None
    """float32 for each 128 x 128 block of FP8; UE8M0 bytes for each 32 columns of FP4."""
    peaks: torch.Tensor | None = None
    """With FP4, the result of `quant.fp4_peaks`."""


def linear_reference(
    x: torch.Tensor,
    weight: Weight,
    groups: int = 1,
    limit: float | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Multiply in float32 and round once.

    With `groups`, each slice of x's columns meets its own slice of the weight's rows.
    With `limit`, the rows are a gate and then an up projection, joined by a clamped SwiGLU.
    """
    matrix = quant.dequantize(weight.values, weight.scales).unflatten(0, (groups, -1))
    y = torch.einsum("tgk,gnk->tgn", x.float().unflatten(1, (groups, -1)), matrix).flatten(1)
    return (y if limit is None else swiglu_reference(y, limit)).to(dtype)


@triton.jit(do_not_specialize=["tokens"])
def _linear_kernel(
    x_ptr, x_stride, w_ptr, scale_ptr, out_ptr, tokens, outputs, inputs, group_rows, limit,
    CASTS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, SLICES: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    # Weights lie on the M axis, which the matrix units want long. A matrix with few rows
    # still fills the GPU, in thin tiles whose warps each take a slice of the inputs.
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    first = tl.program_id(1) * ROWS
    row = (first + tl.arange(0, ROWS)) % outputs
    if limit is not None:
        row = row % 2 * (outputs // 2) + row // 2
    k = tl.arange(0, _BLOCK)
    w_ptrs = w_ptr + row[:, None].to(tl.int64) * inputs + k[None, :]
    x_ptrs = x_ptr + first // group_rows * inputs + token[None, :] * x_stride + k[:, None]
    live = token[None, :] < tokens
    block = row[:, None] // _BLOCK * (inputs // _BLOCK)
    if SLICES > 1:
        piece = tl.arange(0, SLICES)[:, None, None]
        w_ptrs = w_ptrs[None, :, :] + piece * _BLOCK
        x_ptrs = x_ptrs[None, :, :] + piece * _BLOCK
        block = block[None, :, :] + piece
        live = live[None, :, :]
        acc = tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    else:
        acc = tl.zeros((ROWS, TOKENS), tl.float32)
    part, steps = tl.program_id(2), inputs // _BLOCK // tl.num_programs(2)
    # Naming the stages here prefetches the scales too, not only what feeds the product.
    for step in tl.range(part * steps, (part + 1) * steps, SLICES, num_stages=STAGES):
        w = tl.load(w_ptrs + step * _BLOCK)
        x = tl.load(x_ptrs + step * _BLOCK, live, 0.0)
        if scale_ptr is None:
            acc = tl.dot(w, x, acc)
        else:
            w = quant.exact_bf16(quant.widen_fp8(w, CASTS))
            acc += tl.dot(w, x) * tl.load(scale_ptr + block + step)
    if SLICES > 1:
        acc = tl.sum(acc, 0)
    y = tl.trans(acc)
    if limit is not None:
        y = swiglu_tile(y, limit)
        first, outputs = first // 2, outputs // 2
    column = first + tl.arange(0, y.shape[1])[None, :]
    inside = (token[:, None] < tokens) & (column < outputs)
    tl.store(out_ptr + (part * tokens + token[:, None]) * outputs + column, y, inside)


@triton.jit(do_not_specialize=["tokens"])
def _sum_kernel(parts_ptr, out_ptr, tokens, outputs, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    size = tokens * outputs
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + part * size + at, at < size)
    tl.store(out_ptr + at, total, at < size)


@triton.jit
def _widen_kernel(w_ptr, scale_ptr, out_ptr, inputs, CASTS: tl.constexpr, ROWS: tl.constexpr):
    first = tl.program_id(1).to(tl.int64) * ROWS
    column = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    at = (first + tl.arange(0, ROWS))[:, None] * inputs + column[None, :]
    scale = tl.load(scale_ptr + first // _BLOCK * (inputs // _BLOCK) + tl.program_id(0))
    tl.store(out_ptr + at, quant.widen_fp8(tl.load(w_ptr + at), CASTS) * scale)


def _through_blas(
    x: torch.Tensor, weight: Weight, groups: int, dtype: torch.dtype, target: Target
) -> torch.Tensor:
    """Long batches hide the cost of widening, and each vendor tunes BF16 for its own GPUs."""
    matrix, (outputs, inputs) = weight.values, weight.values.shape
    if weight.scales is not None:
        matrix, rows = x.new_empty(outputs, inputs), 64
        grid = (inputs // quant.FP8_BLOCK, outputs // rows)
        _widen_kernel[grid](weight.values, weight.scales, matrix, inputs, target.fp8_casts, rows)
    if groups == 1:
        return x @ matrix.T if dtype == x.dtype else torch.mm(x, matrix.T, out_dtype=dtype)
    out = x.new_empty(len(x), groups, outputs // groups)
    left = x.unflatten(1, (groups, inputs)).transpose(0, 1)
    torch.bmm(left, matrix.view(groups, -1, inputs).mT, out=out.transpose(0, 1))
    return out.flatten(1).to(dtype)


def _table_name(weight: Weight) -> str:
    outputs = len(weight.values)
    if weight.scales is None:
        return "linear_bf16_thin" if outputs <= 512 else "linear_bf16"
    shapes = {2048: "narrow", 4096: "medium", 8192: "wide"}
    return "linear_" + next((name for most, name in shapes.items() if outputs <= most), "widest")


def linear(
    x: torch.Tensor,
    weight: Weight,
    groups: int = 1,
    limit: float | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    target: Target,
) -> torch.Tensor:
    outputs, inputs = weight.values.shape
    checks.shaped("x", x, torch.bfloat16, None, groups * inputs)
    checks.dense_rows(x=x)
    checks.dense(weight=weight.values, scales=weight.scales)
    blocked = groups > 1 or weight.scales is not None
    if inputs % quant.FP8_BLOCK or (blocked and outputs % (groups * quant.FP8_BLOCK)):
        raise ValueError(f"widths must be multiples of 128: {groups} of [{outputs}, {inputs}]")
    tile = target.tile(_table_name(weight), len(x))
    if not tile:
        y = _through_blas(x, weight, groups, dtype, target)
        return y if limit is None else swiglu(y, limit)
    tile, blocks = dict(tile), inputs // quant.FP8_BLOCK
    # Middling batches leave too few tiles to hide latency, so programs share the inputs too.
    parts = math.gcd(tile.pop("parts"), blocks if limit is None and inputs >= _SHARED_FROM else 1)
    tile["SLICES"] = math.gcd(tile["SLICES"], blocks // parts)
    out = x.new_empty(len(x), outputs if limit is None else outputs // 2, dtype=dtype)
    sums = out if parts == 1 else out.new_empty(parts, *out.shape, dtype=torch.float32)
    _linear_kernel[triton.cdiv(len(x), tile["TOKENS"]), triton.cdiv(outputs, tile["ROWS"]), parts](
        x, x.stride(0), weight.values, weight.scales, sums, len(x), outputs, inputs,
        outputs // groups, limit, target.fp8_casts, **tile,
    )  # fmt: skip
    if parts > 1:
        grid = (triton.cdiv(out.numel(), _SUM_BLOCK),)
        _sum_kernel[grid](sums, out, len(x), outputs, parts, _SUM_BLOCK)
    return out
