"""The self-check of AITER's experts, which run only in a loaded layer.

AITER picks its kernels by the widths, the number of local experts, top-k and the power of two of
rows. So the check loads one layer as this rank will hold it, and runs each size that can reach it.
That layer talks to no other rank, and is gone before the model's weights load.
"""

import dataclasses
from typing import Any, NamedTuple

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

# Experts and input rows repeat, so that the check needs little memory beside the layer's. Both
# periods are prime, so an index that is off by a power of two meets other values.
_DISTINCT_EXPERTS, _DISTINCT_ROWS = 7, 251
_JUDGED_ROWS = 128


class _Placement(NamedTuple):
    """This rank's experts among those of a layer."""

    num_global: int
    first: int
    num_local: int
    mask: torch.Tensor | None
    """With expert parallelism, AITER finds the local ones through it."""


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
    """The method of the check's layer, provided that the deployment's layer would get one too."""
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
    """vLLM's layer, and the weights that its experts repeat, before AITER rearranged them."""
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
    distinct = min(num_experts, _DISTINCT_EXPERTS)
    weights = moe.expert_weights(rng, "fp4", distinct, spec.hidden_size, intermediate_size)
    weights = weights._replace(swiglu_limit=spec.swiglu_limit)
    for name, (_, values, scales, _) in (("w13", weights.w13), ("w2", weights.w2)):
        assert scales is not None
        for expert in range(distinct):
            getattr(layer, f"{name}_weight")[expert::distinct] = values[expert]
            getattr(layer, f"{name}_weight_scale")[expert::distinct] = scales[expert]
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
        expert_map=None,
        apply_router_weight_on_input=False,
    )


def _inputs(rng: Rng, num_tokens: int, hidden_size: int, limit: float) -> torch.Tensor:
    """Signed powers of two. Even rows reach well past the clamp, and odd rows seldom do."""
    signs = rng.normal(num_tokens, hidden_size).sign()
    x = signs * 2.0 ** rng.integers(-3, 1, num_tokens, hidden_size)
    x[::2] *= 8
    return (x * 2 ** (int(limit).bit_length() - 1)).bfloat16()


def _placement(parallel: FusedMoEParallelConfig, num_global: int, rng: Rng) -> _Placement:
    num_local, _, mask = determine_expert_map(
        parallel.ep_size, parallel.ep_rank, num_global, return_expert_mask=True
    )
    if mask is None:
        return _Placement(num_global, 0, num_local, None)
    return _Placement(num_global, int(mask.argmax()), num_local, mask.to(rng.device))


def _served_layers(config: VllmConfig, spec: ModelSpec) -> list[tuple[ModelSpec, int]]:
    """With their numbers of physical experts. A draft's layers have no redundant ones."""
    redundant = config.parallel_config.eplb_config.num_redundant_experts or 0
    layers = [(spec, spec.n_routed_experts + redundant)]
    if config.speculative_config is not None and spec.draft is not None:
        draft = spec.of_dspark if spec.draft == "dspark" else spec
        if (draft, draft.n_routed_experts) not in layers:
            layers.append((draft, draft.n_routed_experts))
    return layers


def _batches(config: VllmConfig, parallel: FusedMoEParallelConfig) -> list[int]:
    """A number of rows for each power of two. All but the ends leave a tile part full."""
    max_tokens = config.scheduler_config.max_num_batched_tokens
    if experts.sends_whole_buffer(parallel):
        return [parallel.ep_size * max_tokens]
    # Every data-parallel rank may send its whole batch here.
    most = config.parallel_config.data_parallel_size * max_tokens
    below = [(1 << shift) - 1 for shift in range(2, (most - 1).bit_length())]
    return sorted({1, min(2, most), *below, most})


class _Trial:
    """One kind of layer, loaded."""

    def __init__(
        self, spec: ModelSpec, runtime: Runtime, parallel: FusedMoEParallelConfig, num_global: int
    ) -> None:
        self.rng = rng = Rng(runtime.device)
        self.top_k, self.is_counted = spec.num_experts_per_tok, experts.sends_whole_buffer(parallel)
        self.held = _placement(parallel, num_global, rng)
        self.layer, self.weights = loaded_layer(spec, runtime, parallel, rng, self.held.num_local)
        self.rows = _inputs(rng, _DISTINCT_ROWS, spec.hidden_size, spec.swiglu_limit)

    def _choices(self, num_tokens: int) -> torch.Tensor:
        """Each token chooses at least one expert of this rank, so it has an output to judge."""
        scores = self.rng.floats(num_tokens, self.held.num_global)
        local_scores = scores.narrow(1, self.held.first, self.held.num_local)
        local_scores.scatter_(1, local_scores.argmax(1, keepdim=True), torch.inf)
        return scores.topk(self.top_k).indices.int()

    def _reference(
        self, x: torch.Tensor, topk_weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        local = ids - self.held.first
        is_local = (local >= 0) & (local < self.held.num_local)
        ids = torch.where(is_local, local % self.weights.num_local_experts, -1)
        outputs = experts_reference(x, ids, self.weights)
        return combine_reference(outputs, topk_weights, ids, self.weights).float()

    def worst_miss(self, num_tokens: int) -> float:
        """The furthest that a row is from the reference, as a fraction of the latter's length."""
        tokens = torch.arange(num_tokens, device=self.rng.device)
        x, ids = self.rows[tokens % len(self.rows)], self._choices(num_tokens)
        topk_weights = self.rng.floats(*ids.shape).sigmoid()
        # The last rows are padding, as in a graph, or are left from an earlier step.
        real = num_tokens - num_tokens // 8
        if not self.is_counted:
            ids[real:] = -1
        got = self.layer.quant_method.moe_kernel.fused_experts.alone(
            *(x, topk_weights, ids, self.held.num_global, self.held.mask),
            num_received=real if self.is_counted else None,
        )
        # From the last one back, by an odd step, so that both kinds of input row are among them.
        judged = tokens[:real].flip(0)[:: cdiv(real, _JUDGED_ROWS) | 1]
        wanted = self._reference(x[judged], topk_weights[judged], ids[judged])
        return float(((got[judged] - wanted).norm(dim=1) / wanted.norm(dim=1)).max())


def _problem(trial: _Trial, batches: list[int]) -> str | None:
    for num_tokens in batches:
        if not (worst := trial.worst_miss(num_tokens)) <= TOLERANCE:
            return (
                f"{trial.held.num_local} experts, batch of {num_tokens}: a row is {worst:.0%} off "
                f"the reference, and MXFP8 explains {TOLERANCE:.0%}"
            )
    return None


@torch.no_grad()
def layer_problem(config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> str | None:
    """Why AITER's experts cannot serve this deployment, or how they miss the reference."""
    parallel = parallel_config(config)
    for layer_spec, num_global in _served_layers(config, spec):
        scratch = vllm_hooks.scratch_config(config)
        try:
            with set_current_vllm_config(scratch):
                trial = _Trial(layer_spec, runtime, parallel, num_global)
        except experts.UnsupportedLayer as refusal:
            return str(refusal)
        try:
            with override_forward_context(create_forward_context(None, scratch)):
                if found := _problem(trial, _batches(config, parallel)):
                    return found
        finally:
            # The layer and its method refer to each other, so only the collector would free these.
            for parameter in trial.layer.parameters():
                parameter.data = parameter.new_empty(0)
    return None
