"""Manifold-constrained hyper-connections (mHC): how four copies of the residual meet a sublayer.

One step closes the previous sublayer (post), then prepares the next one (pre, Sinkhorn
and RMSNorm), in two launches: the second needs sums over the whole row from the first.
V4.1 delays each pre mix by a sublayer, so its first launch can already sum the states.
Its step also comes in two parts, of which the sublayer needs only `mhc_input`.
"""

import torch

from dsv4_kernels import checks, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.mhc.delayed import mhc_input_triton
from dsv4_kernels.ops.mhc.post import Collapse, post_and_project
from dsv4_kernels.ops.mhc.pre import pre_and_sinkhorn
from dsv4_kernels.ops.mhc.reference import (
    MhcWeights,
    Residual,
    delayed_mhc_step_reference,
    mhc_input_reference,
    mhc_mixes_reference,
    mhc_post_reference,
    mhc_step_reference,
)
from dsv4_kernels.tiles.mhc import MhcTile

__all__ = [
    "MhcWeights",
    "Residual",
    "delayed_mhc_step_reference",
    "delayed_mhc_step_triton",
    "mhc_input_reference",
    "mhc_input_triton",
    "mhc_mixes_reference",
    "mhc_mixes_triton",
    "mhc_post_reference",
    "mhc_post_triton",
    "mhc_step_reference",
    "mhc_step_triton",
]


def _without_projection(gpu: Gpu, num_tokens: int) -> MhcTile:
    """The kernel for single tokens is there to share out the projection."""
    table = {bound: tile for bound, tile in gpu.tiles.mhc.items() if tile.block_m > 1}
    return tiles.pick(table, num_tokens)


def mhc_post_triton(gpu: Gpu, y: torch.Tensor, residual: Residual) -> torch.Tensor:
    """Contiguous BF16 y [tokens, hidden size] to states [tokens, 4, hidden size]. One launch."""
    states, _ = post_and_project(gpu, _without_projection(gpu, len(y)), y, residual, None)
    return states


def mhc_step_triton(
    gpu: Gpu, y: torch.Tensor | None, residual: Residual, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    """Contiguous BF16 y [tokens, hidden size] to an x of the same shape. Two launches."""
    checks.contiguous(scale=weights.scale, base=weights.base, norm=weights.norm)
    tile = tiles.pick(gpu.tiles.mhc, len(residual.states))
    states, partials = post_and_project(gpu, tile, y, residual, weights.fn)
    x = states.new_empty(len(states), states.shape[2])
    return x, pre_and_sinkhorn(tile, states, partials, weights, x)


def delayed_mhc_step_triton(
    gpu: Gpu, y: torch.Tensor | None, residual: Residual, pre_mix: torch.Tensor, weights: MhcWeights
) -> tuple[torch.Tensor, Residual, torch.Tensor]:
    """As `mhc_step`, but the states are read only once. Two launches."""
    checks.contiguous(scale=weights.scale, base=weights.base, norm=weights.norm)
    num_tokens, _, hidden_size = residual.states.shape
    tile = tiles.pick(gpu.tiles.mhc, num_tokens)
    x, next_pre_mix = residual.states.new_empty(num_tokens, hidden_size), torch.empty_like(pre_mix)
    states, partials = post_and_project(gpu, tile, y, residual, weights.fn, Collapse(pre_mix, x))
    return x, pre_and_sinkhorn(tile, states, partials, weights, x, next_pre_mix), next_pre_mix


def mhc_mixes_triton(
    gpu: Gpu, states: torch.Tensor, weights: MhcWeights
) -> tuple[Residual, torch.Tensor]:
    """Contiguous BF16 states [tokens, 4, hidden size] to their three mixes. Two launches."""
    checks.contiguous(scale=weights.scale, base=weights.base, norm=weights.norm)
    tile = tiles.pick(gpu.tiles.mhc, len(states))
    _, partials = post_and_project(gpu, tile, None, Residual(states), weights.fn)
    pre_mix = partials.new_empty(states.shape[:2])
    return pre_and_sinkhorn(tile, states, partials, weights, None, pre_mix), pre_mix
