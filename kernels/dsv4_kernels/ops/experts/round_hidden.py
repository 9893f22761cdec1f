"""With FP8 activations, the launch between the experts' GEMMs, which rounds the second's input."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, quant
from dsv4_kernels.ops.experts import row_tiles, staging
from dsv4_kernels.ops.experts.plan import Plan


@triton.jit
def _round_kernel(
    hidden_ptr,
    staged_ptr,
    scales_ptr,
    list_ptr,
    K: tl.constexpr,
    PLANE_SIZE: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """hidden [sorted rows, K] to staged and its scales. Grid: (programs that share the rows,)."""
    channel = tl.arange(0, BLOCK_K)
    for row in range(tl.program_id(0), row_tiles.count_rows(list_ptr), tl.num_programs(0)):
        first = tl.cast(row, tl.int64) * K
        x = tl.load(hidden_ptr + first + channel, channel < K, 0.0).to(tl.float32)
        staging.store_row(x, staged_ptr + first, scales_ptr + row, K, PLANE_SIZE, FP8_CASTS)


def round_hidden(
    plan: Plan, hidden: torch.Tensor, tile_list: torch.Tensor, expected_rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """BF16 [sorted rows, intermediate size] as the down projection's staged rows, and scales."""
    num_rows, size = hidden.shape
    staged = torch.empty_like(hidden, dtype=plan.down.staging.dtype)
    scales, block_k = hidden.new_empty(num_rows, dtype=torch.float32), dims.next_power_of_2(size)
    _round_kernel[(expected_rows,)](
        hidden_ptr=hidden,
        staged_ptr=staged,
        scales_ptr=scales,
        list_ptr=tile_list,
        K=size,
        PLANE_SIZE=plan.down.staging.plane_size,
        FP8_CASTS=plan.gpu.fp8_casts,
        BLOCK_K=block_k,
        num_warps=quant.warps_for_row(block_k),
    )
    return staged, scales
