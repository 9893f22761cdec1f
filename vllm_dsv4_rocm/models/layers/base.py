"""What start-up and the tools know of any generation's layers and model classes."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import nn
from vllm.config import VllmConfig

from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.runtime.state import Runtime


class Layer(nn.Module):
    """A decoder layer, of a target or of a draft."""

    layer_spec: LayerSpec
    ffn: Any


class Model(nn.Module):
    """A target or a draft, apart from how it starts and loads."""

    spec: ModelSpec
    runtime: Runtime
    draft_block = 0
    """For a draft whose tokens all see one another, how many a request has."""

    @classmethod
    def bare(
        cls, config: VllmConfig, spec: ModelSpec, runtime: Runtime, only: Collection[int]
    ) -> Self:
        """Its modules alone, with no start-up and no loader."""
        model = object.__new__(cls)
        nn.Module.__init__(model)
        model.spec, model.runtime = spec, runtime
        model.build(config, "", only)
        return model

    def build(self, config: VllmConfig, prefix: str, only: Collection[int] | None) -> None:
        """Create the modules. Of the target's layers, `only` names those wanted, on any stage."""
        raise NotImplementedError

    def dummy_step(
        self,
        layers: Sequence[Layer],
        x: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> None:
        """Call all that vLLM calls between the embeddings `x` and the language head."""
        raise NotImplementedError

    def decoder_layers(self) -> dict[int, Layer]:
        """Those that this rank holds, by index."""
        return {each.layer_spec.index: each for each in self.modules() if isinstance(each, Layer)}
