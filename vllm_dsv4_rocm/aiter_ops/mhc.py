"""AITER's hyper-connections. The head, and widths that AITER refuses, stay with Triton."""

import functools
from collections.abc import Sequence

import torch
from vllm._aiter_ops import rocm_aiter_ops

from dsv4_kernels import mhc
from dsv4_kernels.cases import Call, Case, Draw, dense, plain
from dsv4_kernels.cases.case import BF16, Observed
from dsv4_kernels.device import Target
from dsv4_kernels.mhc import MhcWeights, Residual
from vllm_dsv4_rocm.aiter_ops.served import arguments
from vllm_dsv4_rocm.runtime import Functions
from vllm_dsv4_rocm.self_check import Check

_POST_GAIN = 2.0


@functools.cache
def _widths() -> frozenset[int]:
    """At any other width, AITER may end the process."""
    # This module asks the GPU for its architecture as it is imported.
    from vllm.models.deepseek_v4.amd.model import _AITER_MHC_FUSED_RMSNORM_SIZES

    return _AITER_MHC_FUSED_RMSNORM_SIZES


def _falls_to_aiter(residual: Residual, weights: MhcWeights | None = None) -> bool:
    head = weights is not None and len(weights.base) == mhc.STREAMS.value
    return residual.streams.shape[2] in _widths() and not head


def mhc_post(y: torch.Tensor, residual: Residual, *, target: Target) -> torch.Tensor:
    if not _falls_to_aiter(residual):
        return mhc.mhc_post(y, residual, target=target)
    return rocm_aiter_ops.mhc_post(y, *residual)


def mhc_step(
    y: torch.Tensor | None, residual: Residual, weights: MhcWeights, *, target: Target
) -> tuple[torch.Tensor, Residual]:
    if not _falls_to_aiter(residual, weights):
        return mhc.mhc_step(y, residual, weights, target=target)
    streams = residual.streams
    projection, scale, base, norm, norm_eps, eps, iterations = weights
    rest = (projection, scale, base, norm_eps, eps, eps, _POST_GAIN, iterations, norm, norm_eps)
    if y is None:
        post, matrix, x = rocm_aiter_ops.mhc_pre(streams, *rest)
    else:
        streams, post, matrix, x = rocm_aiter_ops.mhc_fused_post_pre(y, *residual, *rest)
    return x, Residual(streams, post.squeeze(2), matrix)


def _loosely_mixed(case: Case) -> Case:
    """AITER promises no more than BF16 products, so the mix is judged to that precision."""

    def make(draw: Draw) -> Call:
        call = case.make(draw)

        def observe(result: object) -> dict[str, Observed]:
            seen = call.observe(result)
            return seen | {"mix": seen["mix"]._replace(tolerance=BF16)}

        return Call(call.args, observe)

    return case._replace(make=make) if case.op == "mhc_step" else case


def ops(target: Target) -> Functions:
    return {op.__name__: functools.partial(op, target=target) for op in (mhc_step, mhc_post)}


def checks(target: Target, served: Sequence[Case] = ()) -> list[Check]:
    cases = [
        plain(dense.mhc_step, "Flash, first", 5, 4096, first=True),
        plain(dense.mhc_step, "Flash, between sublayers", 5, 4096),
        plain(dense.mhc_post, "Flash", 5, 4096),
        *(case for case in served if _falls_to_aiter(*arguments(case)[1:])),
    ]
    return [(_loosely_mixed(case), ops(target)[case.op]) for case in cases]
