"""AITER's hyper-connections. The head, and widths that AITER refuses, stay with Triton."""

import functools

import torch
from vllm._aiter_ops import rocm_aiter_ops

from dsv4_kernels import mhc
from dsv4_kernels.cases import Call, Case, Draw, dense, plain
from dsv4_kernels.cases.case import BF16, Observed
from dsv4_kernels.device import Target
from dsv4_kernels.mhc import MhcWeights, Residual
from vllm_dsv4_rocm.self_check import Check, Functions

_WIDTH_STEP = 256
_POST_GAIN = 2.0


def mhc_post(y: torch.Tensor, residual: Residual, *, target: Target) -> torch.Tensor:
    if y.shape[1] % _WIDTH_STEP:
        return mhc.mhc_post(y, residual, target=target)
    return rocm_aiter_ops.mhc_post(y, *residual)


def mhc_step(
    y: torch.Tensor | None, residual: Residual, weights: MhcWeights, *, target: Target
) -> tuple[torch.Tensor, Residual]:
    streams = residual.streams
    if streams.shape[2] % _WIDTH_STEP or len(weights.base) == mhc.STREAMS.value:
        return mhc.mhc_step(y, residual, weights, target=target)
    projection, scale, base, norm, norm_eps, eps, iterations = weights
    rest = (projection, scale, base, norm_eps, eps, eps, _POST_GAIN, iterations, norm, norm_eps)
    if y is None:
        post, matrix, x = rocm_aiter_ops.mhc_pre(streams, *rest)
    else:
        streams, post, matrix, x = rocm_aiter_ops.mhc_fused_post_pre(y, *residual, *rest)
    return x, Residual(streams, post.squeeze(2), matrix)


def _step_case(draw: Draw, first: bool) -> Call:
    """AITER promises no more than BF16 products, so the mix is judged to that precision."""
    call = dense.mhc_step(draw, 5, 4096, first)

    def observe(result: object) -> dict[str, Observed]:
        seen = call.observe(result)
        return seen | {"mix": seen["mix"]._replace(tolerance=BF16)}

    return Call(call.args, observe)


def ops(target: Target) -> Functions:
    return {op.__name__: functools.partial(op, target=target) for op in (mhc_step, mhc_post)}


def checks(target: Target) -> list[Check]:
    cases = [
        Case("mhc_step", "Flash, first", functools.partial(_step_case, first=True)),
        Case("mhc_step", "Flash, between sublayers", functools.partial(_step_case, first=False)),
        plain(dense.mhc_post, "Flash", 5, 4096),
    ]
    return [(case, ops(target)[case.op]) for case in cases]
