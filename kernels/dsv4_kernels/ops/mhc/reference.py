"""The arguments of the hyper-connections, and the definition of their results."""

from typing import NamedTuple

import torch

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.rms_norm import unit_rms


class MhcWeights(NamedTuple):
    """`fn` gives 24 logits: 4 for the pre mix, 4 for the post mix and 16 for the residual mix.

    The model's head has only the first 4.
    """

    fn: torch.Tensor
    """float32 [logits, 4 * hidden size]."""
    scale: torch.Tensor
    """float32 [3]: one for each kind of logit."""
    base: torch.Tensor
    """float32 [logits]."""
    norm: torch.Tensor | None
    """The weight of the RMSNorm that follows, if one does."""
    norm_eps: float
    eps: float
    sinkhorn_iters: int

    @property
    def is_head(self) -> bool:
        return len(self.base) == HC_MULT


class Residual(NamedTuple):
    states: torch.Tensor
    """BF16 [tokens, 4, hidden size]."""
    post_mix: torch.Tensor | None = None
    """float32 [tokens, 4], while a sublayer's output is still to be added: its weight in each."""
    res_mix: torch.Tensor | None = None
    """float32 [tokens, 4, 4], along with `post_mix`: how the copies then mix."""


def mhc_post_reference(y: torch.Tensor, residual: Residual) -> torch.Tensor:
    """The states with a sublayer's output y mixed in."""
    assert residual.post_mix is not None
    mixed = torch.einsum("tij,tid->tjd", residual.res_mix, residual.states.float())
    return (mixed + residual.post_mix[:, :, None] * y[:, None].float()).to(y.dtype)


def _sinkhorn(logits: torch.Tensor, weights: MhcWeights) -> torch.Tensor:
    """Normalise rows and columns in turn, towards a matrix in which all of them sum to one."""
    matrix = logits.softmax(2) + weights.eps
    matrix = matrix / (matrix.sum(1, keepdim=True) + weights.eps)
    for _ in range(weights.sinkhorn_iters - 1):
        matrix = matrix / (matrix.sum(2, keepdim=True) + weights.eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + weights.eps)
    return matrix


def mhc_step_reference(
    y: torch.Tensor | None, residual: Residual, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    """Add y, if any, and give the next sublayer's normalised input. The head leaves no mixes."""
    states = residual.states if y is None else mhc_post_reference(y, residual)
    logits = unit_rms(states.flatten(1), weights.norm_eps) @ weights.fn.T
    kind = (torch.arange(len(weights.base), device=logits.device) // HC_MULT).clamp(max=2)
    logits = logits * weights.scale[kind] + weights.base
    pre_mix = logits[:, :HC_MULT].sigmoid() + weights.eps
    x = torch.einsum("ti,tid->td", pre_mix, states.float()).to(states.dtype)
    if weights.norm is not None:
        x = (unit_rms(x, weights.norm_eps) * weights.norm.float()).to(states.dtype)
    if weights.is_head:
        return x, Residual(states)
    post_mix = 2 * logits[:, HC_MULT : 2 * HC_MULT].sigmoid()
    res_mix = _sinkhorn(logits[:, 2 * HC_MULT :].unflatten(1, (HC_MULT, HC_MULT)), weights)
    return x, Residual(states, post_mix, res_mix)
