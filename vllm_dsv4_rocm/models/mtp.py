"""The multi-token-prediction draft: one window-only layer over the target's last streams."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import maybe_prefix

from dsv4_kernels.mhc import Residual
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.spec import STREAMS, ModelSpec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.layers.mhc import Connection
from vllm_dsv4_rocm.layers.parameters import NormWeight
from vllm_dsv4_rocm.models import deployment, loading
from vllm_dsv4_rocm.models.handover import Replacement
from vllm_dsv4_rocm.models.warm_up import WarmUp
from vllm_dsv4_rocm.runtime import Runtime


class MtpLayer(DecoderLayer):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, index: int, prefix: str
    ) -> None:
        super().__init__(config, spec, runtime, index, prefix)
        self.enorm, self.hnorm, self.eps = (
            NormWeight(spec.width),
            NormWeight(spec.width),
            spec.norm_eps,
        )
        self.e_proj, self.h_proj = (
            linear.by_outputs(
                spec.width, [spec.width], linear.method(spec, runtime), f"{prefix}.{name}"
            )
            for name in ("e_proj", "h_proj")
        )
        self.head = Connection(self, spec, "hc_head", "norm", head=True)

    def merge(self, embedded: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
        """The layer's input, from the next token's embedding and flat previous streams."""
        (e,) = self.ops["rms_norm"](embedded, (self.enorm.weight,), self.eps)
        (h,) = self.ops["rms_norm"](streams.reshape(-1, e.shape[1]), (self.hnorm.weight,), self.eps)
        return self.h_proj(h).unflatten(0, (-1, STREAMS)) + self.e_proj(e)[:, None]


class MtpDraft(Replacement):
    stock = "DeepSeekV4MTP"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        spec, runtime = deployment.admit(vllm_config)
        self.spec = spec
        if spec.dspark_layers or not spec.mtp_layers:
            remedy = 'Use "method": "dspark"' if spec.dspark_layers else "Drop --speculative-config"
            raise SetupError(f"This checkpoint has no MTP draft. {remedy}.")
        prefix = maybe_prefix(prefix, "model")
        layers = [
            MtpLayer(vllm_config, spec, runtime, index, f"{prefix}.layers.{index}")
            for index in range(spec.layers, spec.layers + spec.mtp_layers)
        ]
        model: Any = nn.Module()
        model.layers, model.embed_tokens = nn.ModuleList(layers), None
        # vLLM lends us the target's head, and its embedding if that is on this pipeline stage.
        self.model, self.lm_head = model, None
        self.has_own_embed_tokens = not get_pp_group().is_first_rank
        if self.has_own_embed_tokens:
            self.model.embed_tokens = VocabParallelEmbedding(spec.vocabulary, spec.width)
        self.logits_processor = LogitsProcessor(spec.vocabulary)
        compat.before_capture(
            WarmUp(vllm_config, spec, runtime, layers, layers[0].head, self._warm_up_inputs)
        )

    def _warm_up_inputs(self, x: torch.Tensor, positions: torch.Tensor) -> None:
        self.model.layers[0].merge(x, x.repeat(1, STREAMS))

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
        """The streams before the head, flat: the next draft step reads them too."""
        layer = self._layer(spec_step_idx)
        embedded = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        streams = layer.merge(embedded.masked_fill(positions[:, None] == 0, 0), hidden_states)
        y, residual = layer(None, Residual(streams), positions, input_ids)
        return layer.ops["mhc_post"](y, residual).flatten(1)

    def _normed(self, hidden_states: torch.Tensor, step: int) -> torch.Tensor:
        layer, streams = self._layer(step), hidden_states.unflatten(1, (STREAMS, -1)).contiguous()
        return layer.ops["mhc_step"](None, Residual(streams), layer.head.weights)[0]

    def compute_logits(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        return self.logits_processor(self.lm_head, self._normed(hidden_states, spec_step_idx))

    def get_top_tokens(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        x = self._normed(hidden_states, spec_step_idx)
        return self.logits_processor.get_top_tokens(self.lm_head, x)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        embedding = schema.Entry(schema.BF16, (self.spec.vocabulary, self.spec.width))
        entries = schema.mtp(self.spec) | {"embed.weight": embedding}
        own = (item for item in weights if item[0].startswith(("mtp.", "embed.")))
        return loading.load(self, own, self.spec, entries, _locate)


def _locate(name: str) -> str:
    if name == "embed.weight":
        return "model.embed_tokens.weight"
    return "model.layers." + name.removeprefix("mtp.")
