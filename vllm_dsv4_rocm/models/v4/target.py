"""DeepSeek-V4, Flash and Pro: one class for ROCm, CUDA and the CPU."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.ubatching import dbo_current_ubatch_token_offset

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat.vllm_names import (
    deepseek_v4,
    dsv4_swa_replay_enabled,
    needs_mtp_hidden_buffer,
    replaying_model_state,
)
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection, copies
from vllm_dsv4_rocm.models.layers.stack import LayerStack
from vllm_dsv4_rocm.models.layers.tokens import of_step
from vllm_dsv4_rocm.models.target import TargetModel
from vllm_dsv4_rocm.models.v4.decoder import DecoderLayer
from vllm_dsv4_rocm.models.v4.served import ServedV4
from vllm_dsv4_rocm.runtime.state import Runtime


class DeepseekV4Model(LayerStack):
    make_layer = DecoderLayer

    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        runtime: Runtime,
        prefix: str,
        only: Collection[int] | None,
    ) -> None:
        super().__init__(config, spec, runtime, prefix, only)
        self.head = HyperConnection(self, spec, "hc_head", "norm", head=True)
        self.final_states = None
        if get_pp_group().is_last_rank and needs_mtp_hidden_buffer(config.speculative_config):
            max_tokens = config.scheduler_config.max_num_batched_tokens
            # vLLM's weight cache builds the model on the meta device, and fills only parameters.
            self.final_states = torch.empty(
                max_tokens, HC_MULT * spec.hidden_size, dtype=torch.bfloat16, device=runtime.device
            )

    def forward(
        self, states: torch.Tensor, positions: torch.Tensor, token_ids: torch.Tensor | None
    ) -> Any:
        read_by_draft = [number - 1 - self.start_layer for number in self.aux_hidden_state_layers]
        return self.run(self.own_layers, read_by_draft, states, positions, token_ids)

    def run(
        self,
        layers: Sequence[Layer],
        read_by_draft: Collection[int],
        states: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor | None,
    ) -> Any:
        """`read_by_draft` has places in `layers`."""
        tokens = of_step(self._collectives, len(states))
        y, residual, aux_hidden_states = None, Residual(tokens.own(states)), []
        for place, layer in enumerate(layers):
            y, residual = layer(positions, y, residual, token_ids, tokens)
            if place in read_by_draft:
                # The next layer mixes y in again, fused.
                aux_hidden_states.append(tokens.gather(self.ops.mhc_post(y, residual).mean(1)))
        assert y is not None, "every pipeline stage has a layer"
        if not get_pp_group().is_last_rank:
            states = tokens.gather(self.ops.mhc_post(y, residual))
            return self.for_next_stage(aux_hidden_states, hidden_states=states)
        x, residual = self.ops.mhc_step(y, residual, self.head.weights)
        x = tokens.gather(x)
        if self.final_states is not None:
            start = dbo_current_ubatch_token_offset()
            self.final_states[start : start + len(x)] = tokens.gather(residual.states.flatten(1))
        return (x, aux_hidden_states) if aux_hidden_states else x


class DeepseekV4ForCausalLM(ServedV4, TargetModel):
    stock, stack = "DeepseekV4ForCausalLM", DeepseekV4Model
    hf_to_vllm_mapper = deepseek_v4.DeepseekV4ForCausalLM.hf_to_vllm_mapper
    token_lookback_depth = 0

    def build(self, config: VllmConfig, prefix: str, only: Collection[int] | None) -> None:
        super().build(config, prefix, only)
        if dsv4_swa_replay_enabled(config):
            self.get_model_state_cls = replaying_model_state

    def dummy_step(
        self,
        layers: Sequence[Layer],
        x: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> None:
        # vLLM names the layers that a draft reads only later. The last stands for them.
        self.model.run(layers, [len(layers) - 1], copies(x), positions, token_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        states = self.first_states(input_ids, intermediate_tensors, inputs_embeds)
        return self.model(states, positions, input_ids)

    def get_mtp_target_hidden_states(self) -> torch.Tensor | None:
        return self.model.final_states
