"""What the dense GEMMs compute."""

from typing import NamedTuple

import torch

from dsv4_kernels import quant
from dsv4_kernels.ops.rms_norm import rms_norm_reference
from dsv4_kernels.swiglu import swiglu_reference
from dsv4_kernels.weights import Weight


class Projection(NamedTuple):
    """One of several GEMMs of the same input. The fields are `linear`'s arguments."""

    weight: Weight
    swiglu_limit: float | None = None
    out_dtype: torch.dtype = torch.bfloat16


def linear_reference(
    x: torch.Tensor,
    weight: Weight,
    groups: int = 1,
    swiglu_limit: float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fp8_activations: bool = False,
) -> torch.Tensor:
    """x [tokens, groups * K] by weight [N, K]. Multiply in float32, and round once.

    With `groups`, each slice of x's columns meets its own slice of the weight's rows.
    With `swiglu_limit`, the rows are a gate and then an up projection, and the result has N / 2.
    With `fp8_activations`, x is first rounded to FP8, with one power-of-two scale for each token.
    """
    if fp8_activations:
        x = quant.round_to_fp8(x)
    matrix = weight.dequantize().unflatten(0, (groups, -1))
    y = torch.einsum("tgk,gnk->tgn", x.float().unflatten(1, (groups, -1)), matrix).flatten(1)
    return (y if swiglu_limit is None else swiglu_reference(y, swiglu_limit)).to(out_dtype)


def linears_reference(
    x: torch.Tensor, projections: tuple[Projection, ...]
) -> tuple[torch.Tensor, ...]:
    """`linear` of x [tokens, K] for each projection."""
    return tuple(
        linear_reference(x, weight, 1, swiglu_limit, out_dtype)
        for weight, swiglu_limit, out_dtype in projections
    )


def linears_and_norm_reference(
    x: torch.Tensor,
    norms: tuple[torch.Tensor, torch.Tensor],
    eps: float,
    projections: tuple[Projection, ...],
) -> tuple[torch.Tensor, ...]:
    """`linears`, with `rms_norm` of the first result's two parts in its place."""
    first, *others = linears_reference(x, projections)
    return *rms_norm_reference(first, norms, eps), *others


def normed_linears_reference(
    x: torch.Tensor,
    norms: tuple[torch.Tensor, torch.Tensor],
    eps: float,
    projections: tuple[Projection, ...],
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """`rms_norm` of x's two parts. Give `linears` of the first, and the second as it is."""
    first, second = rms_norm_reference(x, norms, eps)
    return linears_reference(first, projections), second
