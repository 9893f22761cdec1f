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

from dsv4_kernels.cases import Rng, moe
from dsv4_kernels.dims import GEMM_BLOCK
from dsv4_kernels.ops.combine import combine_reference
from dsv4_kernels.ops.experts import ExpertWeights, experts_reference
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.aiter import experts
from vllm_dsv4_rocm.models.layers.router import GateLayer, Router
from vllm_dsv4_rocm.runtime.state import Runtime

TOLERANCE = 2**-4
"""The most that a row may miss by, as a fraction of its length.

AITER rounds the inputs of both GEMMs to MXFP8. Those of the first are made so that it holds
them exactly. E4M3 moves each input of the second by at most 2**-4 of its size, and by under half
of that on average. Through random weights, the row moves by the same fraction as its inputs.
"""

_SPARE_EXPERTS = 2
# AITER has other kernels for one token, for a decode step and for a prefill.
_BATCHES = (1, 24, 300)


def parallel_config(config: VllmConfig) -> FusedMoEParallelConfig:
    """How the deployment spreads its experts."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size
    return FusedMoEParallelConfig.make(
        tp_size_=ranks,
        pcp_size_=1,
        dp_size_=parallel.data_parallel_size,
        sp_size_=ranks if parallel.use_sequence_parallel_moe else 1,
        vllm_parallel_config=parallel,
    )


def _method(spec: ModelSpec, moe_config: Any, parallel: FusedMoEParallelConfig) -> Any:
    """The method of the small layer, provided that the deployment's layer would get one too."""
    deployed = dataclasses.replace(
        moe_config,
        moe_parallel_config=parallel,
        intermediate_size=moe_config.intermediate_size * parallel.tp_size,
    )
    experts.method(spec, deployed)
    return experts.method(spec, moe_config)


def loaded_layer(
    spec: ModelSpec, runtime: Runtime, parallel: FusedMoEParallelConfig, rng: Rng, num_experts: int
) -> tuple[Any, ExpertWeights]:
    """vLLM's layer, and its weights as they were before AITER rearranged them."""
    intermediate_size = cdiv(spec.moe_intermediate_size, GEMM_BLOCK * parallel.tp_size) * GEMM_BLOCK
    with torch.device(runtime.device), set_default_torch_dtype(torch.bfloat16):
        layer = FusedMoEFactory(
            num_experts=num_experts,
            top_k=spec.num_experts_per_tok,
            hidden_size=spec.hidden_size,
            intermediate_size=intermediate_size,
            swiglu_limit=spec.swiglu_limit,
            router=Router(
                GateLayer(dataclasses.replace(spec, n_routed_experts=num_experts), runtime, False)
            ),
            quant_config=linear.FixedMethod(lambda made: _method(spec, made.moe_config, parallel)),
            tp_size=1,
            dp_size=1,
            pcp_size=1,
            prefix="self_check.layers.0.experts",
        ).routed_experts
    weights = moe.expert_weights(rng, "fp4", num_experts, spec.hidden_size, intermediate_size)
    weights = weights._replace(swiglu_limit=spec.swiglu_limit)
    for name, (_, values, scales, _) in (("w13", weights.w13), ("w2", weights.w2)):
        getattr(layer, f"{name}_weight").copy_(values)
        getattr(layer, f"{name}_weight_scale").copy_(scales)
    layer.quant_method.process_weights_after_loading(layer)
    # As in an update of weights, so that the check covers the way back too.
    layer.quant_method.unshuffle(layer, {})
    layer.quant_method.process_weights_after_loading(layer)
    return layer, weights


def apply(
    layer: Any,
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    ids: torch.Tensor,
    num_global: int,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted sum of each token's experts, by a `loaded_layer`."""
    return layer.quant_method.moe_kernel.apply(
        x,
        layer.w13_weight,
        layer.w2_weight,
        topk_weights,
        ids,
        layer.activation,
        global_num_experts=num_global,
        expert_map=mask,
        apply_router_weight_on_input=False,
    )


def _inputs(rng: Rng, num_tokens: int, hidden_size: int, limit: float) -> torch.Tensor:
    """Signed powers of two. Even rows reach well past the clamp, and odd rows seldom do."""
    signs = rng.normal(num_tokens, hidden_size).sign()
    x = signs * 2.0 ** rng.integers(-3, 1, num_tokens, hidden_size)
    x[::2] *= 8
    return (x * 2 ** (int(limit).bit_length() - 1)).bfloat16()


def _misses(
    layer: Any, weights: ExpertWeights, spec: ModelSpec, rng: Rng, num_tokens: int, as_mxfp8: bool
) -> torch.Tensor:
    """For each row, its distance from the reference as a fraction of the reference's length."""
    num_global, mask = weights.first_expert + weights.num_local_experts, None
    if weights.first_expert:
        mask = determine_expert_map(2, 1, num_global, return_expert_mask=True)[2].to(rng.device)
    x = _inputs(rng, num_tokens, spec.hidden_size, weights.swiglu_limit)
    scores = rng.floats(num_tokens, num_global)
    # Each token chooses at least one expert of this rank, so that it has an output to judge.
    local_scores = scores[:, weights.first_expert :]
    local_scores.scatter_(1, local_scores.argmax(1, keepdim=True), torch.inf)
    ids = scores.topk(spec.num_experts_per_tok).indices.int()
    topk_weights = rng.floats(num_tokens, spec.num_experts_per_tok).sigmoid()
    # The last rows are padding, as in a graph.
    real = num_tokens - num_tokens // 8
    ids[real:] = -1

    outputs = experts_reference(x, ids, weights)
    wanted = combine_reference(outputs, topk_weights, ids, weights)[:real].float()
    if as_mxfp8:
        kernel = layer.quant_method.moe_kernel.fused_experts
        got = kernel.alone(x, topk_weights, ids, num_global, mask, as_mxfp8)
    else:
        got = apply(layer, x, topk_weights, ids, num_global, mask)
    return (got[:real] - wanted).norm(dim=1) / wanted.norm(dim=1)


@torch.no_grad()
def layer_problem(config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> str | None:
    """Why AITER's experts cannot serve this deployment, or how they miss the reference."""
    scratch = vllm_hooks.scratch_config(config)
    parallel = parallel_config(config)
    rng, num_experts = Rng(runtime.device), spec.num_experts_per_tok + _SPARE_EXPERTS
    with set_current_vllm_config(scratch):
        try:
            layer, weights = loaded_layer(spec, runtime, parallel, rng, num_experts)
        except experts.UnsupportedLayer as refusal:
            return str(refusal)
    if parallel.use_ep:
        # As the second of two ranks, whose experts AITER finds through a mask.
        weights = weights._replace(first_expert=weights.num_local_experts)
    for num_tokens in _BATCHES:
        with override_forward_context(create_forward_context(None, scratch)):
            misses = _misses(layer, weights, spec, rng, num_tokens, experts.sends_mxfp8(parallel))
        worst = float(misses.max())
        if not worst <= TOLERANCE:
            return (
                f"experts, batch of {num_tokens}: a row is {worst:.0%} off the reference, "
                f"and MXFP8 explains {TOLERANCE:.0%}"
            )
    return None
