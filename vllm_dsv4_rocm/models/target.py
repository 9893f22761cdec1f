"""What vLLM asks of any generation's target, apart from its layers."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.interfaces import SupportsEagle3, SupportsPP
from vllm.model_executor.models.utils import PPMissingLayer, maybe_prefix
from vllm.sequence import IntermediateTensors

from dsv4_kernels.dims import HC_MULT
from vllm_dsv4_rocm.models import loading
from vllm_dsv4_rocm.models.layers.balancing import Balanced
from vllm_dsv4_rocm.models.layers.mhc import copies
from vllm_dsv4_rocm.models.layers.stack import LayerStack
from vllm_dsv4_rocm.models.served import ServedModel

_PATHS = {"embed.weight": "model.embed_tokens.weight", "head.weight": "lm_head.weight"}


class TargetModel(ServedModel, Balanced, SupportsPP, SupportsEagle3):
    part = "target"
    stack: ClassVar[type[LayerStack]]
    # Hash routing and Engram need the ids on every pipeline stage, and beside prompt embeddings.
    requires_raw_input_tokens = True

    def build(self, config: VllmConfig, prefix: str, only: Collection[int] | None) -> None:
        self.config, spec = config.model_config.hf_config, self.spec
        self.model: Any = self.stack(
            config, spec, self.runtime, maybe_prefix(prefix, "model"), only
        )
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(
                spec.vocab_size, spec.hidden_size, prefix=maybe_prefix(prefix, "lm_head")
            )
        self.logits_processor = LogitsProcessor(spec.vocab_size)
        self.balance(spec, [layer.ffn.experts for layer in self.decoder_layers().values()])

    def embed_input_ids(self, input_ids: torch.Tensor | None) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        states = torch.zeros(batch_size, HC_MULT, self.spec.hidden_size, dtype=dtype, device=device)
        return IntermediateTensors({"hidden_states": states})

    def first_states(
        self,
        input_ids: torch.Tensor | None,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: torch.Tensor | None,
    ) -> torch.Tensor:
        """Those that enter this stage."""
        if get_pp_group().is_first_rank:
            return copies(
                self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            )
        assert intermediate_tensors is not None
        return intermediate_tensors["hidden_states"]

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def compute_logits_local(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=True)

    def load_weights(self, weights: loading.Weights) -> set[str]:
        self.has_new_weights = True
        return self.loader.load(item for item in weights if "mtp." not in item[0])

    def process_weights_after_loading(self) -> None:
        self.has_new_weights = True
        super().process_weights_after_loading()

    def locate(self, name: str) -> str:
        return _PATHS.get(name, f"model.{name}")
