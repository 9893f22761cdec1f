"""What the replayed layers take, as vLLM's `DecoderReplayLayers` cuts it down to each tail."""

from collections.abc import Callable
from typing import Any

import torch

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.models.v41.decoder import Flow

Inputs = tuple[torch.Tensor, ...]
"""y, positions, token ids, the three mixes and the states, as vLLM's replay graphs hold them."""


def packed(
    flow: Flow, positions: torch.Tensor, token_ids: Any, gather: Callable[..., torch.Tensor]
) -> Inputs:
    y, (states, post_mix, res_mix), pre_mix = flow
    if y is None or post_mix is None or res_mix is None:
        # These mixes leave the states as they are.
        y, post_mix = torch.zeros_like(states[:, 0]), torch.zeros_like(pre_mix)
        res_mix = torch.eye(HC_MULT, dtype=pre_mix.dtype, device=y.device).repeat(len(y), 1, 1)
    y, *rest = map(gather, (y, pre_mix, post_mix[:, :, None], res_mix, states))
    return y, positions, token_ids, *rest


def unpacked(
    inputs: Inputs, own: Callable[..., torch.Tensor]
) -> tuple[Flow, torch.Tensor, torch.Tensor]:
    """The flow, the positions and the token ids."""
    y, positions, token_ids, pre_mix, post_mix, res_mix, states = inputs
    residual = Residual(own(states), own(post_mix.flatten(1)), own(res_mix))
    return Flow(own(y), residual, own(pre_mix)), positions, token_ids
