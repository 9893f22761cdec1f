"""The DSpark draft: three window-only layers that propose a whole block in one pass."""

import functools
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.utils import maybe_prefix

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint import inventory, schema, speculation
from vllm_dsv4_rocm.compat.vllm_names import DSparkConfidenceHead, DSparkMarkovHead
from vllm_dsv4_rocm.models import loading, startup, warm_up
from vllm_dsv4_rocm.models.handover import Replacement
from vllm_dsv4_rocm.models.launches import dummy_run
from vllm_dsv4_rocm.models.layers.drafts import DSparkStages


class DSparkDraft(Replacement):
    stock = "DSparkDeepseekV4ForCausalLM"
    # vLLM lends us the target's embedding and head.
    has_own_embed_tokens = has_own_lm_head = False
    draft_id_to_target_id = None

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.speculative_config.draft_model_config.hf_config
        self.spec = spec = speculation.engine_spec(vllm_config)
        _, runtime = startup.configure_draft(vllm_config)
        prefix = maybe_prefix(prefix, "model")
        model: Any = DSparkStages(vllm_config, spec, runtime, prefix)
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
        warm_up.schedule(dummy_run.of_dspark(vllm_config, spec, runtime, model))
        entries = functools.partial(schema.dspark, spec)
        self.loader = loading.Loader(self, vllm_config, spec, runtime, entries, _locate)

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
        y, residual = None, Residual(x[:, None].repeat(1, HC_MULT, 1))
        for layer in self.model.layers:
            y, residual = layer(positions, y, residual, input_ids)
        return self.model.mixed(y, residual)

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


def _locate(name: str) -> str:
    if stage := inventory.DSPARK_HEAD.match(name):
        return "model." + name[stage.end() :]
    return "model.layers." + name.removeprefix("mtp.")
