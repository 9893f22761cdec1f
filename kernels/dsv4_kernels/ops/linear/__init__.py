"""The dense GEMMs x @ weight.T, for block-FP8 and BF16 weights.

`linear` is one GEMM, with `wo_a`'s groups or a SwiGLU. `linears` is several of one input.
`normed_linears` normalises that input first, and `linears_and_norm` its first result.
The batch's size chooses the method:

    streamed    short and middling batches, with the weights dequantized in registers
    blas        long batches, through a BF16 copy of the weight
    fp8         long batches whose activations may be rounded to FP8
"""

import torch

from dsv4_kernels import checks, dims, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.linear import blas, fp8, streamed
from dsv4_kernels.ops.linear.reference import (
    Projection,
    linear_reference,
    linears_and_norm_reference,
    linears_reference,
    normed_linears_reference,
)
from dsv4_kernels.ops.rms_norm import rms_norm_triton
from dsv4_kernels.swiglu import swiglu
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.weights import Weight

__all__ = [
    "Projection",
    "check_arguments",
    "fuses",
    "fuses_input_norm",
    "linear_reference",
    "linear_triton",
    "linears_and_norm_reference",
    "linears_and_norm_triton",
    "linears_reference",
    "linears_triton",
    "normed_linears_reference",
    "normed_linears_triton",
    "tile_for",
]


def check_arguments(x: torch.Tensor, weight: Weight, groups: int = 1) -> None:
    n, k = weight.values.shape
    checks.shaped("x", x, torch.bfloat16, None, groups * k)
    checks.contiguous_rows(x=x)
    weight.check_layout()
    if weight.format == "fp4":
        raise ValueError("only the experts take FP4 weights")
    needs_whole_blocks = groups > 1 or weight.format == "fp8"
    if k % dims.GEMM_BLOCK or (needs_whole_blocks and n % (groups * dims.GEMM_BLOCK)):
        raise ValueError(f"widths must be multiples of 128: {groups} of [{n}, {k}]")


def _table(gpu: Gpu, *weights: Weight) -> tiles.Table[LinearTile | None]:
    n = sum(weight.values.shape[0] for weight in weights)
    if any(weight.format == "bf16" for weight in weights):
        if len(weights) > 1:
            return gpu.tiles.linear_joined
        return gpu.tiles.linear_bf16_thin if n <= 512 else gpu.tiles.linear_bf16
    if n <= 4096 and weights[0].values.shape[1] <= 2048:
        return gpu.tiles.linear_small
    has_small_blocks = weights[0].scale_block < dims.GEMM_BLOCK
    if n <= 2048:
        return gpu.tiles.linear_narrow_32 if has_small_blocks else gpu.tiles.linear_narrow
    if n <= 4096:
        return gpu.tiles.linear_medium
    if n <= 8192:
        return gpu.tiles.linear_wide_32 if has_small_blocks else gpu.tiles.linear_wide
    return gpu.tiles.linear_widest_32 if has_small_blocks else gpu.tiles.linear_widest


def tile_for(gpu: Gpu, num_tokens: int, *weights: Weight) -> LinearTile | None:
    return tiles.pick(_table(gpu, *weights), num_tokens)


def fuses(gpu: Gpu, num_tokens: int) -> bool:
    """Whether `linears` fuses the GEMMs of such a batch. If not, streams can overlap them."""
    return tiles.pick(gpu.tiles.linear_joined, num_tokens) is not None


def fuses_input_norm(gpu: Gpu, num_tokens: int) -> bool:
    """Whether `normed_linears` is one launch. If not, `linears_and_norm` may save one."""
    return tiles.pick(gpu.tiles.linear_normed, num_tokens) is not None


def linear_triton(
    gpu: Gpu,
    x: torch.Tensor,
    weight: Weight,
    groups: int = 1,
    swiglu_limit: float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fp8_activations: bool = False,
) -> torch.Tensor:
    """BF16 x [tokens, groups * K], whose rows may be strided, by a contiguous weight [N, K].

    A short batch is one launch, a middling one adds split-K, and a long one goes to BLAS.
    FP8 activations need an FP8 weight with one group, and a BF16 result.
    """
    check_arguments(x, weight, groups)
    projection = Projection(weight, swiglu_limit, out_dtype)
    if fp8_activations:
        if (weight.format, groups, out_dtype) != ("fp8", 1, torch.bfloat16):
            raise ValueError("FP8 activations need an FP8 weight, one group and a BF16 result")
        if gpu.fp8_gemm is not None:
            return fp8.multiply(gpu, x, weight, swiglu_limit)
        x = fp8.rounded(gpu, x)
    tile = tile_for(gpu, len(x), weight)
    if tile is None:
        y = blas.multiply(gpu, x, weight, groups, out_dtype)
        return y if swiglu_limit is None else swiglu(y, swiglu_limit)
    return streamed.multiply(gpu, tile, x, (projection,), groups)[0]


def linears_triton(
    gpu: Gpu, x: torch.Tensor, projections: tuple[Projection, ...]
) -> tuple[torch.Tensor, ...]:
    """BF16 x [tokens, K], whose rows may be strided, by contiguous weights [N, K] of any format.

    They are fused, and share their launches, if `fuses` says so for this batch.
    """
    tile = tile_for(gpu, len(x), *(each.weight for each in projections))
    if tile is None:
        return tuple(
            linear_triton(gpu, x, weight, 1, swiglu_limit, out_dtype)
            for weight, swiglu_limit, out_dtype in projections
        )
    for projection in projections:
        check_arguments(x, projection.weight)
    return streamed.multiply(gpu, tile, x, projections)


def linears_and_norm_triton(
    gpu: Gpu,
    x: torch.Tensor,
    norms: tuple[torch.Tensor, torch.Tensor],
    eps: float,
    projections: tuple[Projection, ...],
) -> tuple[torch.Tensor, ...]:
    """As `linears`. With split-K, the launch that adds the splits normalises too."""
    head, tile = projections[0], tile_for(gpu, len(x), *(each.weight for each in projections))
    if (len(head.weight.values), *head[1:]) != (sum(map(len, norms)), None, torch.bfloat16):
        raise ValueError("the first result must be plain BF16, and as wide as both norms")
    if tile is None:
        first, *others = linears_triton(gpu, x, projections)
        return *rms_norm_triton(gpu, first, norms, eps), *others
    checks.contiguous(first_norm=norms[0], second_norm=norms[1])
    for projection in projections:
        check_arguments(x, projection.weight)
    return streamed.multiply_and_norm(gpu, tile, x, projections, norms, eps)


def normed_linears_triton(
    gpu: Gpu,
    x: torch.Tensor,
    norms: tuple[torch.Tensor, torch.Tensor],
    eps: float,
    projections: tuple[Projection, ...],
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """BF16 x [tokens, K + more], whose rows may be strided, with norms [K] and [more].

    A short batch is one launch, in which each program normalises the input for itself.
    """
    tile = tiles.pick(gpu.tiles.linear_normed, x.shape[0])
    if tile is None:
        first, second = rms_norm_triton(gpu, x, norms, eps)
        return linears_triton(gpu, first, projections), second
    k, second_size = map(len, norms)
    checks.shaped("x", x, torch.bfloat16, None, k + second_size)
    checks.contiguous(first_norm=norms[0], second_norm=norms[1])
    for projection in projections:
        check_arguments(x[:, :k], projection.weight)
    both = streamed.Norms.of(x, norms, eps)
    return streamed.multiply(gpu, tile, x, projections, norms=both), both.second_out_ptr
