"""Decode attention with split-KV (flash-decoding), which reads the packed pages in place.

A token's keys form one line: the window's, padded to whole blocks, and then the compressed ones.
Each split takes an equal stretch of that line, so a block is all in one cache or all in the other.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import chiplets, dims, kv_cache, tiles
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.merge import MAX_SPLITS, merge_splits
from dsv4_kernels.ops.sparse_mla.reference import Keys, Queries
from dsv4_kernels.tl_dims import HEAD_DIM, SPAN_END, SPAN_FIRST, SPAN_REQUEST, SPAN_SIZE

_MERGE_COST = 2
"""A merge takes about as long as this many blocks of keys: on an H100, 64 tokens of 64 heads."""


@triton.jit
def _rows(block_start, line, topk_indices_ptr, BLOCK_N: tl.constexpr):
    """A block's request-local rows. Spare lanes repeat the last, which is cheaper than a mask."""
    first, end, window_size, stop = line
    in_window = tl.minimum(block_start, stop - 1) < window_size
    i = tl.minimum(block_start + tl.arange(0, BLOCK_N), stop - 1)
    rows = tl.where(in_window, tl.minimum(first + i, end - 1), i - window_size)
    if topk_indices_ptr is not None:
        rows = tl.load(topk_indices_ptr + rows, ~in_window, rows)
    return rows


@triton.jit
def _look_up(block_start, line, rows, num_visible, tables, PAGE_SIZES: tl.constexpr):
    """Each row's block in its cache, and its place there. A stray index reads row 0."""
    _, end, window_size, stop = line
    in_window = tl.minimum(block_start, stop - 1) < window_size
    rows = rows.to(tl.uint32)
    rows = tl.where(rows < tl.where(in_window, end, num_visible).to(tl.uint32), rows, 0)
    page = tl.where(in_window, rows // PAGE_SIZES[0], rows // PAGE_SIZES[1])
    i = tl.where(in_window, rows % PAGE_SIZES[0], rows % PAGE_SIZES[1])
    return tl.load(_either(in_window, tables[0], tables[1]) + page), i.to(tl.int32)


@triton.jit
def _either(condition, ptr, other_ptr):
    """Select as integers: AMD's buffer instructions need a pointer's base at compile time."""
    return tl.where(condition, ptr.to(tl.int64), other_ptr.to(tl.int64)).to(ptr.dtype)


@triton.jit
def _fetch(
    block_start,
    line,
    located,
    caches,
    PAGE_SIZES: tl.constexpr,
    AS_WORDS: tl.constexpr,
    SHORT_LOADS: tl.constexpr,
):
    """The stored rows of a block of keys, from what `_look_up` found."""
    _, _, window_size, stop = line
    blocks, places = located
    cache_ptrs, strides = caches
    in_window = tl.minimum(block_start, stop - 1) < window_size
    stride = tl.where(in_window, strides[0], strides[1])
    cache_ptr = _either(in_window, cache_ptrs[0], cache_ptrs[1])
    page_ptrs = cache_ptr + tl.maximum(blocks, 0).to(tl.int64) * stride
    page_size = tl.where(in_window, PAGE_SIZES[0], PAGE_SIZES[1])
    return kv_cache.fetch_kv_rows(page_ptrs, places, page_size, AS_WORDS, SHORT_LOADS)


@triton.jit
def _attend(
    q,
    head_mask,
    keys,
    topk_indices_ptr,
    PAGE_SIZES: tl.constexpr,
    UNITS: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    FNUZ_CASTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    SHORT_LOADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ONLINE: tl.constexpr,
):
    """acc, m_i and l_i, from one pass over a split's keys.

    The block table is read a block before the keys, and the indices a block before that, so that no
    load waits for another. With PREFETCH, all three are one more block ahead of the products.
    """
    start, line, num_visible, tables, caches = keys
    first, end, window_size, stop = line
    rows = _rows(start, line, topk_indices_ptr, BLOCK_N)
    next_rows = _rows(start + BLOCK_N, line, topk_indices_ptr, BLOCK_N)
    located = _look_up(start, line, rows, num_visible, tables, PAGE_SIZES)
    # Bytes that wait for the next step would each take a register.
    AS_WORDS: tl.constexpr = PREFETCH or FNUZ_CASTS
    if PREFETCH:
        following = _fetch(start, line, located, caches, PAGE_SIZES, AS_WORDS, SHORT_LOADS)
        located = _look_up(start + BLOCK_N, line, next_rows, num_visible, tables, PAGE_SIZES)
        next_rows = _rows(start + 2 * BLOCK_N, line, topk_indices_ptr, BLOCK_N)
    acc, m_i, terms = softmax.begin(q, BLOCK_N, ONLINE)
    for block_start in tl.range(start, stop, BLOCK_N, num_stages=NUM_STAGES):
        in_window = block_start < window_size
        fetch_start, to_fetch = block_start + PREFETCH * BLOCK_N, located
        next_start = fetch_start + BLOCK_N
        located = _look_up(next_start, line, next_rows, num_visible, tables, PAGE_SIZES)
        next_rows = _rows(next_start + BLOCK_N, line, topk_indices_ptr, BLOCK_N)
        fetched = _fetch(fetch_start, line, to_fetch, caches, PAGE_SIZES, AS_WORDS, SHORT_LOADS)
        if PREFETCH:
            fetched, following = following, fetched
        unit = tl.where(in_window, UNITS[0], UNITS[1])
        kv = kv_cache.dequantize_kv_rows(fetched, unit, FP8_CASTS, FNUZ_CASTS, q[0].shape[1])
        scores = softmax.scores_of(q, head_mask, kv, block_start)
        num_left = tl.where(in_window, end - first, stop) - block_start
        if num_left < BLOCK_N:
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < num_left, scores, -float("inf"))
        acc, m_i, terms = softmax.update(scores, kv, acc, m_i, terms, ONLINE)
    return acc, m_i, tl.sum(terms, 1)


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
    WINDOW_UNIT: tl.constexpr,
    COMPRESSED_PAGE_SIZE: tl.constexpr,
    COMPRESSED_UNIT: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    FP8_CASTS: tl.constexpr,
    FNUZ_CASTS: tl.constexpr,
    CHIPLETS: tl.constexpr,
    WAVE_SIZE: tl.constexpr,
    PREFETCH: tl.constexpr,
    SHORT_LOADS: tl.constexpr,
    FIXED_SHIFT: tl.constexpr,
    HOLDS_Q: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """q [tokens, heads, 512] to out, or with splits to partial_out [tokens, heads, splits, 512].

    Grid: (tokens * blocks of heads, splits). A key is dequantized once for a block of heads.
    """
    head_blocks = tl.cdiv(num_heads, BLOCK_H)
    program = chiplets.reorder(tl.program_id(0), tl.num_programs(0), head_blocks, CHIPLETS)
    token_in_run = (program // head_blocks).to(tl.int64)
    token = first_token + token_in_run
    head = program % head_blocks * BLOCK_H + tl.arange(0, BLOCK_H)
    head_mask = head < num_heads
    request = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_REQUEST).to(tl.int64)
    first = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_FIRST)
    end = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END)
    num_visible = end * 0 if COMPRESS_RATIO is None else end // COMPRESS_RATIO
    num_compressed = num_visible
    if topk_indices_ptr is not None:
        topk_indices_ptr += token * top_k
        k = tl.arange(0, BLOCK_K)
        if SHORT_LOADS:  # Otherwise Triton 3.8 spills a register on gfx942, with Pro's top-k.
            k = tl.max_contiguous(k, 2)
        topk_indices = tl.load(topk_indices_ptr + k, k < top_k, -1)
        num_compressed = softmax.count_valid(topk_indices, num_visible, WAVE_SIZE)

    out_ptr += token * out_stride
    first_partial = token_in_run * num_heads * tl.num_programs(1) + tl.program_id(1)
    window_size = tl.cdiv(end - first, BLOCK_N) * BLOCK_N
    num_blocks = tl.cdiv(window_size + num_compressed, BLOCK_N)
    split_size = tl.cdiv(num_blocks, tl.num_programs(1)) * BLOCK_N
    start = tl.program_id(1) * split_size
    stop = tl.minimum(start + split_size, window_size + num_compressed)
    if start >= stop:
        if partial_out_ptr is None:
            softmax.store_zeros(out_ptr + head * HEAD_DIM, head_mask)
        else:
            stats_ptrs = partial_stats_ptr + 2 * first_partial + 2 * head * tl.num_programs(1)
            tl.store(stats_ptrs, softmax.INITIAL_M, head_mask)
            tl.store(stats_ptrs + 1, 0.0, head_mask)
        return

    q = softmax.load_q(q_ptr + token * q_stride + head * HEAD_DIM, head_mask, BLOCK_D, HOLDS_Q)
    if partial_out_ptr is None:
        sinks = tl.load(sinks_ptr + head, head_mask, 0.0)
        positions = tl.load(positions_ptr + token + tl.arange(0, 1)).to(tl.int64)
    line = (first, end, window_size, stop)
    tables = (
        window_table_ptr + request * window_table_stride,
        compressed_table_ptr + request * compressed_table_stride,
    )
    caches = ((window_ptr, compressed_ptr), (window_stride, compressed_stride))
    keys = (start, line, num_visible, tables, caches)
    PAGE_SIZES: tl.constexpr = (WINDOW_PAGE_SIZE, COMPRESSED_PAGE_SIZE)
    UNITS: tl.constexpr = (WINDOW_UNIT, COMPRESSED_UNIT)
    acc, m_i, l_i = _attend(
        q,
        head_mask,
        keys,
        topk_indices_ptr,
        PAGE_SIZES,
        UNITS,
        FP8_CASTS,
        FNUZ_CASTS,
        PREFETCH=PREFETCH,
        SHORT_LOADS=SHORT_LOADS,
        BLOCK_N=BLOCK_N,
        NUM_STAGES=None,
        ONLINE=not FIXED_SHIFT,
    )
    if FIXED_SHIFT and softmax.is_out_of_range(l_i):
        acc, m_i, l_i = _attend(
            q,
            head_mask,
            keys,
            topk_indices_ptr,
            PAGE_SIZES,
            UNITS,
            FP8_CASTS,
            FNUZ_CASTS,
            PREFETCH=False,
            SHORT_LOADS=SHORT_LOADS,
            BLOCK_N=min(BLOCK_N, softmax.SECOND_PASS_N),
            NUM_STAGES=1,
            ONLINE=True,
        )

    if partial_out_ptr is None:
        scale = softmax.output_scale(m_i, l_i, sinks)
        out_ptrs = out_ptr + head * HEAD_DIM
        softmax.store_output(out_ptrs, head_mask, acc, scale, cos_sin_ptr, positions)
    else:
        partial = head * tl.num_programs(1)
        stats_ptrs = partial_stats_ptr + 2 * first_partial + 2 * partial
        tl.store(stats_ptrs, m_i, head_mask)
        tl.store(stats_ptrs + 1, l_i, head_mask)
        partial_ptrs = partial_out_ptr + first_partial * HEAD_DIM + partial[:, None] * HEAD_DIM
        for j in tl.static_range(len(acc)):
            channel = tl.arange(0, BLOCK_D) + j * BLOCK_D
            tl.store(partial_ptrs + channel, acc[j], head_mask[:, None])


def _num_splits(key_blocks: int, to_fill_gpu: int) -> int:
    """The fewest splits that are as short as the GPU allows, if they repay their merge."""
    longest = cdiv(key_blocks, max(1, min(MAX_SPLITS, to_fill_gpu)))
    return cdiv(key_blocks, longest) if key_blocks - longest > _MERGE_COST else 1


def attend_paged(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor
) -> None:
    """One launch for a run's tokens. If they leave the GPU idle, split-KV and a merge."""
    num_tokens, num_heads = run.stop - run.start, len(queries.sinks)
    if num_heads < 64:
        tile = tiles.pick(gpu.tiles.paged_few_heads, num_tokens)
    else:
        tile = tiles.pick(gpu.tiles.paged_many_heads, num_tokens * (num_heads // 64))
    num_programs = num_tokens * cdiv(num_heads, tile.block_h)
    key_blocks = cdiv(batch.window + keys.max_compressed(run), tile.block_n)
    num_splits = _num_splits(key_blocks, gpu.compute_units * tile.programs_per_cu // num_programs)
    partial_out = partial_stats = None
    if num_splits > 1:
        partial_out = queries.sinks.new_empty(num_tokens, num_heads, num_splits, dims.HEAD_DIM)
        partial_stats = queries.sinks.new_empty(num_tokens, num_heads, num_splits, 2)
    window = keys.window
    # Without compressed rows the kernel ignores these arguments, so the window fills them.
    compressed = window if keys.compressed is None else keys.compressed.cache
    _paged_kernel[num_programs, num_splits](
        q_ptr=queries.q,
        q_stride=queries.q.stride(0),
        sinks_ptr=queries.sinks,
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        spans_ptr=batch.spans,
        topk_indices_ptr=keys.topk_indices,
        window_ptr=window.data,
        window_stride=window.data.stride(0),
        window_table_ptr=window.block_table,
        window_table_stride=window.block_table.stride(0),
        compressed_ptr=compressed.data,
        compressed_stride=compressed.data.stride(0),
        compressed_table_ptr=compressed.block_table,
        compressed_table_stride=compressed.block_table.stride(0),
        out_ptr=out,
        out_stride=out.stride(0),
        partial_out_ptr=partial_out,
        partial_stats_ptr=partial_stats,
        first_token=run.start,
        num_heads=num_heads,
        top_k=keys.top_k,
        WINDOW_PAGE_SIZE=window.page_size,
        WINDOW_UNIT=window.unit,
        COMPRESSED_PAGE_SIZE=compressed.page_size,
        COMPRESSED_UNIT=compressed.unit,
        COMPRESS_RATIO=keys.compress_ratio,
        FP8_CASTS=gpu.fp8_casts and not (window.fnuz or compressed.fnuz),
        FNUZ_CASTS=gpu.fnuz_casts,
        CHIPLETS=gpu.chiplets,
        WAVE_SIZE=gpu.wave_size,
        PREFETCH=tile.prefetch,
        SHORT_LOADS=tile.short_loads,
        FIXED_SHIFT=tile.fixed_shift,
        HOLDS_Q=tile.holds_q,
        BLOCK_H=tile.block_h,
        BLOCK_N=tile.block_n,
        BLOCK_D=tile.block_d,
        BLOCK_K=dims.next_power_of_2(keys.top_k),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    if partial_out is not None and partial_stats is not None:
        merge_splits(partial_out, partial_stats, queries, run.start, out)
