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


def _logits(states: torch.Tensor, weights: MhcWeights) -> torch.Tensor:
    logits = unit_rms(states.flatten(1), weights.norm_eps) @ weights.fn.T
    kind = (torch.arange(len(weights.base), device=logits.device) // HC_MULT).clamp(max=2)
    return logits * weights.scale[kind] + weights.base


def _pre_mix(logits: torch.Tensor, weights: MhcWeights) -> torch.Tensor:
    return logits[:, :HC_MULT].sigmoid() + weights.eps


def _collapsed(states: torch.Tensor, pre_mix: torch.Tensor) -> torch.Tensor:
    return torch.einsum("ti,tid->td", pre_mix, states.float()).to(states.dtype)


def _normed(x: torch.Tensor, norm: torch.Tensor | None, eps: float) -> torch.Tensor:
    return x if norm is None else (unit_rms(x, eps) * norm.float()).to(x.dtype)


def _awaiting_output(states: torch.Tensor, logits: torch.Tensor, weights: MhcWeights) -> Residual:
    post_mix = 2 * logits[:, HC_MULT : 2 * HC_MULT].sigmoid()
    res_mix = _sinkhorn(logits[:, 2 * HC_MULT :].unflatten(1, (HC_MULT, HC_MULT)), weights)
    return Residual(states, post_mix, res_mix)


def mhc_step_reference(
    y: torch.Tensor | None, residual: Residual, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    """Add y, if any, and give the next sublayer's normalised input. The head leaves no mixes."""
    states = residual.states if y is None else mhc_post_reference(y, residual)
    logits = _logits(states, weights)
    x = _normed(_collapsed(states, _pre_mix(logits, weights)), weights.norm, weights.norm_eps)
    return x, Residual(states) if weights.is_head else _awaiting_output(states, logits, weights)


def mhc_input_reference(
    y: torch.Tensor | None,
    residual: Residual,
    pre_mix: torch.Tensor,
    norm: torch.Tensor | None,
    norm_eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add y, if any, and sum the states by the last step's `pre_mix`. Gives x and the states."""
    states = residual.states if y is None else mhc_post_reference(y, residual)
    return _normed(_collapsed(states, pre_mix), norm, norm_eps), states


def mhc_mixes_reference(states: torch.Tensor, weights: MhcWeights) -> tuple[Residual, torch.Tensor]:
    """The mixes for this sublayer's output, and the next one's pre mix [tokens, 4]."""
    logits = _logits(states, weights)
    return _awaiting_output(states, logits, weights), _pre_mix(logits, weights)


def delayed_mhc_step_reference(
    y: torch.Tensor | None, residual: Residual, pre_mix: torch.Tensor, weights: MhcWeights
) -> tuple[torch.Tensor, Residual, torch.Tensor]:
    """V4.1's step: `mhc_input`, and then `mhc_mixes`."""
    x, states = mhc_input_reference(y, residual, pre_mix, weights.norm, weights.norm_eps)
    return x, *mhc_mixes_reference(states, weights)
