"""AITER's block-FP8 product. Unlike ours, it quantises the activations too."""

import torch
from vllm._aiter_ops import rocm_aiter_ops

from dsv4_kernels.cases import Call, Case, Draw, dense
from dsv4_kernels.device import Target
from dsv4_kernels.linear import Weight
from dsv4_kernels.quant import FP8_BLOCK
from dsv4_kernels.swiglu import swiglu
from vllm_dsv4_rocm.self_check import Check, Functions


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
    if ocp and rocm_aiter_ops.is_triton_gemm_w8a8_tuned(*values.shape):
        gemm = rocm_aiter_ops.triton_gemm_a8w8_blockscale
    codes, steps = rocm_aiter_ops.group_fp8_quant(x, FP8_BLOCK)
    y = gemm(codes, values, steps, scales, [FP8_BLOCK, FP8_BLOCK], x.dtype)
    return y if limit is None else swiglu(y, limit)


def _lossless(draw: Draw, tokens: int, gated: bool) -> Call:
    """Inputs that FP8 holds exactly, so that the usual tolerance applies."""
    call = dense.linear(draw, "fp8", tokens, 1024, 4096, gated=gated)
    x = call.args[0]
    x.copy_(x.sign() * 2.0 ** draw.integers(-2, 2, *x.shape))
    return call


def ops(target: Target) -> Functions:
    """None: a layer has to prepare its weight first, so it calls `product` itself."""
    return {}


def checks(target: Target) -> list[Check]:
    def linear(x: torch.Tensor, weight: Weight, _: int, limit: float, __: object) -> torch.Tensor:
        return product(x, prepare(weight, target), limit)

    return [
        (Case("linear", "lossless inputs", lambda draw: _lossless(draw, 3, False)), linear),
        (Case("linear", "lossless inputs, gated", lambda draw: _lossless(draw, 70, True)), linear),
    ]
