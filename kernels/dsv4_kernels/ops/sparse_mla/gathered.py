"""Prefill attention for one request. Many queries read each row, so it is dequantized only once."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, kv_cache, rope, tiles
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.reference import Keys, Queries
from dsv4_kernels.tl_dims import HEAD_DIM, KV_GROUP, SPAN_END, SPAN_FIRST, SPAN_SIZE

_GATHER_BLOCK = 32  # Untuned.


@triton.jit(
    do_not_specialize=["first_row", "num_rows"], do_not_specialize_on_alignment=["block_table_ptr"]
)
def _gather_kernel(
    cache_ptr,
    cache_stride,
    block_table_ptr,
    out_ptr,
    first_row,
    num_rows,
    PAGE_SIZE: tl.constexpr,
    FNUZ: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Dequantize one request's rows into BF16 out [num_rows, 512]. Grid: (blocks of rows,)."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < num_rows
    rows = first_row + tl.minimum(i, num_rows - 1)
    page_ptrs = kv_cache.page_of(cache_ptr, cache_stride, block_table_ptr, rows, PAGE_SIZE)
    kv = kv_cache.load_kv_rows(page_ptrs, rows, PAGE_SIZE, FNUZ, FP8_CASTS)
    out_ptrs = out_ptr + i[:, None].to(tl.int64) * HEAD_DIM + tl.arange(0, KV_GROUP)[None, :]
    for group in tl.static_range(HEAD_DIM // KV_GROUP):
        tl.store(out_ptrs + group * KV_GROUP, kv[group], mask[:, None])


@triton.jit
def _attend(
    q, acc, m_i, l_i, rows_ptr, topk_indices_ptr, count, num_visible, BLOCK_N: tl.constexpr
):
    """Attend to the first `count` rows, or to those that as many indices name."""
    for block_start in range(0, count, BLOCK_N):
        # Spare lanes repeat the last row, which is cheaper than a mask.
        row = tl.minimum(block_start + tl.arange(0, BLOCK_N), count - 1)
        is_valid = None
        if topk_indices_ptr is not None:
            row = tl.load(topk_indices_ptr + row)
            is_valid = (row >= 0) & (row < num_visible)
            # Unsigned, so that one minimum also clamps -1.
            row = tl.minimum(row.to(tl.uint32), (num_visible - 1).to(tl.uint32))
        kv = tl.load(
            rows_ptr + row[:, None].to(tl.int64) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        )
        scores = tl.dot(q, tl.trans(kv))
        p, alpha, m_i, l_i = softmax.update(scores, count - block_start, is_valid, m_i, l_i)
        acc = tl.dot(p, kv, acc * alpha)
    return acc, m_i, l_i


@triton.jit(
    do_not_specialize=["first_token", "first_position", "num_window_rows"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _gathered_kernel(
    q_ptr,
    q_stride,
    sinks_ptr,
    positions_ptr,
    cos_sin_ptr,
    spans_ptr,
    topk_indices_ptr,
    rows_ptr,
    out_ptr,
    out_stride,
    first_token,
    first_position,
    num_window_rows,
    num_heads,
    top_k,
    COMPRESS_RATIO: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """q [tokens, heads, 512] over BF16 rows: the window's from `first_position`, then compressed.

    Grid: (tokens * blocks of heads,). It is FlashAttention with heads in the place of queries,
    since each token has keys of its own.
    """
    head_blocks = tl.cdiv(num_heads, BLOCK_H)
    token = first_token + (tl.program_id(0) // head_blocks).to(tl.int64)
    head = tl.program_id(0) % head_blocks * BLOCK_H + tl.arange(0, BLOCK_H)
    head_mask = head < num_heads
    channel = tl.arange(0, HEAD_DIM)[None, :]
    first = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_FIRST)
    end = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END)

    q_ptrs = q_ptr + token * q_stride + head[:, None] * HEAD_DIM + channel
    q = tl.load(q_ptrs, head_mask[:, None], 0.0)
    acc = tl.zeros((BLOCK_H, HEAD_DIM), tl.float32)
    m_i = tl.full((BLOCK_H,), softmax.INITIAL_M, tl.float32)
    l_i = tl.zeros((BLOCK_H,), tl.float32)
    window_ptr = rows_ptr + (first - first_position).to(tl.int64) * HEAD_DIM
    acc, m_i, l_i = _attend(
        q,
        acc,
        m_i,
        l_i,
        window_ptr,
        None,
        count=end - first,
        num_visible=end - first,
        BLOCK_N=BLOCK_N,
    )
    if COMPRESS_RATIO is not None:
        num_visible = end // COMPRESS_RATIO
        count = num_visible
        if topk_indices_ptr is not None:
            count = tl.minimum(num_visible, top_k)
            topk_indices_ptr += token * top_k
        compressed_ptr = rows_ptr + num_window_rows.to(tl.int64) * HEAD_DIM
        acc, m_i, l_i = _attend(
            q, acc, m_i, l_i, compressed_ptr, topk_indices_ptr, count, num_visible, BLOCK_N=BLOCK_N
        )
    y = acc * softmax.output_scale(m_i, l_i, tl.load(sinks_ptr + head, head_mask, 0.0))[:, None]
    y = rope.rotate_tile(y, cos_sin_ptr, tl.load(positions_ptr + token), INVERSE=True)
    out_ptrs = out_ptr + token * out_stride + head[:, None] * HEAD_DIM + channel
    tl.store(out_ptrs, y, head_mask[:, None])


def _gather_into(
    out: torch.Tensor, gpu: Gpu, cache: PagedCache, request: int, first_row: int
) -> None:
    """Fill BF16 out [rows, 512] with a request's rows from `first_row` on. One launch."""
    _gather_kernel[(cdiv(len(out), _GATHER_BLOCK),)](
        cache_ptr=cache.data,
        cache_stride=cache.data.stride(0),
        block_table_ptr=cache.block_table[request],
        out_ptr=out,
        first_row=first_row,
        num_rows=len(out),
        PAGE_SIZE=cache.page_size,
        FNUZ=cache.fnuz,
        FP8_CASTS=gpu.fp8_casts,
        BLOCK=_GATHER_BLOCK,
    )


def gathered_rows(
    num_tokens: int, seq_len: int, window: int, compress_ratio: int | None
) -> tuple[int, int]:
    """The window rows and compressed rows that a request's newest tokens can reach."""
    num_compressed = 0 if compress_ratio is None else seq_len // compress_ratio
    return min(seq_len, num_tokens + window - 1), num_compressed


def gather(gpu: Gpu, keys: Keys, batch: Batch, run: Run) -> tuple[torch.Tensor, int]:
    """A run's window rows and then its compressed rows, as BF16, and the number of the former."""
    assert run.request is not None
    num_window, num_compressed = gathered_rows(
        run.stop - run.start, run.max_seq_len, batch.window, keys.compress_ratio
    )
    rows = batch.spans.new_empty(num_window + num_compressed, dims.HEAD_DIM, dtype=torch.bfloat16)
    _gather_into(rows[:num_window], gpu, keys.window, run.request, run.max_seq_len - num_window)
    if keys.compressed is not None:
        _gather_into(rows[num_window:], gpu, keys.compressed.cache, run.request, 0)
    return rows, num_window


def attend_gathered(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor
) -> None:
    """For one request's run: a gather from each cache, and one launch of attention."""
    num_tokens, num_heads = run.stop - run.start, len(queries.sinks)
    rows, num_window_rows = gather(gpu, keys, batch, run)
    tile, topk_indices = tiles.pick(gpu.tiles.gathered_attention, num_heads), keys.topk_indices
    _gathered_kernel[(num_tokens * cdiv(num_heads, tile.block_h),)](
        q_ptr=queries.q,
        q_stride=queries.q.stride(0),
        sinks_ptr=queries.sinks,
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        spans_ptr=batch.spans,
        topk_indices_ptr=topk_indices,
        rows_ptr=rows,
        out_ptr=out,
        out_stride=out.stride(0),
        first_token=run.start,
        first_position=run.max_seq_len - num_window_rows,
        num_window_rows=num_window_rows,
        num_heads=num_heads,
        top_k=0 if topk_indices is None else topk_indices.shape[1],
        COMPRESS_RATIO=keys.compress_ratio,
        BLOCK_H=tile.block_h,
        BLOCK_N=tile.block_n,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
