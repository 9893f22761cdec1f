"""How one call multiplies the experts' weights: the tiles, the methods and the rows' form."""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl

from dsv4_kernels import dims, quant, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant, constants
from dsv4_kernels.ops.experts.gemm_step import GemmMethod, GemmTile, MethodName
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.ops.experts.staging import Staging, hidden_gain
from dsv4_kernels.tiles.experts import MEDIUM_K, NARROW_K, ExpertTile
from dsv4_kernels.weights import WeightFormat

MAX_CONVERTED_BYTES = 640 << 20
"""The most scratch for FP4 weights as FP8. One rank's gate and up at Flash's EP8 take 512 MiB."""

_PAST_SUBNORMALS = 2.0**10
"""It lifts FP16's smallest subnormal to its smallest normal number."""


class Gemm(NamedTuple):
    tile: ExpertTile
    block_k: int
    slices: int
    """See `gemm_step.diagonal`."""
    method_name: MethodName
    staging: Staging
    weight_gain: float = 1.0
    """A power of two that multiplies FP4 weights in FP16, and divides the GEMM's result."""

    @property
    def method(self) -> GemmMethod:
        return _method(self.method_name, self.staging, self.weight_gain, self.tile.cache_modifier)

    def fitted(self, tile: ExpertTile, block_n: int) -> GemmTile:
        """`tile` is this GEMM's own, or its tail. `block_n` divides the rows of the weights."""
        return constants(
            GemmTile,
            BLOCK_M=tile.block_m,
            BLOCK_N=block_n,
            BLOCK_K=self.block_k,
            SLICES=self.slices,
            NUM_STAGES=tile.num_stages,
        )


@functools.cache
def _method(name: MethodName, staging: Staging, weight_gain: float, cache: str) -> GemmMethod:
    """Only kernels that stage their own rows read their type, and those rows have 16 bits."""
    triton_type = tl.bfloat16 if staging.dtype == torch.bfloat16 else tl.float16
    return GemmMethod(*map(constant, (name, triton_type, staging.gain, weight_gain, cache)))


class Plan(NamedTuple):
    gpu: Gpu
    up: Gemm
    down: Gemm
    fp8_activations: bool
    converts: bool
    """Whether the weights are first converted from FP4 to FP8."""

    @property
    def tile_rows(self) -> int:
        return self.up.tile.block_m // self.up.slices

    @property
    def hidden(self) -> Staging:
        """How the first GEMM stores its rows. FP8 needs a row's maximum, so it comes later."""
        return Staging(torch.bfloat16, 1) if self.fp8_activations else self.down.staging


def gemm(gpu: Gpu, format: WeightFormat, k: int, tile: ExpertTile, slices: int = 1) -> Gemm:
    """For 16-bit rows of k channels."""
    # An FP8 step has one scale for each row.
    block_k = math.gcd(tile.block_k, dims.GEMM_BLOCK if format == "fp8" else k)
    slices = math.gcd(slices, k // block_k)
    method: MethodName = "fp4_joined" if tile.joins_planes else "fp4_words"
    staging = Staging(torch.float16, 1)
    if format == "bf16":
        method, staging = "plain", Staging(torch.bfloat16, 1)
    elif format == "fp8":
        method = "fp8_casts" if gpu.fp8_casts else "fp8_bits"
    elif gpu.fp4_dot:
        method = "fp4_dot"
    else:
        # AMD GPUs shift both halves of a register at once. On NVIDIA's, Triton 3.6 miscompiles
        # a dot of `fp4_words` that is only 16 deep (triton-lang/triton#11691).
        if gpu.is_amd or (method == "fp4_words" and block_k == 64):
            method = "fp4_halves"
        staging = staging._replace(plane_size=block_k // 4)
    is_lifted = gpu.flushes_fp16 and method == "fp4_halves"
    return Gemm(tile, block_k, slices, method, staging, _PAST_SUBNORMALS if is_lifted else 1.0)


def down_gemm(gpu: Gpu, weights: ExpertWeights, tile: ExpertTile) -> Gemm:
    down = gemm(gpu, weights.w2.format, weights.intermediate_size, tile)
    if gpu.flushes_fp16 and down.staging.dtype == torch.float16:
        return down._replace(staging=down.staging._replace(gain=hidden_gain(weights.swiglu_limit)))
    return down


def _fp8_gemm(gpu: Gpu, format: WeightFormat, k: int, tile: ExpertTile, converts: bool) -> Gemm:
    assert gpu.fp8_gemm is not None
    in_fp8 = gemm(gpu, format, k, tile)._replace(staging=Staging(quant.FP8_TYPES[gpu.fp8_gemm], 1))
    return in_fp8._replace(method_name="plain") if converts else in_fp8


def expected_rows(weights: ExpertWeights, num_pairs: int) -> int:
    """How many of these (token, choice) pairs each expert gets, if routing is even."""
    return dims.cdiv(num_pairs, weights.num_local_experts * weights.ep_size)


def gains_from_fp8(gpu: Gpu, weights: ExpertWeights, num_pairs: int) -> bool:
    """Whether FP8 activations make the experts faster, on a GPU that multiplies FP8."""
    w13, rows, thresholds = weights.w13, expected_rows(weights, num_pairs), gpu.tiles.thresholds
    if w13.format == "fp4" and not gpu.fp4_dot:
        fits = 2 * w13.values.numel() <= MAX_CONVERTED_BYTES
        return fits and rows >= thresholds.min_rows_to_convert
    return w13.format != "bf16" and rows >= thresholds.min_fp8_rows


def make_plan(
    gpu: Gpu, weights: ExpertWeights, expected_m: int, num_pairs: int, fp8_activations: bool = False
) -> Plan:
    """`expected_m` is a guess at each expert's rows, and `num_pairs` one at their sum."""
    format, hidden_size, size = weights.w2.format, weights.hidden_size, weights.intermediate_size
    if hidden_size % dims.GEMM_BLOCK or size % dims.GEMM_BLOCK:
        raise ValueError(f"widths must be multiples of 128: {hidden_size}, {size}")
    if fp8_activations and format == "bf16":
        raise ValueError("FP8 activations need quantized experts")
    if fp8_activations and gpu.fp8_gemm is not None:
        converts = format == "fp4" and not gpu.fp4_dot
        table = gpu.tiles.experts_fp8_rows if format == "fp4" else gpu.tiles.experts
        tile = tiles.pick(table, expected_m)
        up, down = (_fp8_gemm(gpu, format, k, tile, converts) for k in (hidden_size, size))
        return Plan(gpu, up, down, True, converts)
    up_table = down_table = gpu.tiles.experts_fp4 if format == "fp4" else gpu.tiles.experts
    if format == "fp4" and size <= NARROW_K:
        down_table = gpu.tiles.experts_fp4_narrow
    elif format == "fp4" and size <= MEDIUM_K:
        down_table = gpu.tiles.experts_fp4_medium
    tile, down_tile = tiles.pick(up_table, expected_m), tiles.pick(down_table, expected_m)
    weight_rows = min(num_pairs, weights.num_local_experts) * 2 * size
    is_thin = weight_rows < gpu.tiles.thresholds.min_rows_per_cu * gpu.compute_units
    up = gemm(gpu, format, hidden_size, tile, tile.slices if is_thin else 1)
    if fp8_activations:
        # This GPU cannot multiply FP8. As FP16, no rounded value is subnormal, or needs a gain.
        return Plan(gpu, up, gemm(gpu, format, size, down_tile), True, False)
    return Plan(gpu, up, down_gemm(gpu, weights, down_tile), False, False)
