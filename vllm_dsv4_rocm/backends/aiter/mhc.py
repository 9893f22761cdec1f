"""AITER's hyper-connections. The head, and sizes that AITER refuses, stay with Triton."""

import functools
from collections.abc import Sequence

import torch

from dsv4_kernels.cases import Case, Inputs, Rng, mhc, tensor_case
from dsv4_kernels.cases.case import BF16, Observed
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.mhc import MhcWeights, Residual, mhc_post_triton, mhc_step_triton
from dsv4_kernels.released import FLASH
from vllm_dsv4_rocm.backends.aiter.shapes import arguments
from vllm_dsv4_rocm.backends.interface import Check, Functions
from vllm_dsv4_rocm.compat import vllm_rocm
from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

_POST_MULT = 2.0


def _falls_to_aiter(residual: Residual, weights: MhcWeights | None = None) -> bool:
    is_head = weights is not None and weights.is_head
    return residual.states.shape[2] in vllm_rocm.aiter_mhc_hidden_sizes() and not is_head


def mhc_post(gpu: Gpu, y: torch.Tensor, residual: Residual) -> torch.Tensor:
    if not _falls_to_aiter(residual):
        return mhc_post_triton(gpu, y, residual)
    return rocm_aiter_ops.mhc_post(y, residual.states, residual.post_mix, residual.res_mix)


def mhc_step(
    gpu: Gpu, y: torch.Tensor | None, residual: Residual, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    if not _falls_to_aiter(residual, weights):
        return mhc_step_triton(gpu, y, residual, weights)
    states, post_mix, res_mix = residual
    fn, scale, base, norm, norm_eps, eps, sinkhorn_iters = weights
    # The order in which both of vLLM's wrappers end.
    rest = (fn, scale, base, norm_eps, eps, eps, _POST_MULT, sinkhorn_iters, norm, norm_eps)
    if y is None:
        post, res, x = rocm_aiter_ops.mhc_pre(states, *rest)
    else:
        states, post, res, x = rocm_aiter_ops.mhc_fused_post_pre(
            y, states, post_mix, res_mix, *rest
        )
    return x, Residual(states, post.squeeze(2), res)


def _with_bf16_mixes(case: Case) -> Case:
    """AITER promises no more than BF16 GEMMs, so the mixes are judged to that precision."""

    def make(rng: Rng) -> Inputs:
        inputs = case.make(rng)

        def observe(result: object) -> dict[str, Observed]:
            seen = inputs.observe(result)
            return seen | {"mix": seen["mix"]._replace(tolerance=BF16)}

        return Inputs(inputs.args, observe)

    return case._replace(make=make) if case.op == "mhc_step" else case


def ops(gpu: Gpu) -> Functions:
    return {op.__name__: functools.partial(op, gpu) for op in (mhc_step, mhc_post)}


def checks(gpu: Gpu, served: Sequence[Case] = ()) -> list[Check]:
    served = [case for case in served if case.op in ops(gpu)]
    cases = [
        tensor_case(mhc.mhc_step, "Flash, first", 5, FLASH.hidden_size, first=True),
        tensor_case(mhc.mhc_step, "Flash, between sublayers", 5, FLASH.hidden_size),
        tensor_case(mhc.mhc_post, "Flash", 5, FLASH.hidden_size),
        *(case for case in served if _falls_to_aiter(*arguments(case)[1:])),
    ]
    return [(_with_bf16_mixes(case), ops(gpu)[case.op]) for case in cases]
