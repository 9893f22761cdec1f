"""Manifold-constrained hyper-connections (mHC): how four copies of the residual meet a sublayer.

One step closes the previous sublayer (post), then prepares the next one (pre, Sinkhorn
and RMSNorm), in two launches: the second needs sums over the whole row from the first.
"""

import torch

from dsv4_kernels import checks, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.mhc.post import post_and_project
from dsv4_kernels.ops.mhc.pre import pre_and_sinkhorn
from dsv4_kernels.ops.mhc.reference import (
    MhcWeights,
    Residual,
    mhc_post_reference,
    mhc_step_reference,
)

__all__ = [
    "MhcWeights",
    "Residual",
    "mhc_post_reference",
    "mhc_post_triton",
    "mhc_step_reference",
    "mhc_step_triton",
]


def mhc_post_triton(gpu: Gpu, y: torch.Tensor, residual: Residual) -> torch.Tensor:
    """Contiguous BF16 y [tokens, hidden size] to states [tokens, 4, hidden size]. One launch."""
    # The kernel for single tokens is there to share out the projection, and this op has none.
    table = {bound: tile for bound, tile in gpu.tiles.mhc.items() if tile.block_m > 1}
    states, _ = post_and_project(gpu, tiles.pick(table, len(y)), y, residual, None)
    return states


def mhc_step_triton(
    gpu: Gpu, y: torch.Tensor | None, residual: Residual, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    """Contiguous BF16 y [tokens, hidden size] to an x of the same shape. Two launches."""
    checks.contiguous(scale=weights.scale, base=weights.base, norm=weights.norm)
    tile = tiles.pick(gpu.tiles.mhc, len(residual.states))
    states, partials = post_and_project(gpu, tile, y, residual, weights.fn)
    return pre_and_sinkhorn(tile, states, partials, weights)
