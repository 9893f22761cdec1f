"""Cases of the norms and the linears."""

from typing import NamedTuple

import torch

from dsv4_kernels import dims, quant
from dsv4_kernels.cases.case import (
    BF16,
    EPS,
    FLOAT32,
    Case,
    Inputs,
    Observed,
    Served,
    one_result,
    tensor_case,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.ops.linear import Projection
from dsv4_kernels.released import FLASH
from dsv4_kernels.weights import Weight, WeightFormat, fp4_scale_range

SWIGLU_LIMIT = FLASH.swiglu_limit


def weight(
    rng: Rng, format: WeightFormat, *shape: int, scale_block: int = dims.GEMM_BLOCK
) -> Weight:
    """A weight that keeps activations near 1. Every finite code occurs."""
    *experts, n, k = shape
    if format == "bf16":
        return Weight(format, rng.normal(*shape) * k**-0.5)
    shift = k.bit_length() // 2
    if format == "fp4":
        packed = rng.integers(0, 256, *experts, n, k // 2, dtype=torch.uint8)
        groups = (*experts, n, k // dims.FP4_BLOCK)
        exponents = rng.integers(123 - shift, 127 - shift, *groups, dtype=torch.uint8)
        return Weight(format, packed, exponents, fp4_scale_range(packed, exponents)[1])
    codes = rng.integers(0, 256, *shape, dtype=torch.uint8)
    codes.masked_fill_(codes & 0x7F == 0x7F, 0x80)  # NaN becomes -0.
    blocks = (*experts, n // scale_block, k // scale_block)
    exponents = rng.integers(119 - shift, 122 - shift, *blocks, dtype=torch.uint8)
    return Weight(format, codes, quant.decode_ue8m0(exponents))


def rms_norm(rng: Rng, num_tokens: int, *sizes: int, past_4_gib: bool = False) -> Inputs:
    x = rng.strided(rng.heavy_tailed(num_tokens, sum(sizes)), past_4_gib)
    return Inputs(
        (x, tuple(rng.normal(size) for size in sizes), EPS),
        lambda parts: {f"part {i}": Observed(part, BF16) for i, part in enumerate(parts)},
    )


def _tolerance(gated: bool, out_dtype: torch.dtype) -> float:
    if out_dtype == torch.float32:
        return FLOAT32
    # Long batches round the gate and the up projection to BF16 before multiplying them.
    return 2 * BF16 if gated else BF16


def linear(
    rng: Rng,
    format: WeightFormat,
    m: int,
    n: int,
    k: int,
    groups: int = 1,
    *,
    gated: bool = False,
    out_dtype: torch.dtype = torch.bfloat16,
    fp8_activations: bool = False,
    float_scales: bool = False,
    scale_block: int = dims.GEMM_BLOCK,
    past_4_gib: bool = False,
) -> Inputs:
    # Gated rows reach several times the clamp.
    x = rng.strided(rng.normal(m, groups * k) * (16 if gated else 1), past_4_gib)
    if fp8_activations:
        # So that tokens have scales of their own, of which one is the smallest allowed.
        x *= 2.0 ** rng.integers(-6, 1, m, 1)
        x[1:2] = 0
    matrix, limit = (
        weight(rng, format, n, k, scale_block=scale_block),
        SWIGLU_LIMIT if gated else None,
    )
    if float_scales and matrix.scales is not None:
        # As in Flash-Base, they are not powers of two.
        matrix.scales.mul_(1 + rng.floats(*matrix.scales.shape).sigmoid())
    tolerance = _tolerance(gated, out_dtype)
    return one_result(tolerance, x, matrix, groups, limit, out_dtype, fp8_activations)


class Matrix(NamedTuple):
    """The traits of a `Projection`."""

    format: WeightFormat
    n: int
    gated: bool = False
    out_dtype: torch.dtype = torch.bfloat16
    scale_block: int = dims.GEMM_BLOCK

    def projection(self, rng: Rng, k: int) -> Projection:
        limit = SWIGLU_LIMIT if self.gated else None
        matrix = weight(rng, self.format, self.n, k, scale_block=self.scale_block)
        return Projection(matrix, limit, self.out_dtype)


def _observe_results(
    matrices: tuple[Matrix, ...], results: tuple[torch.Tensor, ...]
) -> dict[str, Observed]:
    return {
        f"result {i}": Observed(y, _tolerance(matrix.gated, matrix.out_dtype))
        for i, (matrix, y) in enumerate(zip(matrices, results, strict=True))
    }


def linears(rng: Rng, m: int, k: int, *matrices: Matrix, past_4_gib: bool = False) -> Inputs:
    gain = 16 if any(matrix.gated for matrix in matrices) else 1
    x = rng.strided(rng.normal(m, k) * gain, past_4_gib)
    projections = tuple(matrix.projection(rng, k) for matrix in matrices)
    return Inputs((x, projections), lambda results: _observe_results(matrices, results))


def linears_and_norm(rng: Rng, m: int, k: int, second_size: int, *matrices: Matrix) -> Inputs:
    x = rng.strided(rng.normal(m, k) * rng.normal(m, 1).exp(), False)
    norms = (rng.normal(matrices[0].n - second_size), rng.normal(second_size))

    def observe(results: tuple[torch.Tensor, ...]) -> dict[str, Observed]:
        # The parts are rounded before their norm and again after it.
        parts = {f"part {i}": Observed(part, 2 * BF16) for i, part in enumerate(results[:2])}
        return parts | _observe_results(matrices[1:], results[2:])

    return Inputs((x, norms, EPS, tuple(matrix.projection(rng, k) for matrix in matrices)), observe)


def normed_linears(
    rng: Rng, m: int, k: int, second_size: int, *matrices: Matrix, past_4_gib: bool = False
) -> Inputs:
    # Each token and each part has a magnitude of its own.
    parts = [rng.normal(m, size) * rng.normal(m, 1).exp() for size in (k, second_size)]
    x = rng.strided(torch.cat(parts, 1), past_4_gib)
    norms = (rng.normal(k), rng.normal(second_size))

    def observe(result: tuple[tuple[torch.Tensor, ...], torch.Tensor]) -> dict[str, Observed]:
        results, second = result
        return _observe_results(matrices, results) | {"second part": Observed(second, BF16)}

    return Inputs((x, norms, EPS, tuple(matrix.projection(rng, k) for matrix in matrices)), observe)


_OF_ATTENTION = (
    Matrix("fp8", 256),
    Matrix("bf16", 128, out_dtype=torch.float32),
    Matrix("bf16", 20),
)
_OF_MOE = (Matrix("bf16", 42, out_dtype=torch.float32), Matrix("fp8", 256, gated=True))
_QUERIES = (Matrix("fp8", 256), Matrix("fp8", 128))

CASES = [
    tensor_case(rms_norm, "query and KV", 5, 1536, 512, quick=True),
    tensor_case(rms_norm, "one part", 3, 384),
    tensor_case(rms_norm, "past 4 GiB", 4, 128, 512, past_4_gib=True),
    tensor_case(rms_norm, "empty", 0, 128, 512),
    tensor_case(linear, "FP8", "fp8", 3, 256, 1024, quick=True),
    tensor_case(linear, "FP8, odd blocks", "fp8", 37, 128, 384),
    tensor_case(linear, "FP8, shared inputs", "fp8", 4, 128, 4096),
    tensor_case(
        linear, "FP8, shared inputs, 40 tokens", "fp8", 40, 256, 4096, groups=2, quick=True
    ),
    tensor_case(linear, "BF16, compressor", "bf16", 20, 1024, 256, out_dtype=torch.float32),
    tensor_case(linear, "FP8, widest", "fp8", 70, 8320, 128),
    tensor_case(linear, "FP8, medium", "fp8", 2, 2176, 256),
    tensor_case(linear, "FP8, wide", "fp8", 20, 4224, 128),
    tensor_case(linear, "FP8, long", "fp8", 1100, 256, 256, quick=True),
    tensor_case(linear, "FP8, blocks of 32", "fp8", 3, 128, 256, scale_block=32),
    tensor_case(linear, "FP8, blocks of 32, drafted", "fp8", 5, 640, 256, scale_block=32),
    tensor_case(linear, "FP8, blocks of 32, split", "fp8", 28, 128, 4096, scale_block=32),
    tensor_case(linear, "FP8, blocks of 32, gated", "fp8", 1, 256, 640, gated=True, scale_block=32),
    tensor_case(
        linear,
        "FP8 activations, blocks of 32",
        "fp8",
        60,
        256,
        384,
        fp8_activations=True,
        scale_block=32,
    ),
    tensor_case(linear, "FP8, blocks of 32, long", "fp8", 1100, 128, 128, scale_block=32),
    tensor_case(linear, "wo_a", "fp8", 5, 256, 512, groups=2, quick=True),
    tensor_case(linear, "wo_a, long", "fp8", 1100, 256, 256, groups=2),
    tensor_case(linear, "wo_a in BF16", "bf16", 5, 256, 512, groups=2),
    tensor_case(linear, "clamped SwiGLU", "fp8", 7, 512, 512, gated=True, quick=True),
    tensor_case(linear, "clamped SwiGLU, long", "fp8", 1100, 256, 128, gated=True),
    tensor_case(linear, "gate of 170", "bf16", 4, 170, 512, out_dtype=torch.float32),
    tensor_case(linear, "gate of 170, long", "bf16", 1100, 170, 128, out_dtype=torch.float32),
    tensor_case(linear, "past 4 GiB", "fp8", 4, 128, 128, past_4_gib=True),
    tensor_case(linear, "empty", "fp8", 0, 128, 128),
    tensor_case(
        linear,
        "FP8 activations",
        "fp8",
        60,
        256,
        384,
        fp8_activations=True,
        float_scales=True,
        quick=True,
    ),
    tensor_case(
        linear, "FP8 activations, gated", "fp8", 1100, 256, 256, gated=True, fp8_activations=True
    ),
    tensor_case(linears, "attention's", 2, 1024, *_OF_ATTENTION, quick=True),
    tensor_case(linears, "the MoE's", 7, 512, *_OF_MOE),
    tensor_case(linears, "the MoE's, shared inputs", 40, 4096, *_OF_MOE),
    tensor_case(linears, "long", 1100, 128, *_OF_MOE),
    tensor_case(linears, "empty", 0, 128, *_OF_MOE),
    tensor_case(linears_and_norm, "split", 3, 4096, 64, *_OF_ATTENTION, quick=True),
    tensor_case(linears_and_norm, "split, 28 tokens", 28, 4096, 160, *_OF_ATTENTION),
    tensor_case(linears_and_norm, "alone", 20, 256, 128, Matrix("fp8", 256)),
    tensor_case(linears_and_norm, "long", 1100, 128, 64, *_OF_ATTENTION),
    tensor_case(linears_and_norm, "empty", 0, 128, 64, *_OF_ATTENTION),
    tensor_case(normed_linears, "both queries", 2, 1536, 512, *_QUERIES, quick=True),
    tensor_case(normed_linears, "past 4 GiB", 7, 384, 128, Matrix("bf16", 72), past_4_gib=True),
    tensor_case(normed_linears, "long", 70, 128, 512, *_QUERIES),
    tensor_case(normed_linears, "empty", 0, 1536, 512, *_QUERIES),
]


def _served_rms_norm(x: torch.Tensor, weights: tuple[torch.Tensor, ...], _: float) -> Case:
    sizes = [len(part) for part in weights]
    return tensor_case(rms_norm, f"widths {sizes}", len(x), *sizes)


def _served_linear(
    x: torch.Tensor,
    matrix: Weight,
    groups: int,
    swiglu_limit: float | None,
    out_dtype: torch.dtype,
    fp8_activations: bool,
) -> Case:
    (n, k), gated = matrix.values.shape, swiglu_limit is not None
    name = f"{matrix.format} {n} x {k}{', FP8 activations' if fp8_activations else ''}"
    return tensor_case(
        linear,
        name,
        matrix.format,
        len(x),
        n,
        k,
        groups,
        gated=gated,
        out_dtype=out_dtype,
        fp8_activations=fp8_activations,
        scale_block=matrix.scale_block,
    )


def _matrices(projections: tuple[Projection, ...]) -> tuple[str, list[Matrix]]:
    """A name for them all, and the traits of each."""
    matrices = [
        Matrix(
            matrix.format,
            len(matrix.values),
            swiglu_limit is not None,
            out_dtype,
            matrix.scale_block,
        )
        for matrix, swiglu_limit, out_dtype in projections
    ]
    rows = " + ".join(f"{matrix.format} {matrix.n}" for matrix in matrices)
    return f"({rows}) x {projections[0].weight.values.shape[1]}", matrices


def _served_linears(x: torch.Tensor, projections: tuple[Projection, ...]) -> Case:
    name, matrices = _matrices(projections)
    return tensor_case(linears, name, *x.shape, *matrices)


def _served_linears_and_norm(
    x: torch.Tensor, norms: tuple[torch.Tensor, ...], _: float, projections: tuple[Projection, ...]
) -> Case:
    name, matrices = _matrices(projections)
    return tensor_case(linears_and_norm, name, *x.shape, len(norms[1]), *matrices)


def _served_normed_linears(
    x: torch.Tensor, norms: tuple[torch.Tensor, ...], _: float, projections: tuple[Projection, ...]
) -> Case:
    name, matrices = _matrices(projections)
    return tensor_case(normed_linears, name, len(x), *map(len, norms), *matrices)


SERVED: Served = {
    "rms_norm": _served_rms_norm,
    "linear": _served_linear,
    "linears": _served_linears,
    "linears_and_norm": _served_linears_and_norm,
    "normed_linears": _served_normed_linears,
}
