"""V4.1's DSpark draft, whose head takes its last layer's pre mix."""

import re
from collections.abc import Sequence

import torch
from vllm.config import VllmConfig

from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.dspark import DSparkModel
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.dspark import DSparkStages
from vllm_dsv4_rocm.models.layers.parameters import NormWeight
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v41.decoder import DecoderLayer, Flow, first_pre_mix
from vllm_dsv4_rocm.models.v41.served import ServedV41
from vllm_dsv4_rocm.runtime.state import Runtime

_MARKOV = {"embed": "markov_w1", "head": "markov_w2"}
"""From the checkpoint's names to those of vLLM's module."""


class _Stages(DSparkStages):
    make_layer = DecoderLayer

    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__(config, spec, runtime, prefix)
        self.norm = NormWeight(spec.hidden_size)

    def run(
        self,
        layers: Sequence[Layer],
        states: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> torch.Tensor:
        flow = Flow(None, Residual(states), first_pre_mix(states))
        for layer in layers:
            flow = layer(positions, flow, token_ids, Tokens(self.runtime.collectives))
        return self.ops.mhc_input(*flow, None, 0.0)[0]


class DSparkDraft(ServedV41, DSparkModel):
    stock, stages = "DSparkDeepseekV4ForCausalLM", _Stages

    def locate(self, name: str) -> str:
        renamed = re.sub(r"(?<=markov_head\.)(embed|head)", lambda found: _MARKOV[found[0]], name)
        return super().locate(renamed)
