"""Weighted RMSNorm of a row, or of its two parts in one launch."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.device import Target


def unit_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    """Scale each row to a root mean square of one, in float32."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm_reference(
    x: torch.Tensor, weights: tuple[torch.Tensor, ...], eps: float
) -> tuple[torch.Tensor, ...]:
    """Cut [tokens, width] into one part for each weight, and normalise each on its own."""
    parts = x.split([len(weight) for weight in weights], 1)
    return tuple(
        (unit_rms(part, eps) * weight.float()).to(x.dtype)
        for part, weight in zip(parts, weights, strict=True)
    )


@triton.jit
def _norm_part(x_ptr, weight_ptr, out_ptr, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + column, column < width, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, column < width, 0.0).to(tl.float32)
    tl.store(out_ptr + column, x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight, column < width)


@triton.jit
def _norm_kernel(
    x_ptr, x_stride, left_weight_ptr, left_ptr, left, right_weight_ptr, right_ptr, right, eps,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    x_ptr += token * x_stride
    if tl.program_id(1) == 0:
        _norm_part(x_ptr, left_weight_ptr, left_ptr + token * left, left, eps, BLOCK)
    else:
        _norm_part(x_ptr + left, right_weight_ptr, right_ptr + token * right, right, eps, BLOCK)


def rms_norm(
    x: torch.Tensor, weights: tuple[torch.Tensor, ...], eps: float, *, target: Target
) -> tuple[torch.Tensor, ...]:
    widths = [len(weight) for weight in weights]
    if len(widths) not in (1, 2):
        raise ValueError(f"a row has one or two parts, not {len(widths)}")
    checks.shaped("x", x, torch.bfloat16, None, sum(widths))
    checks.dense_rows(x=x)
    outs = tuple(x.new_empty(len(x), width) for width in widths)
    _norm_kernel[len(x), len(widths)](
        x, x.stride(0), weights[0], outs[0], widths[0], weights[-1], outs[-1], widths[-1], eps,
        triton.next_power_of_2(max(widths)),
    )  # fmt: skip
    return outs
