"""The weighted sum of a token's expert outputs, with the shared expert's."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.experts import ExpertWeights

_BLOCK = 1024  # Untuned.


def combine_reference(
    expert_outputs: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertWeights,
    shared_output: torch.Tensor | None = None,
) -> torch.Tensor:
    """[tokens, top_k, hidden size] to [tokens, hidden size]. Only this rank's experts count."""
    local_ids = topk_ids - weights.first_expert
    is_local = (local_ids >= 0) & (local_ids < weights.num_local_experts)
    total = torch.where(is_local[:, :, None], expert_outputs * topk_weights[:, :, None], 0).sum(1)
    return (total if shared_output is None else total + shared_output).to(expert_outputs.dtype)


@triton.jit(do_not_specialize=["first_expert"])
def _combine_kernel(
    expert_outputs_ptr,
    topk_weights_ptr,
    topk_ids_ptr,
    shared_ptr,
    out_ptr,
    hidden_size,
    num_experts,
    first_expert,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sum [tokens, TOP_K, hidden size] in float32. Grid: (tokens, blocks of channels)."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < hidden_size
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        local_id = tl.load(topk_ids_ptr + pair) - first_expert
        y = tl.load(expert_outputs_ptr + pair * hidden_size + channel, mask, 0.0).to(tl.float32)
        # Another rank's row was never written, and may hold NaN.
        is_local = (local_id >= 0) & (local_id < num_experts)
        acc += tl.where(is_local, y * tl.load(topk_weights_ptr + pair), 0)
    if shared_ptr is not None:
        acc += tl.load(shared_ptr + token * hidden_size + channel, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + token * hidden_size + channel, acc, mask)


def combine_triton(
    gpu: Gpu,
    expert_outputs: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertWeights,
    shared_output: torch.Tensor | None = None,
) -> torch.Tensor:
    """Contiguous [tokens, top_k, hidden size] to [tokens, hidden size]. One launch."""
    checks.contiguous(
        expert_outputs=expert_outputs,
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        shared_output=shared_output,
    )
    num_tokens, top_k, hidden_size = expert_outputs.shape
    out = expert_outputs.new_empty(num_tokens, hidden_size)
    _combine_kernel[num_tokens, cdiv(hidden_size, _BLOCK)](
        expert_outputs_ptr=expert_outputs,
        topk_weights_ptr=topk_weights,
        topk_ids_ptr=topk_ids,
        shared_ptr=shared_output,
        out_ptr=out,
        hidden_size=hidden_size,
        num_experts=weights.num_local_experts,
        first_expert=weights.first_expert,
        TOP_K=top_k,
        BLOCK=_BLOCK,
    )
    return out
