"""V4's DSpark draft, whose head is a hyper-connection."""

from collections.abc import Sequence

import torch
from vllm.config import VllmConfig

from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.dspark import DSparkModel
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.dspark import DSparkStages
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v4.decoder import DecoderLayer
from vllm_dsv4_rocm.models.v4.served import ServedV4
from vllm_dsv4_rocm.runtime.state import Runtime


class _Stages(DSparkStages):
    make_layer = DecoderLayer

    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__(config, spec, runtime, prefix)
        self.head = HyperConnection(self, spec, "hc_head", "norm", head=True)

    def run(
        self,
        layers: Sequence[Layer],
        states: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> torch.Tensor:
        y, residual, tokens = None, Residual(states), Tokens(self.runtime.collectives)
        for layer in layers:
            y, residual = layer(positions, y, residual, token_ids, tokens)
        return self.ops.mhc_step(y, residual, self.head.weights._replace(norm=None))[0]


class DSparkDraft(ServedV4, DSparkModel):
    stock, stages = "DSparkDeepseekV4ForCausalLM", _Stages
