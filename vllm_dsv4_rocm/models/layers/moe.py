"""The mixture of experts: a gate, routed experts and a shared one."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.math_utils import round_up

from dsv4_kernels.dims import GEMM_BLOCK
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.experts.by_token import goes_by_token
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.compat.vllm_names import sp_all_gather, sp_padding_mask, sp_shard
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.modular_experts import run_experts
from vllm_dsv4_rocm.models.layers.routed_experts import Dsv4ExpertsMethod, experts_method
from vllm_dsv4_rocm.models.layers.router import GateLayer, Router
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.runtime.state import Runtime


def _whole_blocks(intermediate_size: int, num_shards: int) -> int:
    """Round a size up so that each rank gets whole blocks. The loader adds zeros."""
    return round_up(intermediate_size, GEMM_BLOCK * num_shards)


def _most_experts(config: VllmConfig, spec: ModelSpec) -> int:
    """In any layer of the target, which is built first, or of its draft."""
    layers = config.compilation_config.static_forward_context.values()
    counts = (each.moe_config.num_experts for each in layers if isinstance(each, MoERunner))
    return max(spec.of_dspark.n_routed_experts, *counts)


@contextlib.contextmanager
def _padding_sharded_like(x: torch.Tensor) -> Iterator[None]:
    """In the block, the step's padding mask describes this rank's shard of `x`."""
    context, is_padding = get_forward_context(), get_moe_padding_mask(len(x))
    whole = context.is_padding
    context.is_padding = None if is_padding is None else sp_padding_mask(is_padding, x)
    try:
        yield
    finally:
        context.is_padding = whole


class SharedExpert(nn.Module):
    """With more than one rank, each gives a partial sum."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, tp_size: int, prefix: str) -> None:
        super().__init__()
        size = _whole_blocks(spec.moe_intermediate_size * spec.n_shared_experts, tp_size)
        gated, plain = linear.method(spec, runtime, spec.swiglu_limit), linear.method(spec, runtime)
        self.intermediate_size = size
        self.gate_up_proj = linear.column_parallel(
            spec.hidden_size, [size, size], gated, f"{prefix}.gate_up_proj", disable_tp=tp_size == 1
        )
        self.down_proj = linear.row_parallel(
            size, spec.hidden_size, plain, f"{prefix}.down_proj", disable_tp=tp_size == 1
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gate_up_proj(x))


class MoE(nn.Module):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, prefix: str
    ) -> None:
        super().__init__()
        parallel = config.parallel_config
        self.runtime, self.ops, self.streams = runtime, runtime.ops, runtime.streams
        self.fused = linear.FusedLinear(runtime)
        self._is_data_parallel = parallel.data_parallel_size > 1
        self.tp_size = parallel.tensor_parallel_size
        self.is_sequence_parallel = parallel.use_sequence_parallel_moe
        # Without expert parallelism, every rank holds a slice of every expert.
        num_shards = (
            1 if parallel.enable_expert_parallel else self.tp_size * parallel.data_parallel_size
        )
        self.intermediate_size = _whole_blocks(spec.moe_intermediate_size, num_shards)

        self.gate = GateLayer(spec, runtime, layer.hash_routed)
        self.shared_experts = None
        if spec.n_shared_experts:
            tp_size = 1 if self.is_sequence_parallel else self.tp_size
            self.shared_experts = SharedExpert(spec, runtime, tp_size, f"{prefix}.shared_experts")
        # A draft's few layers are not worth balancing, and on ROCm vLLM would not move DSpark's.
        self._is_balanced = parallel.enable_eplb and layer.index < spec.num_layers
        redundant = parallel.eplb_config.num_redundant_experts if self._is_balanced else 0
        self.experts = FusedMoEFactory(
            num_experts=spec.n_routed_experts,
            top_k=spec.num_experts_per_tok,
            hidden_size=spec.hidden_size,
            intermediate_size=self.intermediate_size,
            swiglu_limit=spec.swiglu_limit,
            router=Router(self.gate),
            shared_experts=self.shared_experts,
            is_sequence_parallel=self.is_sequence_parallel,
            reduce_results=self._is_data_parallel,
            enable_eplb=self._is_balanced,
            num_redundant_experts=redundant,
            quant_config=linear.FixedMethod(
                lambda made: experts_method(spec, runtime, made.moe_config)
            ),
            prefix=f"{prefix}.experts",
        )
        vllm_hooks.keep_shared_expert_on_main_stream(self.experts)
        if runtime.is_skeleton:
            self.experts.router.eplb_state = None  # No balancer will give it a map.
        method = self.experts.routed_experts.quant_method
        if isinstance(method, Dsv4ExpertsMethod) and method.moe.use_deepep_ll_kernels:
            method.dispatch_slots = _most_experts(config, spec) // method.moe.ep_size
        self._uses_vllms_layer = runtime.choices["moe"].backend == "aiter" or method.dispatches

    def _by_token(
        self, x: torch.Tensor, token_ids: torch.Tensor | None, weights: ExpertWeights
    ) -> torch.Tensor:
        logits, shared = self._project(x)
        routed = self.gate.route_up(x, logits(), token_ids, weights)
        self.experts.router.record(x, routed)
        if self.shared_experts is None or shared is None:
            return self.ops.down_combine(routed, weights)
        down_proj = self.shared_experts.down_proj
        if not self.runtime.fuses(len(x), "moe", "linear"):
            return self.ops.down_combine(routed, weights, down_proj(shared()))
        return self.ops.down_combine(routed, weights, shared(), linear.projection(down_proj).weight)

    def _by_expert(
        self, x: torch.Tensor, token_ids: torch.Tensor | None, weights: ExpertWeights
    ) -> torch.Tensor:
        logits, shared = self._project(x)
        addend, shared_w2 = None, None
        with self.streams.fork(len(x)) as fork:
            if self.shared_experts is not None and shared is not None:
                down_proj = self.shared_experts.down_proj
                if self.runtime.joins(len(x), "moe", "linear"):
                    addend, shared_w2 = shared(), linear.projection(down_proj).weight
                else:
                    with fork.side(0):
                        addend = linear.multiply(down_proj, shared())
            # Through vLLM's router, which records the choices if it was asked to.
            router = self.experts.router
            topk_weights, topk_ids = router.select_experts(x, logits(), input_ids=token_ids)
            outputs = run_experts(self.runtime, x, topk_ids, weights)
        return self.ops.combine(outputs, topk_weights, topk_ids, weights, addend, shared_w2)

    def _project(self, x: torch.Tensor) -> tuple[linear.Output, linear.Output | None]:
        """The router logits, and the shared expert's gate and up projections."""
        if self.shared_experts is None:
            return self.fused.project(x, self.gate.projection)[0], None
        logits, shared = self.fused.project(
            x, self.gate.projection, self.shared_experts.gate_up_proj
        )
        return logits, shared

    def _forward_local(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> torch.Tensor:
        """This rank's part of the sum, with no communication."""
        routed = self.experts.routed_experts
        weights = routed.quant_method.expert_weights(routed)
        is_few = goes_by_token(self.runtime.gpu, x.shape[0], self.experts.router.top_k)
        # That kernel picks the experts itself, and knows no balancer's map.
        method = self._by_token if is_few and not self._is_balanced else self._by_expert
        return method(x, token_ids, weights)

    def _forward_modular(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> torch.Tensor:
        y = self.experts(hidden_states=x, router_logits=self.gate(x), input_ids=token_ids)
        return y.contiguous()

    def _without_transport(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> None:
        """What vLLM's layer would launch for this batch, for a step that may not communicate."""
        if self.shared_experts is not None:
            self.shared_experts(x)
        routed = self.experts.routed_experts
        if isinstance(method := routed.quant_method, Dsv4ExpertsMethod):
            experts, id_dtype = method.modular_experts(routed), method.id_dtype
        else:
            experts, id_dtype = method.moe_kernel.fused_experts, method.topk_indices_dtype
        experts.warm_up(*self.gate.route(self.gate(x), token_ids, id_dtype or torch.int32))

    def forward(
        self, x: torch.Tensor, token_ids: torch.Tensor | None, tokens: Tokens
    ) -> torch.Tensor:
        """x and the result are of this rank's `tokens`, and `token_ids` of all."""
        x = tokens.gather(x)
        if not self._uses_vllms_layer:
            return tokens.reduce(self._forward_local(x, token_ids))
        y = self._through_vllms_layer(x, token_ids)
        return y if self._is_data_parallel else tokens.reduce(y)

    def _through_vllms_layer(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> torch.Tensor:
        """With data parallelism it adds the ranks' parts itself."""
        mode = self.runtime.collectives.mode
        if mode == "local":
            self._without_transport(x, token_ids)
        if mode != "real":
            return x
        if not self.is_sequence_parallel:
            return self._forward_modular(x, token_ids)
        # Tensor-parallel peers hold the same tokens, so each dispatches only a shard.
        with _padding_sharded_like(x):
            y = self._forward_modular(
                sp_shard(x), None if token_ids is None else sp_shard(token_ids)
            )
        return sp_all_gather(y)[: len(x)]
