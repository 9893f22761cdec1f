"""AITER's block-FP8 product. Unlike ours, it quantises the activations too."""

from collections.abc import Sequence

import torch
from vllm._aiter_ops import rocm_aiter_ops

from dsv4_kernels.cases import Call, Case, Draw, dense, plain
from dsv4_kernels.device import Target
from dsv4_kernels.linear import Weight
from dsv4_kernels.quant import FP8_BLOCK
from dsv4_kernels.swiglu import swiglu
from vllm_dsv4_rocm.aiter_ops.served import arguments
from vllm_dsv4_rocm.runtime import Functions
from vllm_dsv4_rocm.self_check import Check

# AITER's Triton product is compiled again for each number of tiles. Up to vLLM's usual largest
# graph, batches come in a few sizes that are built before capture. Longer ones come in any size.
_MOST_TRITON_ROWS = 512


def prepare(weight: Weight, target: Target) -> Weight:
    """The same memory in the target's dialect. `weight` keeps its value, so this can repeat."""
    values, scales, _ = weight
    assert scales is not None
    if target.fp8_dot != "fnuz":
        return Weight(values.view(torch.float8_e4m3fn), scales)
    return Weight(values.masked_fill_(values == 0x80, 0).view(torch.float8_e4m3fnuz), 2 * scales)


def product(x: torch.Tensor, ready: Weight, limit: float | None) -> torch.Tensor:
    """The `linear` op, for one group and a weight from `prepare`."""
    values, scales, _ = ready
    gemm = rocm_aiter_ops.gemm_a8w8_blockscale
    ocp = values.dtype == torch.float8_e4m3fn
    few = len(x) <= _MOST_TRITON_ROWS
    if ocp and few and rocm_aiter_ops.is_triton_gemm_w8a8_tuned(*values.shape):
        gemm = rocm_aiter_ops.triton_gemm_a8w8_blockscale
    codes, steps = rocm_aiter_ops.group_fp8_quant(x, FP8_BLOCK)
    y = gemm(codes, values, steps, scales, [FP8_BLOCK, FP8_BLOCK], x.dtype)
    return y if limit is None else swiglu(y, limit)


def _lossless(case: Case) -> Case:
    """With inputs that FP8 holds exactly, so that the usual tolerance applies."""

    def make(draw: Draw) -> Call:
        call = case.make(draw)
        x = call.args[0]
        x.copy_(x.sign() * 2.0 ** draw.integers(-2, 2, *x.shape))
        return call

    return case._replace(name=f"{case.name}, lossless inputs", make=make)


def _falls_to_aiter(case: Case) -> bool:
    x, weight, groups, _, dtype = arguments(case)
    return weight.scales is not None and groups == 1 and dtype == x.dtype


def ops(target: Target) -> Functions:
    """None: a layer has to prepare its weight first, so it calls `product` itself."""
    return {}


def checks(target: Target, served: Sequence[Case] = ()) -> list[Check]:
    def linear(x: torch.Tensor, weight: Weight, _: int, limit: float, __: object) -> torch.Tensor:
        return product(x, prepare(weight, target), limit)

    cases = [
        plain(dense.linear, "FP8", "fp8", 3, 1024, 4096),
        plain(dense.linear, "FP8, gated", "fp8", 70, 1024, 4096, gated=True),
        *filter(_falls_to_aiter, served),
    ]
    return [(_lossless(case), linear) for case in cases]
