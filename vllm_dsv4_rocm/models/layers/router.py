"""The gate, and our routing op behind vLLM's router interface."""

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter, get_moe_padding_mask

from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.experts.by_token import Routed
from dsv4_kernels.ops.linear import Projection
from dsv4_kernels.ops.route import Gate
from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.parameters import parameter
from vllm_dsv4_rocm.runtime.state import Runtime


class GateLayer(nn.Module):
    def __init__(self, spec: ModelSpec, runtime: Runtime, hash_routed: bool) -> None:
        super().__init__()
        self.spec, self.ops = spec, runtime.ops
        self.weight = parameter(spec.n_routed_experts, spec.hidden_size, dtype=torch.bfloat16)
        self.e_score_correction_bias = self.tid2eid = None
        if hash_routed:
            self.tid2eid = parameter(spec.vocab_size, spec.num_experts_per_tok, dtype=torch.int32)
        else:
            self.e_score_correction_bias = parameter(spec.n_routed_experts)

    def spread_tokens(self) -> None:
        """Make a dummy hash table valid. DeepEP's buffers count on distinct experts."""
        if self.tid2eid is not None:
            picks = torch.arange(self.tid2eid.numel()) % self.spec.n_routed_experts
            self.tid2eid.data.copy_(picks.view_as(self.tid2eid))

    @property
    def projection(self) -> Projection:
        """The GEMM that gives the router logits."""
        return Projection(Weight("bf16", self.weight), None, torch.float32)

    @property
    def gate(self) -> Gate:
        return Gate(
            top_k=self.spec.num_experts_per_tok,
            routed_scaling_factor=self.spec.routed_scaling_factor,
            renormalize=self.spec.norm_topk_prob,
            bias=self.e_score_correction_bias,
            tid2eid=self.tid2eid,
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The router logits."""
        return self.ops.linear(x, Weight("bf16", self.weight), out_dtype=torch.float32)

    def route(
        self, logits: torch.Tensor, token_ids: torch.Tensor | None, id_dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's topk_weights and topk_ids."""
        is_padding = get_moe_padding_mask(len(logits))
        return self.ops.route(logits, self.gate, token_ids, is_padding, id_dtype)

    def route_up(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        token_ids: torch.Tensor | None,
        weights: ExpertWeights,
    ) -> Routed:
        """`route` and the first half of the experts, for a token or two."""
        is_padding = get_moe_padding_mask(len(logits))
        return self.ops.route_up(x, logits, self.gate, weights, token_ids, is_padding)


class Router(BaseRouter):
    def __init__(self, gate: GateLayer) -> None:
        super().__init__(gate.spec.num_experts_per_tok, gate.spec.n_routed_experts)
        # Not the module itself, which would then appear twice among the parameters.
        self._route = gate.route

    @property
    def routing_method_type(self) -> RoutingMethodType:
        return RoutingMethodType.DeepseekV4

    @property
    def supports_monolithic_kernels(self) -> bool:
        return False

    def record(self, x: torch.Tensor, routed: Routed) -> None:
        """Show vLLM choices that are already made. It keeps them, if it was asked to."""
        self.select_experts(x, routed)

    def _compute_routing(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor | Routed,
        indices_type: torch.dtype | None,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(router_logits, Routed):
            return router_logits.topk_weights, router_logits.topk_ids
        return self._route(router_logits, input_ids, indices_type or torch.int32)
