"""Cases of the norms, the linears and the hyper-connections."""

from typing import NamedTuple

import torch

from dsv4_kernels import dims, quant
from dsv4_kernels.cases.case import (
    BF16,
    EPS,
    EXACT,
    FLOAT32,
    Case,
    Inputs,
    Observed,
    Served,
    one_result,
    tensor_case,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.linear import Projection
from dsv4_kernels.ops.mhc import MhcWeights, Residual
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


def _residual(rng: Rng, num_tokens: int, hidden_size: int) -> tuple[torch.Tensor, Residual]:
    post_mix = rng.floats(num_tokens, HC_MULT).sigmoid()
    res_mix = rng.floats(num_tokens, HC_MULT, HC_MULT).sigmoid()
    y = rng.normal(num_tokens, hidden_size)
    return y, Residual(rng.normal(num_tokens, HC_MULT, hidden_size) * 3, post_mix, res_mix)


def _on_grid(x: torch.Tensor | None, steps: int) -> torch.Tensor:
    assert x is not None
    return x.mul(steps).round() / steps


def mhc_post(rng: Rng, num_tokens: int, hidden_size: int) -> Inputs:
    return one_result(BF16, *_residual(rng, num_tokens, hidden_size))


def mhc_step(
    rng: Rng,
    num_tokens: int,
    hidden_size: int,
    first: bool = False,
    head: bool = False,
    norm: bool = True,
    sinkhorn_iters: int = 20,
) -> Inputs:
    y, residual = _residual(rng, num_tokens, hidden_size)
    # On a coarse grid the mixing is exact, so both sides project the very same states.
    y, residual = _on_grid(y, 8), Residual(*map(_on_grid, residual, (8, 64, 64)))
    num_logits = HC_MULT if head else (2 + HC_MULT) * HC_MULT
    weights = MhcWeights(
        fn=rng.floats(num_logits, HC_MULT * hidden_size) / (2 * hidden_size**0.5),
        scale=rng.floats(1 if head else 3) / 4 + 1,
        base=rng.floats(num_logits),
        norm=rng.normal(hidden_size) if norm else None,
        norm_eps=EPS,
        eps=EPS,
        sinkhorn_iters=sinkhorn_iters,
    )

    def observe(result: tuple[torch.Tensor, Residual]) -> dict[str, Observed]:
        x, (states, post_mix, res_mix) = result
        # x is rounded before its norm and again after it.
        observed = {"x": Observed(x, 2 * BF16), "states": Observed(states, EXACT)}
        if post_mix is not None and res_mix is not None:
            observed["mix"] = Observed(torch.cat((post_mix, res_mix.flatten(1)), 1), FLOAT32)
        return observed

    args = (None, Residual(residual.states)) if first else (y, residual)
    return Inputs((*args, weights), observe)


def _pre_mix(rng: Rng, num_tokens: int) -> torch.Tensor:
    return rng.floats(num_tokens, HC_MULT).sigmoid()


def delayed_mhc_step(
    rng: Rng, num_tokens: int, hidden_size: int, first: bool = False, sinkhorn_iters: int = 20
) -> Inputs:
    plain = mhc_step(rng, num_tokens, hidden_size, first, sinkhorn_iters=sinkhorn_iters)
    y, residual, weights = plain.args

    def observe(result: tuple[torch.Tensor, Residual, torch.Tensor]) -> dict[str, Observed]:
        return plain.observe(result[:2]) | {"pre mix": Observed(result[2], FLOAT32)}

    return Inputs((y, residual, _pre_mix(rng, num_tokens), weights), observe)


def mhc_input(
    rng: Rng, num_tokens: int, hidden_size: int, first: bool = False, norm: bool = True
) -> Inputs:
    y, residual, weights = mhc_step(rng, num_tokens, hidden_size, first, norm=norm).args
    return Inputs(
        (y, residual, _pre_mix(rng, num_tokens), weights.norm, EPS),
        lambda result: {"x": Observed(result[0], 2 * BF16), "states": Observed(result[1], EXACT)},
    )


def mhc_mixes(rng: Rng, num_tokens: int, hidden_size: int, sinkhorn_iters: int = 20) -> Inputs:
    plain = mhc_step(rng, num_tokens, hidden_size, True, sinkhorn_iters=sinkhorn_iters)
    _, residual, weights = plain.args

    def observe(result: tuple[Residual, torch.Tensor]) -> dict[str, Observed]:
        (_, post_mix, res_mix), pre_mix = result
        assert post_mix is not None and res_mix is not None
        return {"mix": Observed(torch.cat((pre_mix, post_mix, res_mix.flatten(1)), 1), FLOAT32)}

    return Inputs((residual.states, weights), observe)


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
    tensor_case(mhc_step, "between sublayers", 5, 384, quick=True),
    tensor_case(mhc_step, "first", 18, 128, first=True),
    tensor_case(mhc_step, "head", 3, 256, head=True),
    tensor_case(mhc_step, "long, with no norm", 260, 128, head=True, norm=False),
    tensor_case(mhc_step, "many splits", 6, 1280),
    tensor_case(mhc_step, "one token", 1, 640),
    tensor_case(mhc_step, "empty", 0, 128),
    tensor_case(delayed_mhc_step, "between sublayers", 5, 384, quick=True),
    tensor_case(delayed_mhc_step, "first", 18, 128, first=True),
    tensor_case(delayed_mhc_step, "one token", 1, 640),
    tensor_case(delayed_mhc_step, "long", 260, 256),
    tensor_case(delayed_mhc_step, "empty", 0, 128),
    tensor_case(mhc_input, "ragged", 19, 384, quick=True),
    tensor_case(mhc_input, "first", 2, 128, first=True),
    tensor_case(mhc_input, "a draft's head", 3, 640, norm=False),
    tensor_case(mhc_input, "empty", 0, 128),
    tensor_case(mhc_mixes, "ragged", 19, 384, quick=True),
    tensor_case(mhc_mixes, "one token", 1, 640),
    tensor_case(mhc_mixes, "empty", 0, 128),
    tensor_case(mhc_post, "ragged", 19, 384, quick=True),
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


def _served_mhc_step(y: torch.Tensor | None, residual: Residual, weights: MhcWeights) -> Case:
    num_tokens, _, hidden_size = residual.states.shape
    traits = {"first": y is None, "head": weights.is_head, "norm": weights.norm is not None}
    name = ", ".join(trait for trait, present in traits.items() if present)
    return tensor_case(
        mhc_step, name, num_tokens, hidden_size, **traits, sinkhorn_iters=weights.sinkhorn_iters
    )


def _served_delayed_mhc_step(
    y: torch.Tensor | None, residual: Residual, _: torch.Tensor, weights: MhcWeights
) -> Case:
    (num_tokens, _copies, hidden_size), first = residual.states.shape, y is None
    name, iterations = "first" if first else "later", weights.sinkhorn_iters
    return tensor_case(delayed_mhc_step, name, num_tokens, hidden_size, first, iterations)


def _served_mhc_input(
    y: torch.Tensor | None,
    residual: Residual,
    _: torch.Tensor,
    norm: torch.Tensor | None,
    *__: object,
) -> Case:
    (num_tokens, _copies, hidden_size), first = residual.states.shape, y is None
    name = ("first" if first else "later") + ("" if norm is None else ", norm")
    return tensor_case(mhc_input, name, num_tokens, hidden_size, first, norm is not None)


def _served_mhc_mixes(states: torch.Tensor, weights: MhcWeights) -> Case:
    num_tokens, _, size = states.shape
    return tensor_case(mhc_mixes, f"width {size}", num_tokens, size, weights.sinkhorn_iters)


def _served_mhc_post(y: torch.Tensor, _: Residual) -> Case:
    return tensor_case(mhc_post, f"width {y.shape[1]}", *y.shape)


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
    "mhc_step": _served_mhc_step,
    "mhc_post": _served_mhc_post,
    "delayed_mhc_step": _served_delayed_mhc_step,
    "mhc_input": _served_mhc_input,
    "mhc_mixes": _served_mhc_mixes,
    "linear": _served_linear,
    "linears": _served_linears,
    "linears_and_norm": _served_linears_and_norm,
    "normed_linears": _served_normed_linears,
}
