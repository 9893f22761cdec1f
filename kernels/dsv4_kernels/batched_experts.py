"""Experts over DeepEP's low-latency format, where rows arrive already grouped by expert.

The buffer is sized for the worst case and mostly uninitialised. Counts are read on the
device, and only the rows that arrived are touched.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, quant
from dsv4_kernels.device import Target
from dsv4_kernels.experts import Experts, run_sorted, stage_tile
from dsv4_kernels.grouped_matmul import staging

_GROUP = tl.constexpr(quant.FP8_BLOCK)
_PROGRAMS = 16


class Inbox(NamedTuple):
    rows: torch.Tensor
    """[experts, capacity, width]: BF16, or FP8 in either dialect."""
    scales: torch.Tensor | None
    """With FP8, float32 [experts, capacity, width / 128], in any memory order."""
    counts: torch.Tensor
    """int32 [experts]."""
    most: int
    """A bound on the sum of the counts."""
    typical: int
    """A guess at each count. It only sways the choice of tiles."""


def batched_experts_reference(inbox: Inbox, bank: Experts, out: torch.Tensor) -> None:
    """Answer each expert's rows in BF16 `out`, of the same shape. Its other rows are undefined."""
    for i, expert in enumerate(torch.arange(bank.size, device=out.device)[:, None]):
        # Reading a count would wait for a GPU.
        some = slice(int(inbox.counts[i]) if out.is_cpu else None)
        x = inbox.rows[i, some].float()
        if inbox.scales is not None:
            x = x * inbox.scales[i, some].repeat_interleave(quant.FP8_BLOCK, 1)
        out[i, some] = bank.apply(x, expert)


@triton.jit
def _compact_kernel(
    rows_ptr, scales_ptr, expert_stride, row_stride, group_stride, counts_ptr,
    staged_ptr, destination_ptr, capacity,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, PLANES: tl.constexpr, FNUZ: tl.constexpr,
    EXPERTS: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, EXPERTS)
    start = tl.sum(tl.load(counts_ptr + lane, lane < expert, 0)).to(tl.int64)
    channel = tl.arange(0, PADDED)
    for i in range(tl.program_id(1), tl.load(counts_ptr + expert), tl.num_programs(1)):
        x = tl.load(rows_ptr + (expert * capacity + i) * WIDTH + channel, channel < WIDTH)
        if scales_ptr is not None:
            at = expert * expert_stride + i * row_stride + channel // _GROUP * group_stride
            scale = tl.load(scales_ptr + at, channel < WIDTH) * (0.5 if FNUZ else 1.0)
            x = quant.widen_fp8(x, False) * scale
        stage_tile(x.to(tl.float32), staged_ptr + (start + i) * WIDTH, WIDTH, PLANES)
        tl.store(destination_ptr + start + i, expert * capacity + i)


def batched_experts(inbox: Inbox, bank: Experts, out: torch.Tensor, *, target: Target) -> None:
    rows, scales, counts, most, typical = inbox
    size, capacity, width = rows.shape
    checks.shaped("out", out, torch.bfloat16, bank.size, capacity, bank.down.values.shape[1])
    checks.shaped("counts", counts, torch.int32, size)
    checks.dense(rows=rows)
    if (scales is None) != (rows.dtype == torch.bfloat16):
        raise ValueError(f"rows must be BF16, or FP8 with scales; they are {rows.dtype}")
    form, most = staging(bank.gate_up, target), min(most, size * capacity)
    staged = out.new_empty(most, width, dtype=form.dtype)
    destination = counts.new_empty(most)
    _compact_kernel[size, _PROGRAMS](
        rows if scales is None else rows.view(torch.uint8), scales,
        *((0, 0, 0) if scales is None else scales.stride()), counts, staged, destination, capacity,
        width, triton.next_power_of_2(width), form.planes, rows.dtype == torch.float8_e4m3fnuz,
        triton.next_power_of_2(size),
    )  # fmt: skip
    run_sorted(staged, counts, None, destination, bank, out, typical, target)
