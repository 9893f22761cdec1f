"""Weighted RMSNorm of a row, or of its two parts in one launch."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.dims import next_power_of_2
from dsv4_kernels.gpus import Gpu


def unit_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    """Scale each row to a root mean square of one, in float32."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm_reference(
    x: torch.Tensor, weights: tuple[torch.Tensor, ...], eps: float
) -> tuple[torch.Tensor, ...]:
    """Cut [tokens, channels] into one part for each weight, and normalise each on its own."""
    parts = x.split([len(weight) for weight in weights], 1)
    return tuple(
        (unit_rms(part, eps) * weight.float()).to(x.dtype)
        for part, weight in zip(parts, weights, strict=True)
    )


@triton.jit
def store_normed(x, weight_ptr, out_ptr, size, eps):
    """Normalise and store `size` channels. The rest of x is zeros."""
    column, x = tl.arange(0, x.shape[0]), x.to(tl.float32)
    weight = tl.load(weight_ptr + column, column < size, 0.0).to(tl.float32)
    tl.store(out_ptr + column, x * tl.rsqrt(tl.sum(x * x) / size + eps) * weight, column < size)


@triton.jit
def norm_row(x_ptr, weight_ptr, out_ptr, size, eps, BLOCK: tl.constexpr):
    """Normalise and store `size` channels, which fit in one block."""
    column = tl.arange(0, BLOCK)
    store_normed(tl.load(x_ptr + column, column < size, 0.0), weight_ptr, out_ptr, size, eps)


@triton.jit
def _norm_kernel(
    x_ptr,
    x_stride,
    left_weight_ptr,
    left_out_ptr,
    left_size,
    right_weight_ptr,
    right_out_ptr,
    right_size,
    eps,
    BLOCK: tl.constexpr,
):
    """x [tokens, left_size + right_size]. Grid: (tokens, parts). A part fits in one block."""
    token = tl.program_id(0).to(tl.int64)
    x_ptr += token * x_stride
    if tl.program_id(1) == 0:
        norm_row(x_ptr, left_weight_ptr, left_out_ptr + token * left_size, left_size, eps, BLOCK)
    else:
        norm_row(
            x_ptr + left_size,
            right_weight_ptr,
            right_out_ptr + token * right_size,
            right_size,
            eps,
            BLOCK,
        )


def rms_norm_triton(
    gpu: Gpu, x: torch.Tensor, weights: tuple[torch.Tensor, ...], eps: float
) -> tuple[torch.Tensor, ...]:
    """BF16 x [tokens, channels], whose rows may be strided, in one or two parts. One launch."""
    sizes = [len(weight) for weight in weights]
    if len(sizes) not in (1, 2):
        raise ValueError(f"a row has one or two parts, not {len(sizes)}")
    checks.shaped("x", x, torch.bfloat16, None, sum(sizes))
    checks.contiguous_rows(x=x)
    checks.contiguous(first_norm=weights[0], second_norm=weights[-1])
    outs = tuple(x.new_empty(len(x), size) for size in sizes)
    _norm_kernel[len(x), len(sizes)](
        x_ptr=x,
        x_stride=x.stride(0),
        left_weight_ptr=weights[0],
        left_out_ptr=outs[0],
        left_size=sizes[0],
        right_weight_ptr=weights[-1],
        right_out_ptr=outs[-1],
        right_size=sizes[-1],
        eps=eps,
        BLOCK=next_power_of_2(max(sizes)),
    )
    return outs
