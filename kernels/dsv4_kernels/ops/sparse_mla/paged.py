"""Decode attention with split-KV (flash-decoding), which reads the packed pages in place.

A row is handled as eight tiles of 64 channels, each with one scale, so nothing is padded.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, kv_cache, rope, tiles
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.merge import MAX_SPLITS, merge_splits
from dsv4_kernels.ops.sparse_mla.reference import Keys, Queries
from dsv4_kernels.tl_dims import HEAD_DIM, KV_GROUP, SPAN_END, SPAN_FIRST, SPAN_REQUEST, SPAN_SIZE

_NUM_GROUPS = tl.constexpr(dims.HEAD_DIM // dims.KV_GROUP)


@triton.jit
def _attend(
    q,
    acc,
    m_i,
    l_i,
    cache_ptr,
    cache_stride,
    block_table_ptr,
    topk_indices_ptr,
    start,
    stop,
    num_visible,
    PAGE_SIZE: tl.constexpr,
    FNUZ: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIN_LAYOUT: tl.constexpr,
):
    """Attend to one cache's rows from `start` to `stop`, or to the rows that those indices name."""
    for block_start in range(start, stop, BLOCK_N):
        # Spare lanes repeat the last row, which is cheaper than a mask.
        rows = tl.minimum(block_start + tl.arange(0, BLOCK_N), stop - 1)
        is_valid = None
        if topk_indices_ptr is not None:
            rows = tl.load(topk_indices_ptr + rows)
            is_valid = (rows >= 0) & (rows < num_visible)
            rows = tl.where(is_valid, rows, 0)
        page_ptrs = kv_cache.page_of(cache_ptr, cache_stride, block_table_ptr, rows, PAGE_SIZE)
        kv = kv_cache.load_kv_rows(page_ptrs, rows, PAGE_SIZE, FNUZ, FP8_CASTS, PIN_LAYOUT)
        scores = tl.zeros((m_i.shape[0], BLOCK_N), tl.float32)
        for i in tl.static_range(_NUM_GROUPS):
            scores = tl.dot(q[i], tl.trans(kv[i]), scores)
        p, alpha, m_i, l_i = softmax.update(scores, stop - block_start, is_valid, m_i, l_i)
        updated = ()
        for i in tl.static_range(_NUM_GROUPS):
            updated += (tl.dot(p, kv[i], acc[i] * alpha),)
        acc = updated
    return acc, m_i, l_i


@triton.jit(
    do_not_specialize=["first_token", "window_table_stride", "compressed_table_stride"],
    do_not_specialize_on_alignment=["positions_ptr", "window_table_ptr", "compressed_table_ptr"],
)
def _paged_kernel(
    q_ptr,
    q_stride,
    sinks_ptr,
    positions_ptr,
    cos_sin_ptr,
    spans_ptr,
    topk_indices_ptr,
    window_ptr,
    window_stride,
    window_table_ptr,
    window_table_stride,
    compressed_ptr,
    compressed_stride,
    compressed_table_ptr,
    compressed_table_stride,
    out_ptr,
    out_stride,
    partial_out_ptr,
    partial_stats_ptr,
    first_token,
    num_heads,
    top_k,
    WINDOW_PAGE_SIZE: tl.constexpr,
    WINDOW_FNUZ: tl.constexpr,
    COMPRESSED_PAGE_SIZE: tl.constexpr,
    COMPRESSED_FNUZ: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PIN_LAYOUT: tl.constexpr,
):
    """q [tokens, heads, 512] to out, or with splits to partial_out [tokens, heads, splits, 512].

    Grid: (tokens * blocks of heads, splits). All heads share each key, so heads take the place
    that queries have in FlashAttention. `q` and `acc` are tuples of eight [BLOCK_H, 64] tiles.
    """
    head_blocks = tl.cdiv(num_heads, BLOCK_H)
    token_in_run = (tl.program_id(0) // head_blocks).to(tl.int64)
    token = first_token + token_in_run
    head = tl.program_id(0) % head_blocks * BLOCK_H + tl.arange(0, BLOCK_H)
    head_mask = head < num_heads
    offs = head[:, None] * HEAD_DIM + tl.arange(0, KV_GROUP)[None, :]
    request = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_REQUEST).to(tl.int64)
    first = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_FIRST)
    end = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END)
    num_compressed = 0
    if compressed_ptr is not None:
        num_compressed = end // COMPRESS_RATIO
    if topk_indices_ptr is not None:
        num_compressed = tl.minimum(num_compressed, top_k)
        topk_indices_ptr += token * top_k

    # Line up the window's keys, padded to whole blocks, and then the compressed ones.
    # Each split takes an equal stretch of that line.
    window_size = tl.cdiv(end - first, BLOCK_N) * BLOCK_N
    split_size = (
        tl.cdiv(tl.cdiv(window_size + num_compressed, BLOCK_N), tl.num_programs(1)) * BLOCK_N
    )
    split_start = tl.program_id(1) * split_size
    q, acc = (), ()
    for i in tl.static_range(_NUM_GROUPS):
        q += (tl.load(q_ptr + token * q_stride + offs + i * KV_GROUP, head_mask[:, None], 0.0),)
        acc += (tl.zeros((BLOCK_H, KV_GROUP), tl.float32),)
    m_i = tl.full((BLOCK_H,), softmax.INITIAL_M, tl.float32)
    l_i = tl.zeros((BLOCK_H,), tl.float32)
    acc, m_i, l_i = _attend(
        q,
        acc,
        m_i,
        l_i,
        cache_ptr=window_ptr,
        cache_stride=window_stride,
        block_table_ptr=window_table_ptr + request * window_table_stride,
        topk_indices_ptr=None,
        start=first + split_start,
        stop=tl.minimum(first + split_start + split_size, end),
        num_visible=end,
        PAGE_SIZE=WINDOW_PAGE_SIZE,
        FNUZ=WINDOW_FNUZ,
        FP8_CASTS=FP8_CASTS,
        BLOCK_N=BLOCK_N,
        PIN_LAYOUT=PIN_LAYOUT,
    )
    if compressed_ptr is not None:
        acc, m_i, l_i = _attend(
            q,
            acc,
            m_i,
            l_i,
            cache_ptr=compressed_ptr,
            cache_stride=compressed_stride,
            block_table_ptr=compressed_table_ptr + request * compressed_table_stride,
            topk_indices_ptr=topk_indices_ptr,
            start=tl.maximum(split_start - window_size, 0),
            stop=tl.minimum(split_start + split_size - window_size, num_compressed),
            num_visible=end // COMPRESS_RATIO,
            PAGE_SIZE=COMPRESSED_PAGE_SIZE,
            FNUZ=COMPRESSED_FNUZ,
            FP8_CASTS=FP8_CASTS,
            BLOCK_N=BLOCK_N,
            PIN_LAYOUT=PIN_LAYOUT,
        )

    if partial_out_ptr is None:
        scale = softmax.output_scale(m_i, l_i, tl.load(sinks_ptr + head, head_mask, 0.0))[:, None]
        for i in tl.static_range(_NUM_GROUPS):
            y = acc[i] * scale
            if i == _NUM_GROUPS - 1:
                y = rope.rotate_tile(y, cos_sin_ptr, tl.load(positions_ptr + token), INVERSE=True)
            tl.store(out_ptr + token * out_stride + offs + i * KV_GROUP, y, head_mask[:, None])
    else:
        partial = (token_in_run * num_heads + head) * tl.num_programs(1) + tl.program_id(1)
        tl.store(partial_stats_ptr + 2 * partial, m_i, head_mask)
        tl.store(partial_stats_ptr + 2 * partial + 1, l_i, head_mask)
        partial_ptrs = (
            partial_out_ptr + partial[:, None] * HEAD_DIM + tl.arange(0, KV_GROUP)[None, :]
        )
        for i in tl.static_range(_NUM_GROUPS):
            has_keys = split_start < window_size + num_compressed
            tl.store(partial_ptrs + i * KV_GROUP, acc[i], head_mask[:, None] & has_keys)


def attend_paged(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor
) -> None:
    """One launch for a run's tokens. If they leave the GPU idle, split-KV and a merge."""
    num_tokens, num_heads = run.stop - run.start, len(queries.sinks)
    table = gpu.tiles.paged_few_heads if num_heads < 64 else gpu.tiles.paged_many_heads
    tile = tiles.pick(table, num_tokens)
    num_programs = num_tokens * cdiv(num_heads, tile.block_h)
    key_blocks = cdiv(batch.window + keys.max_compressed(run), tile.block_n)
    splits_to_fill_gpu = gpu.compute_units * tile.programs_per_cu // num_programs
    num_splits = max(1, min(MAX_SPLITS, key_blocks, splits_to_fill_gpu))
    partial_out = partial_stats = None
    if num_splits > 1:
        partial_out = queries.sinks.new_empty(num_tokens, num_heads, num_splits, dims.HEAD_DIM)
        partial_stats = queries.sinks.new_empty(num_tokens, num_heads, num_splits, 2)
    window, topk_indices = keys.window, keys.topk_indices
    # Without compressed rows the kernel ignores these arguments, so the window fills them.
    compressed = window if keys.compressed is None else keys.compressed.cache
    _paged_kernel[num_programs, num_splits](
        q_ptr=queries.q,
        q_stride=queries.q.stride(0),
        sinks_ptr=queries.sinks,
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        spans_ptr=batch.spans,
        topk_indices_ptr=topk_indices,
        window_ptr=window.data,
        window_stride=window.data.stride(0),
        window_table_ptr=window.block_table,
        window_table_stride=window.block_table.stride(0),
        compressed_ptr=None if keys.compressed is None else compressed.data,
        compressed_stride=compressed.data.stride(0),
        compressed_table_ptr=compressed.block_table,
        compressed_table_stride=compressed.block_table.stride(0),
        out_ptr=out,
        out_stride=out.stride(0),
        partial_out_ptr=partial_out,
        partial_stats_ptr=partial_stats,
        first_token=run.start,
        num_heads=num_heads,
        top_k=0 if topk_indices is None else topk_indices.shape[1],
        WINDOW_PAGE_SIZE=window.page_size,
        WINDOW_FNUZ=window.fnuz,
        COMPRESSED_PAGE_SIZE=compressed.page_size,
        COMPRESSED_FNUZ=compressed.fnuz,
        COMPRESS_RATIO=keys.compress_ratio,
        FP8_CASTS=gpu.fp8_casts,
        BLOCK_H=tile.block_h,
        BLOCK_N=tile.block_n,
        PIN_LAYOUT=tile.pin_layout,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    if partial_out is not None and partial_stats is not None:
        merge_splits(partial_out, partial_stats, queries, run.start, out)
