"""The DSpark draft: three window-only layers that propose a whole block in one pass."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.qwen3_dspark import DSparkConfidenceHead, DSparkMarkovHead
from vllm.model_executor.models.utils import maybe_prefix

from dsv4_kernels.cache_layout import Pages
from dsv4_kernels.mhc import Residual
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.spec import DSPARK_STAGES, STREAMS
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.layers.mhc import Connection
from vllm_dsv4_rocm.layers.parameters import NormWeight
from vllm_dsv4_rocm.models import deployment, loading
from vllm_dsv4_rocm.models.handover import Replacement
from vllm_dsv4_rocm.models.warm_up import WarmUp

_OUTSIDE_LAYERS = re.compile(r"mtp\.\d+\.(?=main_|norm\.|hc_head_|markov_head\.|confidence_head\.)")


class DSparkDraft(Replacement):
    stock = "DSparkDeepseekV4ForCausalLM"
    # vLLM lends us the target's embedding and head.
    has_own_embed_tokens = has_own_lm_head = False
    draft_id_to_target_id = None

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.speculative_config.draft_model_config.hf_config
        spec, runtime = deployment.admit(vllm_config)
        self.spec = spec
        if not spec.dspark_layers:
            remedy = 'Use "method": "mtp"' if spec.mtp_layers else "Drop --speculative-config"
            raise SetupError(f"This checkpoint has no DSpark draft. {remedy}.")
        self.ops, prefix = runtime.ops, maybe_prefix(prefix, "model")
        layers = [
            DecoderLayer(vllm_config, spec, runtime, index, f"{prefix}.layers.{index}")
            for index in range(spec.layers, spec.layers + DSPARK_STAGES)
        ]
        model: Any = nn.Module()
        model.layers = nn.ModuleList(layers)
        model.main_proj = linear.by_outputs(
            len(spec.dspark_layers) * spec.width, [spec.width], linear.method(spec, runtime),
            f"{prefix}.main_proj",
        )  # fmt: skip
        model.main_norm = NormWeight(spec.width)
        model.markov_head = DSparkMarkovHead(
            spec.vocabulary, spec.vocabulary, spec.markov_rank, f"{prefix}.markov_head"
        )
        model.confidence_head = DSparkConfidenceHead(
            spec.width + spec.markov_rank, f"{prefix}.confidence_head"
        )
        self.model, self.head = model, Connection(model, spec, "hc_head", "norm", head=True)
        self.lm_head = model.embed_tokens = None
        self.logits_processor = LogitsProcessor(spec.vocabulary)
        compat.before_capture(
            WarmUp(vllm_config, spec, runtime, layers, self.head, self._warm_up_inputs)
        )

    def _warm_up_inputs(self, x: torch.Tensor, positions: torch.Tensor) -> None:
        context = self.combine_hidden_states(x.repeat(1, len(self.spec.dspark_layers)))
        self.precompute_and_store_context_kv(context, positions, [positions - 1] * DSPARK_STAGES)
        self.ops["mhc_step"](
            None, Residual(x[:, None].repeat(1, STREAMS, 1)), self.head.weights._replace(norm=None)
        )

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def combine_hidden_states(self, aux_hidden_states: torch.Tensor) -> torch.Tensor:
        """The one vector for each token from which every stage derives its context."""
        projected = self.model.main_proj(aux_hidden_states)
        return self.ops["rms_norm"](projected, (self.model.main_norm.weight,), self.spec.norm_eps)[
            0
        ]

    def get_draft_kv_cache_layer_names(self) -> list[str]:
        return [layer.attn.window.prefix for layer in self.model.layers]

    def precompute_and_store_context_kv(
        self,
        context_states: torch.Tensor,
        context_positions: torch.Tensor,
        context_slot_mappings: list[torch.Tensor | None] | None = None,
    ) -> None:
        mappings = context_slot_mappings or [None] * DSPARK_STAGES
        for layer, slots in zip(self.model.layers, mappings, strict=True):
            attn = layer.attn
            _, kv = attn.project(context_states)
            if slots is not None:
                # An insert reads no block table.
                cache = Pages(attn.window.kv_cache, slots.new_empty(0, 0), slots, attn.window.fnuz)
                self.ops["kv_insert"](
                    None, kv, context_positions, attn.angles, cache, self.spec.norm_eps
                )

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The head's output before its norm, which the confidence head reads."""
        x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        y, residual = None, Residual(x[:, None].repeat(1, STREAMS, 1))
        for layer in self.model.layers:
            y, residual = layer(y, residual, positions, input_ids)
        return self.ops["mhc_step"](y, residual, self.head.weights._replace(norm=None))[0]

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        rows = hidden_states.reshape(-1, self.spec.width)
        (x,) = self.ops["rms_norm"](rows, (self.model.norm.weight,), self.spec.norm_eps)
        return self.logits_processor(self.lm_head, x.view(hidden_states.shape))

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

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        own = (item for item in weights if item[0].startswith("mtp."))
        return loading.load(self, own, self.spec, schema.dspark(self.spec), _locate)


def _locate(name: str) -> str:
    if stage := _OUTSIDE_LAYERS.match(name):
        return "model." + name[stage.end() :]
    return "model.layers." + name.removeprefix("mtp.")
