"""The self-check of AITER's experts, which run only in a loaded layer.

The layer has this rank's widths and a few experts, and talks to no other rank. AITER looks its
tuned kernels up by the number of experts too, so the full layer may get others of the same kind.
"""

import dataclasses
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import set_default_torch_dtype

from dsv4_kernels.cases import Draw, dense
from dsv4_kernels.experts import Experts, combine_reference, experts_reference
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.aiter_ops import experts
from vllm_dsv4_rocm.checkpoint.spec import BLOCK, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.router import GateLayer, Router
from vllm_dsv4_rocm.runtime import Runtime

TOLERANCE = 2**-4
"""The most that a row may miss by, as a share of its length.

AITER rounds the inputs of both products to MXFP8. Those of the first are drawn so that it holds
them exactly. E4M3 moves each input of the second by at most 2**-4 of its size, and by under half
of that on average. Through random weights, the row moves by the same share as its inputs.
"""

_SPARE_EXPERTS = 2
# AITER has other kernels for one token, for a decode step and for a prefill.
_BATCHES = (1, 24, 300)


class _Refused(Exception):
    """AITER cannot serve the deployment's layer. The text says why."""


def _parallel(config: VllmConfig) -> FusedMoEParallelConfig:
    """How the deployment spreads its experts."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size
    return FusedMoEParallelConfig.make(
        tp_size_=ranks, pcp_size_=1, dp_size_=parallel.data_parallel_size,
        sp_size_=ranks if parallel.use_sequence_parallel_moe else 1, vllm_parallel_config=parallel,
    )  # fmt: skip


def _method(spec: ModelSpec, moe_config: Any, parallel: FusedMoEParallelConfig) -> Any:
    """The method of the small layer, provided that the deployment's layer would get one too."""
    deployed = dataclasses.replace(
        moe_config,
        moe_parallel_config=parallel,
        intermediate_size=moe_config.intermediate_size * parallel.tp_size,
    )
    for layer in (deployed, moe_config):
        if isinstance(found := experts.method(spec, layer), str):
            raise _Refused(found)
    return found


def _loaded_layer(
    spec: ModelSpec, runtime: Runtime, parallel: FusedMoEParallelConfig, draw: Draw
) -> tuple[Any, Experts]:
    """vLLM's layer, and its weights as they were before AITER rearranged them."""
    size, inner = spec.picks + _SPARE_EXPERTS, cdiv(spec.inner, BLOCK * parallel.tp_size) * BLOCK
    with torch.device(runtime.device), set_default_torch_dtype(torch.bfloat16):
        layer = FusedMoEFactory(
            num_experts=size,
            top_k=spec.picks,
            hidden_size=spec.width,
            intermediate_size=inner,
            swiglu_limit=spec.swiglu_limit,
            router=Router(GateLayer(dataclasses.replace(spec, experts=size), runtime, False)),
            quant_config=linear.FixedMethod(lambda made: _method(spec, made.moe_config, parallel)),
            tp_size=1,
            dp_size=1,
            pcp_size=1,
            prefix="self_check.layers.0.experts",
        ).routed_experts
    bank = dense.bank(draw, "fp4", size, spec.width, inner)._replace(limit=spec.swiglu_limit)
    for name, (values, scales, _) in (("w13", bank.gate_up), ("w2", bank.down)):
        getattr(layer, f"{name}_weight").copy_(values)
        getattr(layer, f"{name}_weight_scale").copy_(scales)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, bank


def _inputs(draw: Draw, tokens: int, width: int, limit: float) -> torch.Tensor:
    """Signed powers of two. Even rows reach well past the clamp, and odd rows seldom do."""
    x = draw.normal(tokens, width).sign() * 2.0 ** draw.integers(-3, 1, tokens, width)
    x[::2] *= 8
    return (x * 2 ** (int(limit).bit_length() - 1)).bfloat16()


def _misses(layer: Any, bank: Experts, spec: ModelSpec, draw: Draw, tokens: int) -> torch.Tensor:
    """For each row, its distance from the reference as a share of the reference's length."""
    among, mask = bank.first + bank.size, None
    if bank.first:
        mask = determine_expert_map(2, 1, among, return_expert_mask=True)[2].to(draw.device)
    x = _inputs(draw, tokens, spec.width, bank.limit)
    scores = draw.floats(tokens, among)
    # Each token picks at least one expert of this rank, so that it has an answer to judge.
    scores[:, bank.first :].scatter_(1, scores[:, bank.first :].argmax(1, keepdim=True), torch.inf)
    ids, weights = scores.topk(spec.picks).indices.int(), draw.floats(tokens, spec.picks).sigmoid()
    # The last rows are padding, as in a graph.
    real = tokens - tokens // 8
    ids[real:] = -1

    wanted = combine_reference(experts_reference(x, ids, bank), weights, ids, bank)[:real].float()
    got = layer.quant_method.moe_kernel.apply(
        x, layer.w13_weight, layer.w2_weight, weights, ids, layer.activation, among, mask, False
    )
    return (got[:real] - wanted).norm(dim=1) / wanted.norm(dim=1)


@torch.no_grad()
def layer_problem(config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> str | None:
    """Why AITER's experts cannot serve this deployment, or how they miss the reference."""
    scratch, parallel, draw = compat.scratch_config(config), _parallel(config), Draw(runtime.device)
    with set_current_vllm_config(scratch):
        try:
            layer, bank = _loaded_layer(spec, runtime, parallel, draw)
        except _Refused as refusal:
            return str(refusal)
    if parallel.use_ep:
        # As the second of two ranks, whose experts AITER finds through a mask.
        bank = bank._replace(first=bank.size)
    for tokens in _BATCHES:
        with override_forward_context(create_forward_context(None, scratch)):
            worst = float(_misses(layer, bank, spec, draw, tokens).max())
        if not worst <= TOLERANCE:
            return (
                f"experts, batch of {tokens}: a row is {worst:.0%} off the reference, "
                f"and MXFP8 explains {TOLERANCE:.0%}"
            )
    return None
