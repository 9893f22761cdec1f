"""The multi-token-prediction draft: one window-only layer over the target's last residual."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import in_single_pp_stage
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import maybe_prefix

from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models import loading, startup, warm_up
from vllm_dsv4_rocm.models.handover import Replacement
from vllm_dsv4_rocm.models.launches import dummy_run
from vllm_dsv4_rocm.models.layers.drafts import MtpLayer


class MtpDraft(Replacement):
    stock = "DeepSeekV4MTP"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        spec, runtime = startup.configure_engine(vllm_config)
        self.spec = spec
        if spec.dspark_layers or not spec.mtp_layers:
            remedy = 'Use "method": "dspark"' if spec.dspark_layers else "Drop --speculative-config"
            raise SetupError(f"This checkpoint has no MTP draft. {remedy}.")
        prefix = maybe_prefix(prefix, "model")
        layers = [
            MtpLayer(vllm_config, spec, runtime, index, f"{prefix}.layers.{index}")
            for index in range(spec.num_layers, spec.num_layers + spec.mtp_layers)
        ]
        model: Any = nn.Module()
        model.layers, model.embed_tokens = nn.ModuleList(layers), None
        # vLLM lends us the target's head. With a pipeline, the embedding is on another stage.
        self.model, self.lm_head = model, None
        self.has_own_embed_tokens = in_single_pp_stage()
        if self.has_own_embed_tokens:
            self.model.embed_tokens = VocabParallelEmbedding(spec.vocab_size, spec.hidden_size)
        self.logits_processor = LogitsProcessor(spec.vocab_size)
        warm_up.schedule(dummy_run.of_mtp(vllm_config, spec, runtime, layers[0]))

    def _layer(self, step: int) -> MtpLayer:
        return self.model.layers[step % len(self.model.layers)]

    def embed_input_ids(self, input_ids: torch.Tensor | None) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
        spec_step_idx: int = 0,
    ) -> torch.Tensor:
        """The residual before the head, flat: the next draft step reads it too."""
        layer = self._layer(spec_step_idx)
        embedded = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        states = layer.merge(embedded.masked_fill(positions[:, None] == 0, 0), hidden_states)
        y, residual = layer(None, Residual(states), positions, input_ids)
        return layer.ops.mhc_post(y, residual).flatten(1)

    def compute_logits(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        return self.logits_processor(self.lm_head, self._layer(spec_step_idx).normed(hidden_states))

    def get_top_tokens(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        x = self._layer(spec_step_idx).normed(hidden_states)
        return self.logits_processor.get_top_tokens(self.lm_head, x)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        embedding = schema.Entry(schema.BF16, (self.spec.vocab_size, self.spec.hidden_size))
        entries = schema.mtp(self.spec) | {"embed.weight": embedding}
        own = (item for item in weights if item[0].startswith(("mtp.", "embed.")))
        return loading.load(self, own, self.spec, entries, _locate)


def _locate(name: str) -> str:
    if name == "embed.weight":
        return "model.embed_tokens.weight"
    return "model.layers." + name.removeprefix("mtp.")
