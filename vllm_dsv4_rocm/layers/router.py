"""The gate, and our routing op behind vLLM's router interface."""

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

from dsv4_kernels.linear import Weight
from dsv4_kernels.routing import Gate
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.layers.parameters import parameter
from vllm_dsv4_rocm.runtime import Runtime


class GateLayer(nn.Module):
    def __init__(self, spec: ModelSpec, runtime: Runtime, hashed: bool) -> None:
        super().__init__()
        self.spec, self.ops = spec, runtime.ops
        self.weight = parameter(spec.experts, spec.width, dtype=torch.bfloat16)
        self.e_score_correction_bias = None if hashed else parameter(spec.experts)
        self.tid2eid = parameter(spec.vocabulary, spec.picks, dtype=torch.int32) if hashed else None

    def forward(
        self,
        x: torch.Tensor,
        token_ids: torch.Tensor | None,
        padding: torch.Tensor | None,
        dtype: torch.dtype = torch.int32,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's expert weights and ids."""
        spec = self.spec
        logits = self.ops["linear"](x, Weight(self.weight), dtype=torch.float32)
        gate = Gate(
            spec.picks,
            spec.routed_scale,
            spec.normalize,
            self.e_score_correction_bias,
            self.tid2eid,
        )
        return self.ops["route"](logits, gate, token_ids, padding, dtype)


class Router(BaseRouter):
    def __init__(self, gate: GateLayer) -> None:
        super().__init__(gate.spec.picks, gate.spec.experts)
        # Not the module itself, which would then appear twice among the parameters.
        self._route = gate.forward
        self.padding: torch.Tensor | None = None
        """The padding among the rows that this rank routes in this step."""

    def route(
        self, x: torch.Tensor, token_ids: torch.Tensor | None, padding: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Route through the base class, which records the choices if vLLM was asked to."""
        self.padding = padding
        return self.select_experts(x, x, input_ids=token_ids)

    @property
    def routing_method_type(self) -> RoutingMethodType:
        return RoutingMethodType.DeepseekV4

    @property
    def supports_monolithic_kernels(self) -> bool:
        return False

    def _compute_routing(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`router_logits` holds the gate's input: `hidden_states` may be padded for dispatch."""
        return self._route(router_logits, input_ids, self.padding, indices_type or torch.int32)
