"""DeepSeek-V4, Flash and Pro: one class for ROCm, CUDA and the CPU."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import EagleModelMixin, SupportsEagle3, SupportsPP
from vllm.model_executor.models.utils import PPMissingLayer, make_layers, maybe_prefix
from vllm.sequence import IntermediateTensors

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat.vllm_names import (
    deepseek_v4,
    dsv4_swa_replay_enabled,
    needs_mtp_hidden_buffer,
    replaying_model_state,
)
from vllm_dsv4_rocm.models import loading
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.caches import SharedKeys
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.models.layers.tokens import of_step
from vllm_dsv4_rocm.models.v4.decoder import DecoderLayer
from vllm_dsv4_rocm.models.v4.served import ServedV4
from vllm_dsv4_rocm.runtime.state import Runtime

_PATHS = {"embed.weight": "model.embed_tokens.weight", "head.weight": "lm_head.weight"}


class DeepseekV4Model(nn.Module, EagleModelMixin):
    aux_hidden_state_layers: tuple[int, ...]

    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        runtime: Runtime,
        prefix: str,
        only: Collection[int] | None,
    ) -> None:
        super().__init__()
        self.ops, self._collectives, stage = runtime.ops, runtime.collectives, get_pp_group()
        self.embed_tokens = PPMissingLayer()
        if stage.is_first_rank:
            self.embed_tokens = VocabParallelEmbedding(
                spec.vocab_size, spec.hidden_size, prefix=f"{prefix}.embed_tokens"
            )
        shared = SharedKeys()

        def make_layer(prefix: str) -> DecoderLayer:
            index = int(prefix.rpartition(".")[2])
            return DecoderLayer(config, spec, runtime, index, shared, prefix)

        if only is None:
            self.start_layer, self.end_layer, self.layers = make_layers(
                spec.num_layers, make_layer, prefix=f"{prefix}.layers"
            )
        else:
            self.layers = nn.ModuleList(make_layer(f"{prefix}.layers.{index}") for index in only)
        self.head = HyperConnection(self, spec, "hc_head", "norm", head=True)
        self.final_states = None
        if stage.is_last_rank and needs_mtp_hidden_buffer(config.speculative_config):
            max_tokens = config.scheduler_config.max_num_batched_tokens
            # vLLM's weight cache builds the model on the meta device, and fills only parameters.
            self.final_states = torch.empty(
                max_tokens, HC_MULT * spec.hidden_size, dtype=torch.bfloat16, device=runtime.device
            )

    def forward(
        self, states: torch.Tensor, positions: torch.Tensor, token_ids: torch.Tensor | None
    ) -> Any:
        layers = [*itertools.islice(self.layers, self.start_layer, self.end_layer)]
        # vLLM counts these from 1.
        read_by_draft = [number - 1 - self.start_layer for number in self.aux_hidden_state_layers]
        return self.run(layers, read_by_draft, states, positions, token_ids)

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
            return IntermediateTensors({"hidden_states": states})
        x, residual = self.ops.mhc_step(y, residual, self.head.weights)
        x = tokens.gather(x)
        if self.final_states is not None:
            self.final_states[: len(x)] = tokens.gather(residual.states.flatten(1))
        return (x, aux_hidden_states) if aux_hidden_states else x


class DeepseekV4ForCausalLM(ServedV4, SupportsPP, SupportsEagle3):
    part, stock = "target", "DeepseekV4ForCausalLM"
    hf_to_vllm_mapper = deepseek_v4.DeepseekV4ForCausalLM.hf_to_vllm_mapper
    # Hash-routed layers need the ids on every pipeline stage, and beside prompt embeddings.
    requires_raw_input_tokens = True
    token_lookback_depth = 0

    def build(self, config: VllmConfig, prefix: str, only: Collection[int] | None) -> None:
        self.config, spec = config.model_config.hf_config, self.spec
        self.model = DeepseekV4Model(
            config, spec, self.runtime, maybe_prefix(prefix, "model"), only
        )
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(
                spec.vocab_size, spec.hidden_size, prefix=maybe_prefix(prefix, "lm_head")
            )
        self.logits_processor = LogitsProcessor(spec.vocab_size)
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
        self.model.run(layers, [len(layers) - 1], _copies(x), positions, token_ids)

    def embed_input_ids(self, input_ids: torch.Tensor | None) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        states = torch.zeros(batch_size, HC_MULT, self.spec.hidden_size, dtype=dtype, device=device)
        return IntermediateTensors({"hidden_states": states})

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        if get_pp_group().is_first_rank:
            x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            states = _copies(x)
        else:
            assert intermediate_tensors is not None
            states = intermediate_tensors["hidden_states"]
        return self.model(states, positions, input_ids)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def compute_logits_local(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=True)

    def get_mtp_target_hidden_states(self) -> torch.Tensor | None:
        return self.model.final_states

    def load_weights(self, weights: loading.Weights) -> set[str]:
        return self.loader.load(item for item in weights if "mtp." not in item[0])

    def locate(self, name: str) -> str:
        return _PATHS.get(name, f"model.{name}")


def _copies(x: torch.Tensor) -> torch.Tensor:
    return x[:, None].repeat(1, HC_MULT, 1)
