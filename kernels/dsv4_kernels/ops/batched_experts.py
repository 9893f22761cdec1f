"""Experts over DeepEP's low-latency format, where rows arrive already grouped by expert.

The buffer is sized for the worst case and mostly uninitialised. Counts are read on the
device, and only the rows that arrived are touched.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.experts import ExpertWeights, row_tiles, staging
from dsv4_kernels.ops.experts.grouped_gemm import run_sorted
from dsv4_kernels.ops.experts.plan import make_plan
from dsv4_kernels.tl_dims import GEMM_BLOCK

_PROGRAMS_PER_EXPERT = 16  # Untuned.


class ReceiveBuffer(NamedTuple):
    rows: torch.Tensor
    """[experts, capacity, hidden size]: BF16, or FP8 in either format."""
    scales: torch.Tensor | None
    """With FP8, float32 [experts, capacity, hidden size / 128], in any memory order."""
    counts: torch.Tensor
    """int32 [experts]: the rows that arrived."""
    max_rows: int
    """A bound on the sum of the counts."""
    expected_m: int
    """A guess at each count. It affects only the choice of tiles."""


def batched_experts_reference(
    received: ReceiveBuffer, weights: ExpertWeights, out: torch.Tensor
) -> None:
    """Write each row's output to its place in BF16 `out`. The other rows there are undefined."""
    for i, expert in enumerate(torch.arange(weights.num_local_experts, device=out.device)[:, None]):
        # Reading a count would wait for a GPU.
        arrived = slice(int(received.counts[i]) if out.is_cpu else None)
        x = received.rows[i, arrived].float()
        if received.scales is not None:
            x = x * received.scales[i, arrived].repeat_interleave(dims.GEMM_BLOCK, 1)
        out[i, arrived] = weights.apply(x, expert)


class _Received(NamedTuple):
    """A `ReceiveBuffer`, as the kernel takes it. FP8 rows come as bytes."""

    rows_ptr: torch.Tensor
    scales_ptr: torch.Tensor | None
    scale_expert_stride: int
    scale_row_stride: int
    scale_group_stride: int
    counts_ptr: torch.Tensor
    FNUZ: tl.constexpr


@triton.jit(do_not_specialize=["tile_rows"])
def _compact_kernel(received, out, capacity, tile_rows, BLOCK_E: tl.constexpr):
    """rows [experts, capacity, K] to staged [rows that arrived, K], dequantized and with no gaps.

    Grid: (experts, programs that take its rows in turn). The first also lists the expert's tiles.
    """
    K: tl.constexpr = out.K
    expert = tl.program_id(0).to(tl.int64)
    offs_e = tl.arange(0, BLOCK_E)
    start = tl.sum(tl.load(received.counts_ptr + offs_e, offs_e < expert, 0)).to(tl.int64)
    channel = tl.arange(0, out.BLOCK_K)
    count = tl.load(received.counts_ptr + expert)
    if tl.program_id(1) == 0:
        row_tiles.store(out.list_ptr, expert, tl.num_programs(0), start, count, tile_rows)
    for i in range(tl.program_id(1), count, tl.num_programs(1)):
        x = tl.load(received.rows_ptr + (expert * capacity + i) * K + channel, channel < K)
        if received.scales_ptr is not None:
            offs = expert * received.scale_expert_stride + i * received.scale_row_stride
            offs += channel // GEMM_BLOCK * received.scale_group_stride
            scale = tl.load(received.scales_ptr + offs, channel < K) * (
                0.5 if received.FNUZ else 1.0
            )
            x = quant.fp8_to_fp32(x, False) * scale
        staging.store_row(
            x.to(tl.float32), out.staged_ptr + (start + i) * K, None, K, out.PLANE_SIZE, False
        )
        tl.store(out.places_ptr + start + i, expert * capacity + i)


def batched_experts_triton(
    gpu: Gpu, received: ReceiveBuffer, weights: ExpertWeights, out: torch.Tensor
) -> None:
    """[experts, capacity, hidden size] to `out` of that shape. A compaction and two GEMMs."""
    rows, scales, counts = received.rows, received.scales, received.counts
    num_experts, capacity, hidden_size = rows.shape
    checks.shaped(
        "out", out, torch.bfloat16, weights.num_local_experts, capacity, weights.hidden_size
    )
    checks.shaped("counts", counts, torch.int32, num_experts)
    checks.contiguous(rows=rows, counts=counts)
    if (scales is None) != (rows.dtype == torch.bfloat16):
        raise ValueError(f"rows must be BF16, or FP8 with scales; they are {rows.dtype}")
    max_rows = min(received.max_rows, num_experts * capacity)
    expected_rows = num_experts * received.expected_m
    plan = make_plan(gpu, weights, received.expected_m, expected_rows)
    compacted = row_tiles.SortedRows(
        staged=out.new_empty(max_rows, hidden_size, dtype=plan.up.staging.dtype),
        scales=None,
        tile_list=row_tiles.empty(out, max_rows, num_experts, plan.tile_rows),
        places=counts.new_empty(max_rows),
        top_k=None,
    )
    expert_stride, row_stride, group_stride = (0, 0, 0) if scales is None else scales.stride()
    _compact_kernel[num_experts, _PROGRAMS_PER_EXPERT](
        received=_Received(
            rows_ptr=rows if scales is None else rows.view(torch.uint8),
            scales_ptr=scales,
            scale_expert_stride=expert_stride,
            scale_row_stride=row_stride,
            scale_group_stride=group_stride,
            counts_ptr=counts,
            FNUZ=constant(rows.dtype == torch.float8_e4m3fnuz),
        ),
        out=compacted.as_outputs(plan.up.staging.plane_size),
        capacity=capacity,
        tile_rows=plan.tile_rows,
        BLOCK_E=dims.next_power_of_2(num_experts),
    )
    run_sorted(plan, compacted, weights, out, max(expected_rows, 1))
