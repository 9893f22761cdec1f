"""The multi-token-prediction draft: one window-only layer over the target's last residual."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.distributed import in_single_pp_stage
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import maybe_prefix

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.models import loading
from vllm_dsv4_rocm.models.handover import follows_stock_target
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v4.mtp_layer import MtpLayer
from vllm_dsv4_rocm.models.v4.served import ServedV4

_EMBEDDINGS = ("embed.weight", "mtp.0.emb.tok_emb.weight")
_NUMBERED = re.compile(r"(mtp|layers)\.(\d+)\.(.+)")


class _UnlessHandedOver:
    """vLLM asks the class, just after it has built the target on the last pipeline stage."""

    def __get__(self, *_: object) -> bool:
        config = get_current_vllm_config_or_none()
        return config is None or not follows_stock_target(config, ServedV4.stock_attention)


class MtpDraft(ServedV4):
    part, stock = "mtp", "DeepSeekV4MTP"
    # Otherwise vLLM adds an embedding to the target's last stage, which `sharded_state` saves lack.
    has_own_embed_tokens: Any = _UnlessHandedOver()

    def build(self, config: VllmConfig, prefix: str, only: Collection[int] | None) -> None:
        self.config, spec, runtime = config.model_config.hf_config, self.spec, self.runtime
        prefix = maybe_prefix(prefix, "model")
        layers = [
            MtpLayer(config, spec, runtime, index, f"{prefix}.layers.{index}")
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

    def dummy_step(
        self,
        layers: Sequence[Layer],
        x: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> None:
        self._layer(0).normed(self(token_ids, positions, x.repeat(1, HC_MULT), inputs_embeds=x))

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
        tokens = Tokens(self.runtime.collectives)
        y, residual = layer(positions, None, Residual(states), input_ids, tokens)
        return layer.ops.mhc_post(y, residual).flatten(1)

    def compute_logits(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        return self.logits_processor(self.lm_head, self._layer(spec_step_idx).normed(hidden_states))

    def get_top_tokens(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        x = self._layer(spec_step_idx).normed(hidden_states)
        return self.logits_processor.get_top_tokens(self.lm_head, x)

    def stored_tensors(self) -> schema.Schema:
        embedding = schema.Entry(schema.BF16, (self.spec.vocab_size, self.spec.hidden_size))
        own = {"embed.weight": embedding} if self.has_own_embed_tokens else {}
        return super().stored_tensors() | own

    def _own(self, weights: loading.Weights) -> loading.Weights:
        """A draft in a folder of its own may number its layers after the target's."""
        needs_embedding = self.has_own_embed_tokens
        for stored_name, tensor in weights:
            name = schema.canonical_name(stored_name)
            if numbered := _NUMBERED.fullmatch(name):
                step = int(numbered[2]) - (self.spec.num_layers if numbered[1] == "layers" else 0)
                if not 0 <= step < self.spec.mtp_layers:
                    continue
                name = schema.canonical_name(f"mtp.{step}.{numbered[3]}")
            if name in _EMBEDDINGS and needs_embedding:
                needs_embedding = False
                yield "embed.weight", tensor
            elif numbered:
                yield name, tensor

    def load_weights(self, weights: loading.Weights) -> set[str]:
        return self.loader.load(self._own(weights))

    def locate(self, name: str) -> str:
        if name == "embed.weight":
            return "model.embed_tokens.weight"
        return "model.layers." + name.removeprefix("mtp.")
