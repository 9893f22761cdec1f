"""The routed experts, for tokens that each name several. `combine` sums their outputs."""

import torch

from dsv4_kernels import checks
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.experts.grouped_gemm import run_sorted
from dsv4_kernels.ops.experts.plan import (
    MAX_CONVERTED_BYTES,
    expected_rows,
    gains_from_fp8,
    make_plan,
)
from dsv4_kernels.ops.experts.reference import ExpertWeights, experts_reference
from dsv4_kernels.ops.experts.sort import sort

__all__ = [
    "ExpertWeights",
    "experts_reference",
    "experts_triton",
    "gains_from_fp8",
    "max_expert_tokens",
]

MAX_ROW_BYTES = (2 << 30) - MAX_CONVERTED_BYTES
"""The most scratch for the rows of one call, which keeps all of its scratch under 2 GiB."""


def max_expert_tokens(weights: ExpertWeights, top_k: int) -> int:
    """The power of two that `MAX_ROW_BYTES` holds, even if every choice is this rank's."""
    # A token is staged, and summed. Each choice has a hidden row and an output.
    values = 2 * weights.hidden_size + top_k * (weights.intermediate_size + weights.hidden_size)
    return 1 << (MAX_ROW_BYTES // (2 * values)).bit_length() - 1


def experts_triton(
    gpu: Gpu,
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertWeights,
    fp8_activations: bool = False,
) -> torch.Tensor:
    """BF16 x [tokens, hidden size], whose rows may be strided. A sort, and two grouped GEMMs."""
    (num_tokens, top_k), hidden_size = topk_ids.shape, weights.hidden_size
    checks.shaped("x", x, torch.bfloat16, num_tokens, hidden_size)
    checks.contiguous_rows(x=x)
    checks.contiguous(topk_ids=topk_ids)
    num_pairs = num_tokens * top_k
    own_pairs = cdiv(num_pairs, weights.ep_size)
    plan = make_plan(gpu, weights, expected_rows(weights, num_pairs), own_pairs, fp8_activations)
    out = x.new_empty(num_tokens, top_k, hidden_size)
    # The grid has room for twice a rank's share of the pairs, as routing is uneven.
    run_sorted(plan, sort(gpu, x, topk_ids, weights, plan), weights, out, 2 * own_pairs)
    return out
