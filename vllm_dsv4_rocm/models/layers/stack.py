"""The embedding and the decoder layers of a target, on one stage of a pipeline."""

import itertools
from collections.abc import Callable, Collection

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.model_executor.models.utils import PPMissingLayer, make_layers
from vllm.sequence import IntermediateTensors

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.caches import SharedKeys
from vllm_dsv4_rocm.runtime.state import Runtime


class LayerStack(nn.Module, EagleModelMixin):
    """A generation adds the head, and runs the layers."""

    supports_aux_hidden_states_over_pp = True
    pack_local_aux_hidden_states: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]]
    make_layer: Callable[..., Layer]
    aux_hidden_state_layers: tuple[int, ...]
    """The layers whose input a draft reads. One past the last stands for that one's output."""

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
        # vLLM sizes from it the states that pass through a pipeline to the draft.
        self.config = config.model_config.hf_text_config
        self.embed_tokens = PPMissingLayer()
        if stage.is_first_rank:
            self.embed_tokens = VocabParallelEmbedding(
                spec.vocab_size, spec.hidden_size, prefix=f"{prefix}.embed_tokens"
            )
        shared = SharedKeys()

        def make_layer(prefix: str) -> Layer:
            index = int(prefix.rpartition(".")[2])
            return self.make_layer(config, spec, runtime, index, shared, prefix)

        if only is None:
            spec.check_stage(
                *get_pp_indices(spec.num_layers, stage.rank_in_group, stage.world_size)
            )
            self.start_layer, self.end_layer, self.layers = make_layers(
                spec.num_layers, make_layer, prefix=f"{prefix}.layers"
            )
        else:
            self.layers = nn.ModuleList(make_layer(f"{prefix}.layers.{index}") for index in only)

    @property
    def own_layers(self) -> list[Layer]:
        return [*itertools.islice(self.layers, self.start_layer, self.end_layer)]

    def for_next_stage(
        self, aux_hidden_states: list[torch.Tensor], **states: torch.Tensor
    ) -> IntermediateTensors:
        """vLLM adds what earlier stages kept for the draft."""
        return IntermediateTensors(states | self.pack_local_aux_hidden_states(aux_hidden_states))
