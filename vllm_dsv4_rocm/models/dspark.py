"""Any generation's DSpark draft: window-only layers that propose a whole block in one pass."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.utils import maybe_prefix

from vllm_dsv4_rocm.checkpoint import inventory, schema
from vllm_dsv4_rocm.compat.vllm_names import DSparkConfidenceHead, DSparkMarkovHead
from vllm_dsv4_rocm.models import loading
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.dspark import DSparkStages
from vllm_dsv4_rocm.models.layers.mhc import copies
from vllm_dsv4_rocm.models.served import ServedModel


class DSparkModel(ServedModel):
    part = "dspark"
    stages: ClassVar[type[DSparkStages]]
    # vLLM lends us the target's embedding and head.
    has_own_embed_tokens = has_own_lm_head = False
    draft_id_to_target_id = None

    def build(self, config: VllmConfig, prefix: str, only: Collection[int] | None) -> None:
        speculation, spec, runtime = config.speculative_config, self.spec, self.runtime
        self.config = speculation.draft_model_config.hf_config
        self.draft_block = speculation.num_speculative_tokens
        prefix = maybe_prefix(prefix, "model")
        model: Any = self.stages(config, spec, runtime, prefix)
        model.markov_head = DSparkMarkovHead(
            spec.vocab_size, spec.vocab_size, spec.markov_rank, f"{prefix}.markov_head"
        )
        model.confidence_head = None
        if spec.has_confidence_head:
            model.confidence_head = DSparkConfidenceHead(
                spec.hidden_size + spec.markov_rank, f"{prefix}.confidence_head"
            )
        self.model = model
        self.lm_head = model.embed_tokens = None
        self.logits_processor = LogitsProcessor(spec.vocab_size)

    def dummy_step(
        self,
        layers: Sequence[Layer],
        x: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> None:
        context = self.combine_hidden_states(x.repeat(1, len(self.spec.dspark_layers)))
        nowhere: list[torch.Tensor | None] = [torch.full_like(positions, -1)]
        self.precompute_and_store_context_kv(context, positions, nowhere * self.spec.dspark_stages)
        self.model.normed(self.model.run(layers, copies(x), positions, token_ids))

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def combine_hidden_states(self, aux_hidden_states: torch.Tensor) -> torch.Tensor:
        return self.model.context(aux_hidden_states)

    def get_draft_kv_cache_layer_names(self) -> list[str]:
        return [layer.attn.window.prefix for layer in self.model.layers]

    def precompute_and_store_context_kv(
        self,
        context_states: torch.Tensor,
        context_positions: torch.Tensor,
        context_slot_mappings: list[torch.Tensor | None] | None = None,
    ) -> None:
        mappings = context_slot_mappings or [None] * self.spec.dspark_stages
        self.model.store_context(context_states, context_positions, mappings)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The head's output before its norm, which the confidence head reads."""
        x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model.run(self.model.layers, copies(x), positions, input_ids)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, self.model.normed(hidden_states))

    compute_draft_logits = compute_logits

    def map_draft_to_target(self, draft_ids: torch.Tensor) -> torch.Tensor:
        return draft_ids

    def markov_embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.model.markov_head.embed(token_ids)

    def markov_bias(self, markov_embed: torch.Tensor) -> torch.Tensor:
        return self.model.markov_head.bias(markov_embed, self.logits_processor)

    def compute_confidence(
        self, head_hidden: torch.Tensor, markov_embed: torch.Tensor
    ) -> torch.Tensor:
        return self.model.confidence_head(head_hidden, markov_embed).sigmoid()

    def load_weights(self, weights: loading.Weights) -> set[str]:
        own = (item for item in weights if schema.canonical_name(item[0]).startswith("mtp."))
        loaded = self.loader.load(own)
        if any(".confidence_head." in name for name in self.loader.left_out):
            self.model.confidence_head = None  # vLLM then estimates acceptance itself.
        return loaded

    def locate(self, name: str) -> str:
        if stage := inventory.DSPARK_HEAD.match(name):
            return "model." + name[stage.end() :]
        return "model.layers." + name.removeprefix("mtp.")
