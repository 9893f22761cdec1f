"""The experts' weights, and the definition of their results."""

from typing import NamedTuple

import torch

from dsv4_kernels import quant
from dsv4_kernels.swiglu import swiglu_reference
from dsv4_kernels.weights import Weight


class ExpertWeights(NamedTuple):
    """The experts of one rank."""

    w13: Weight
    """[experts, 2 * intermediate size, hidden size]: the gate's rows, then the up projection's."""
    w2: Weight
    """[experts, hidden size, intermediate size]: the down projection."""
    swiglu_limit: float
    first_expert: int = 0
    """The global id of this rank's first expert. Ids outside this rank, and -1, are skipped."""
    ep_size: int = 1
    """How many ranks share the experts. It affects only the choice of tiles."""
    has_even_scales: bool = True
    """Otherwise FP8 activations would lose more than their rounding. See `MAX_EVEN_SPAN`."""

    @property
    def num_local_experts(self) -> int:
        return self.w2.values.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.w2.values.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.w13.values.shape[1] // 2

    def hidden(self, x: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
        """The float32 input of the down projection. `expert` is as for `apply`."""
        w13 = self.w13.of_expert(expert).dequantize()
        return swiglu_reference(x.float() @ w13.T, self.swiglu_limit)

    def apply(
        self, x: torch.Tensor, expert: torch.Tensor, fp8_activations: bool = False
    ) -> torch.Tensor:
        """The reference output of the local expert whose index is in the tensor `expert` [1]."""
        if fp8_activations:
            hidden = quant.round_to_fp8(self.hidden(quant.round_to_fp8(x), expert))
        else:
            hidden = self.hidden(x, expert)
        return (hidden @ self.w2.of_expert(expert).dequantize().T).bfloat16()


def experts_reference(
    x: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertWeights, fp8_activations: bool = False
) -> torch.Tensor:
    """Each chosen expert's output, [tokens, top_k, hidden size]. Skipped ones are undefined.

    `fp8_activations` rounds the inputs of both GEMMs to FP8, with a power-of-two scale a row.
    """
    out = x.new_zeros(*topk_ids.shape, x.shape[1])
    local_ids = topk_ids.long() - weights.first_expert
    if topk_ids.numel() <= weights.num_local_experts:
        experts = local_ids.flatten().clamp(0, weights.num_local_experts - 1)
    else:
        experts = torch.arange(weights.num_local_experts, device=x.device)
    for expert in experts[:, None]:
        chosen = local_ids == expert
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            # Selecting rows would wait for the device.
            y = weights.apply(x, expert, fp8_activations)
            out = torch.where(chosen[:, :, None], y[:, None], out)
        elif chosen.any():
            out[chosen] = weights.apply(x[chosen.nonzero()[:, 0]], expert, fp8_activations)
    return out
