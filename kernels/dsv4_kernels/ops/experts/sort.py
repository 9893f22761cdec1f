"""Sort the (token, choice) pairs by expert, and stage the tokens' rows. One launch."""

import torch
import triton
import triton.language as tl

from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.experts import row_tiles, staging
from dsv4_kernels.ops.experts.plan import Plan
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.ops.experts.row_tiles import SortedRows

_BLOCK = constant(1024)  # Untuned.


@triton.jit
def _local_ids(topk_ids_ptr, pair, num_pairs, first_expert):
    """As unsigned, the ids of lower ranks and of padding lie above every local one."""
    return (tl.load(topk_ids_ptr + pair, pair < num_pairs, -1) - first_expert).to(tl.uint32)


@triton.jit(do_not_specialize=["num_pairs", "first_expert", "tile_rows"])
def _sort_kernel(
    x_ptr,
    x_stride,
    topk_ids_ptr,
    out,
    num_pairs,
    num_experts,
    first_expert,
    tile_rows,
    FP8_CASTS: tl.constexpr,
):
    """topk_ids [pairs] to the sorted pairs, and x [tokens, K] to staged. Grid: (experts + tokens,).

    An expert's program counts the pairs of lower experts, which gives its place, and each lane
    then lists the pairs that it found. So there are no atomics. Each later program stages a token.
    """
    expert = tl.program_id(0)
    if expert < num_experts:
        lane = tl.arange(0, _BLOCK)
        num_lower = tl.zeros((_BLOCK,), tl.int32)
        num_found = tl.zeros((_BLOCK,), tl.int32)
        for start in range(0, num_pairs, _BLOCK):
            local_id = _local_ids(topk_ids_ptr, start + lane, num_pairs, first_expert)
            num_lower += (local_id < expert.to(tl.uint32)).to(tl.int32)
            num_found += (local_id == expert.to(tl.uint32)).to(tl.int32)
        first_row = tl.sum(num_lower)
        row_tiles.store(out.list_ptr, expert, num_experts, first_row, tl.sum(num_found), tile_rows)
        row = first_row + tl.cumsum(num_found, 0) - num_found
        for start in range(0, num_pairs, _BLOCK):
            local_id = _local_ids(topk_ids_ptr, start + lane, num_pairs, first_expert)
            is_found = local_id == expert.to(tl.uint32)
            tl.store(out.places_ptr + row, start + lane, is_found)
            row += is_found.to(tl.int32)
    else:
        token = (expert - num_experts).to(tl.int64)
        channel = tl.arange(0, out.BLOCK_K)
        x = tl.load(x_ptr + token * x_stride + channel, channel < out.K, 0.0).to(tl.float32)
        scales_ptr = out.scales_ptr
        if scales_ptr is not None:
            scales_ptr += token
        staged_ptr = out.staged_ptr + token * out.K
        staging.store_row(x, staged_ptr, scales_ptr, out.K, out.PLANE_SIZE, FP8_CASTS)


def sort(
    gpu: Gpu, x: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertWeights, plan: Plan
) -> SortedRows:
    """BF16 x [tokens, hidden size]. The pairs of other ranks are left out."""
    (num_tokens, top_k), hidden_size = topk_ids.shape, weights.hidden_size
    num_pairs, num_experts = num_tokens * top_k, weights.num_local_experts
    rows = SortedRows(
        staged=x.new_empty(num_tokens, hidden_size, dtype=plan.up.staging.dtype),
        scales=x.new_empty(num_tokens, dtype=torch.float32) if plan.fp8_activations else None,
        tile_list=row_tiles.empty(x, num_pairs, num_experts, plan.tile_rows),
        places=x.new_empty(num_pairs, dtype=torch.int32),
        top_k=top_k,
    )
    _sort_kernel[(num_experts + num_tokens,)](
        x_ptr=x,
        x_stride=x.stride(0),
        topk_ids_ptr=topk_ids,
        out=rows.as_outputs(plan.up.staging.plane_size),
        num_pairs=num_pairs,
        num_experts=num_experts,
        first_expert=weights.first_expert,
        tile_rows=plan.tile_rows,
        FP8_CASTS=gpu.fp8_casts,
    )
    return rows
