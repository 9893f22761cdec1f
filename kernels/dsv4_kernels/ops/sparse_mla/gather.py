"""Dequantize the rows that a run of prefills can reach. Many queries then read each one.

The buffer holds every request's window rows, and then every request's compressed rows. A request
has room for a full window before its first token, and rows before position 0 stay unwritten.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, kv_cache
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.sparse_mla.reference import Keys
from dsv4_kernels.tl_dims import (
    HEAD_DIM,
    KV_GROUP,
    PREFILL_CONTEXT,
    PREFILL_REQUEST,
    PREFILL_SEQ_LEN,
    PREFILL_SIZE,
    PREFILL_START,
    PREFILL_STOP,
)

NO_COMPRESSION = 2**31 - 1
"""As a ratio, it leaves no compressed rows."""
_BLOCK = constant(32)  # Untuned.


class Gathered(NamedTuple):
    rows: torch.Tensor
    """BF16 [rows, 512]."""
    num_window_rows: int


def window_rows(num_tokens: int, num_prefills: int, window: int) -> int:
    return num_tokens + num_prefills * (window - 1)


def origins_reference(
    table: torch.Tensor, window: int, num_window_rows: int, compress_ratio: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each prefill, the rows of the buffer for its position 0 and its compressed row 0."""
    _, _, stop, seq_len, context = table.unbind(1)
    count = torch.arange(1, len(table) + 1, dtype=table.dtype, device=table.device)
    return stop + count * (window - 1) - seq_len, num_window_rows + context // compress_ratio


@triton.jit
def origins(prefills_ptr, prefill, window, num_window_rows, compress_ratio):
    """`origins_reference` for one prefill."""
    stop = tl.load(prefills_ptr + prefill * PREFILL_SIZE + PREFILL_STOP)
    seq_len = tl.load(prefills_ptr + prefill * PREFILL_SIZE + PREFILL_SEQ_LEN)
    context = tl.load(prefills_ptr + prefill * PREFILL_SIZE + PREFILL_CONTEXT)
    window_origin = stop + (prefill + 1) * (window - 1) - seq_len
    return window_origin, num_window_rows + context // compress_ratio


@triton.jit
def _copy_block(pages, block_table_ptr, out_ptr, origin, start, stop, FP8_CASTS: tl.constexpr):
    """This program's block of one request's rows from `start` to `stop`."""
    start += tl.program_id(0) * _BLOCK
    if start < stop:
        rows = tl.minimum(start + tl.arange(0, _BLOCK), stop - 1)
        kv = kv_cache.load_kv_rows(pages, block_table_ptr, rows, FP8_CASTS, KV_GROUP)
        out_ptrs = out_ptr + (origin + rows[:, None]).to(tl.int64) * HEAD_DIM
        mask = start + tl.arange(0, _BLOCK)[:, None] < stop
        for group in tl.static_range(len(kv)):
            tl.store(out_ptrs + group * KV_GROUP + tl.arange(0, KV_GROUP), kv[group], mask)


@triton.jit(
    do_not_specialize=[
        "window_table_stride",
        "compressed_table_stride",
        "num_window_rows",
        "compress_ratio",
    ],
    do_not_specialize_on_alignment=["window_table_ptr", "compressed_table_ptr"],
)
def _gather_kernel(
    prefills_ptr,
    window_pages,
    window_table_ptr,
    window_table_stride,
    compressed_pages,
    compressed_table_ptr,
    compressed_table_stride,
    out_ptr,
    window,
    num_window_rows,
    compress_ratio,
    FP8_CASTS: tl.constexpr,
):
    """Both caches to BF16 out [rows, 512]. Grid: (blocks of rows, prefills, caches)."""
    prefill = tl.program_id(1)
    entry_ptr = prefills_ptr + prefill * PREFILL_SIZE
    request = tl.load(entry_ptr + PREFILL_REQUEST).to(tl.int64)
    seq_len = tl.load(entry_ptr + PREFILL_SEQ_LEN)
    num_tokens = tl.load(entry_ptr + PREFILL_STOP) - tl.load(entry_ptr + PREFILL_START)
    window_origin, compressed_origin = origins(
        prefills_ptr, prefill, window, num_window_rows, compress_ratio
    )
    if tl.program_id(2) == 0:
        start = tl.maximum(seq_len - num_tokens - (window - 1), 0)
        table_ptr = window_table_ptr + request * window_table_stride
        _copy_block(window_pages, table_ptr, out_ptr, window_origin, start, seq_len, FP8_CASTS)
    else:
        stop = seq_len // compress_ratio
        table_ptr = compressed_table_ptr + request * compressed_table_stride
        _copy_block(compressed_pages, table_ptr, out_ptr, compressed_origin, 0, stop, FP8_CASTS)


def gather(gpu: Gpu, keys: Keys, batch: Batch, run: Run) -> Gathered:
    """One launch for all of a run's prefills and both caches."""
    assert run.prefills is not None
    table, max_query_len, context = run.prefills
    window, ratio = keys.window, keys.compress_ratio or NO_COMPRESSION
    # Without compressed rows no program reads these arguments, so the window fills them.
    compressed = window if keys.compressed is None else keys.compressed.cache
    num_window_rows = window_rows(run.stop - run.start, run.num_prefills, batch.window)
    rows = table.new_empty(num_window_rows + context // ratio, dims.HEAD_DIM, dtype=torch.bfloat16)
    most_rows = max(max_query_len + batch.window - 1, min(run.max_seq_len, context) // ratio)
    num_caches = 1 if keys.compressed is None else 2
    _gather_kernel[cdiv(most_rows, _BLOCK.value), run.num_prefills, num_caches](
        prefills_ptr=table,
        window_pages=window.pages,
        window_table_ptr=window.block_table,
        window_table_stride=window.block_table.stride(0),
        compressed_pages=compressed.pages,
        compressed_table_ptr=compressed.block_table,
        compressed_table_stride=compressed.block_table.stride(0),
        out_ptr=rows,
        window=batch.window,
        num_window_rows=num_window_rows,
        compress_ratio=ratio,
        FP8_CASTS=gpu.fp8_casts,
    )
    return Gathered(rows, num_window_rows)
