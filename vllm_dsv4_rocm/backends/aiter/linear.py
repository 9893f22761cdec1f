"""AITER's block-FP8 GEMM, for the linear method. Unlike ours, it quantizes the activations too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsv4_kernels.cases import Case, Inputs, Rng, dense, tensor_case
from dsv4_kernels.dims import GEMM_BLOCK
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.swiglu import swiglu
from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm.backends.aiter.shapes import arguments
from vllm_dsv4_rocm.backends.interface import Check, Functions
from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

# AITER's Triton GEMM is compiled again for each number of tiles. Up to vLLM's usual largest
# graph, batches come in a few sizes that are built before capture. Longer ones come in any size.
_MAX_TRITON_ROWS = 512


class PreparedWeight(NamedTuple):
    values: torch.Tensor
    """In the GPU's own FP8 type."""
    scales: torch.Tensor


def prepare_in_place(gpu: Gpu, weight: Weight) -> PreparedWeight:
    """The same memory in the GPU's FP8 format. `weight` keeps its value, so this can repeat."""
    assert weight.scales is not None
    weight.require_whole_scale_blocks("AITER's linears")
    if gpu.fp8_dot != "fnuz":
        return PreparedWeight(weight.values.view(torch.float8_e4m3fn), weight.scales)
    weight.values.masked_fill_(weight.values == 0x80, 0)
    return PreparedWeight(weight.values.view(torch.float8_e4m3fnuz), 2 * weight.scales)


def gemm(x: torch.Tensor, weight: PreparedWeight, swiglu_limit: float | None) -> torch.Tensor:
    """The `linear` op, for one group."""
    function = rocm_aiter_ops.gemm_a8w8_blockscale
    may_use_triton = weight.values.dtype == torch.float8_e4m3fn and len(x) <= _MAX_TRITON_ROWS
    if may_use_triton and rocm_aiter_ops.is_triton_gemm_w8a8_tuned(*weight.values.shape):
        function = rocm_aiter_ops.triton_gemm_a8w8_blockscale
    codes, scales = rocm_aiter_ops.group_fp8_quant(x, GEMM_BLOCK)
    y = function(codes, weight.values, scales, weight.scales, [GEMM_BLOCK, GEMM_BLOCK], x.dtype)
    return y if swiglu_limit is None else swiglu(y, swiglu_limit)


def _lossless(case: Case) -> Case:
    """With inputs that FP8 holds exactly, so that the usual tolerance applies."""

    def make(rng: Rng) -> Inputs:
        inputs = case.make(rng)
        x = inputs.args[0]
        x.copy_(x.sign() * 2.0 ** rng.integers(-2, 2, *x.shape))
        return inputs

    return case._replace(name=f"{case.name}, lossless inputs", make=make)


def _falls_to_aiter(case: Case) -> bool:
    if case.op != "linear":
        return False
    x, weight, groups, _, out_dtype, _ = arguments(case)
    return weight.format == "fp8" and groups == 1 and out_dtype == x.dtype


def ops(gpu: Gpu) -> Functions:
    """None: a layer has to prepare its weight first, so it calls `gemm` itself."""
    return {}


def checks(gpu: Gpu, served: Sequence[Case] = ()) -> list[Check]:
    def linear(x: torch.Tensor, weight: Weight, _: int, limit: float, *__: object) -> torch.Tensor:
        return gemm(x, prepare_in_place(gpu, weight), limit)

    cases = [
        tensor_case(dense.linear, "FP8", "fp8", 3, 1024, 4096),
        tensor_case(dense.linear, "FP8, gated", "fp8", 70, 1024, 4096, gated=True),
        *filter(_falls_to_aiter, served),
    ]
    return [(_lossless(case), linear) for case in cases]
