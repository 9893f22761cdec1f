"""Load balancing: a logical expert has one or more physical slots, and vLLM moves it among them."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.models.interfaces import MixtureOfExperts

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import vllm_eplb
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.layers.routed_experts import Dsv4ExpertsMethod


def _first_slots(experts: Any, expert: int) -> list[int]:
    sizes = experts.moe_config
    return [*range(expert, sizes.num_experts, sizes.num_logical_experts)]


def slots(experts: Any, expert: int) -> list[int]:
    """Where a logical expert of one of vLLM's MoE layers is now, on any rank."""
    state = experts.eplb_state
    if state is None or state.logical_to_physical_map is None:
        return _first_slots(experts, expert)
    return sorted(slot for slot in state.logical_to_physical_map[expert].tolist() if slot >= 0)


def _refuse_to_save_moved(model: Any, *_: Any) -> None:
    for layer in model.moe_layers:
        experts = range(model.num_logical_experts)
        if any(slots(layer, expert) != _first_slots(layer, expert) for expert in experts):
            raise SetupError(
                "The load balancer has moved experts, and a save would not say where to. "
                "Save from an engine without --enable-eplb."
            )


class Balanced(MixtureOfExperts):
    """What vLLM's balancer asks of a model. With no `moe_layers` it leaves the model alone."""

    moe_layers: list[Any]
    expert_weights: list[list[torch.Tensor]]
    has_new_weights: bool
    """Set it in every update, for `vllm_eplb`."""

    def balance(self: Any, spec: ModelSpec, layers: Sequence[Any]) -> None:
        self.moe_layers = [each for each in layers if each.eplb_state is not None]
        self.num_moe_layers, self.expert_weights = len(self.moe_layers), []
        if not self.moe_layers:
            return
        sizes = self.moe_layers[0].moe_config
        self.num_logical_experts = self.num_routed_experts = spec.n_routed_experts
        self.num_physical_experts = sizes.num_experts
        self.num_local_physical_experts = sizes.num_local_experts
        self.num_redundant_experts = sizes.num_experts - spec.n_routed_experts
        self.num_shared_experts, self.num_expert_groups = spec.n_shared_experts, 1
        self.register_state_dict_pre_hook(_refuse_to_save_moved)
        vllm_eplb.drop_moves_after_updates()

    def set_eplb_state(self, *maps: torch.Tensor) -> None:
        """vLLM finds only parameters. What is derived from them must move too."""
        super().set_eplb_state(*maps)
        for tensors, layer in zip(self.expert_weights, self.moe_layers, strict=True):
            if isinstance(method := layer.routed_experts.quant_method, Dsv4ExpertsMethod):
                tensors += method.derived_tensors(layer.routed_experts)
