"""Decode attention with split-KV (flash-decoding), which reads the packed pages in place.

A token's keys form one range: the window's, padded to whole blocks, and then the compressed ones.
Each split takes an equal stretch of that range, so a block is all in one cache or all in the other.
Tokens have equally many splits, unless the batch is large and some of it may be very long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import chiplets, dims, kv_cache, tiles
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant, constants
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.merge import MAX_SPLITS, merge_splits
from dsv4_kernels.ops.sparse_mla.reference import Keys, Queries
from dsv4_kernels.tl_dims import HEAD_DIM, SPAN_END, SPAN_FIRST, SPAN_REQUEST, SPAN_SIZE

_MAX_TOKENS_BY_LENGTH = constant(512)
"""A program reads all of their spans."""
_MAX_SPLITS = constant(MAX_SPLITS)
_MAX_KEYS_EVENLY, _MIN_SPLITS_EVENLY = 1024, 8
"""Beyond both, even splits would leave one program far more keys than the others."""
MAX_ROWS_BY_LENGTH = 1 << 15
"""Scratch has room for this many more partial outputs."""


class _Visible(NamedTuple):
    """Which keys each token attends to."""

    spans_ptr: torch.Tensor
    topk_indices_ptr: torch.Tensor | None
    COMPRESS_RATIO: tl.constexpr
    """None in a layer that has only a window."""
    BLOCK_K: tl.constexpr
    """This block holds all of a token's indices."""


class _Outputs(NamedTuple):
    """One split writes out [tokens, heads, 512]. Several write the partials, for `merge_splits`."""

    ptr: torch.Tensor
    stride: int
    partial_out_ptr: torch.Tensor | None
    """float32 [tokens, heads, splits, 512]."""
    partial_stats_ptr: torch.Tensor | None
    """float32 [tokens, heads, splits, 2]: m_i and l_i."""
    splits_ptr: torch.Tensor | None
    """With splits by length, int32 [tokens, 2]: each token's first split, and how many it has."""


class _Constants(NamedTuple):
    """The tile, and then what the kernel needs to know of the GPU."""

    BLOCK_H: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_D: tl.constexpr
    PREFETCH: tl.constexpr
    SHORT_LOADS: tl.constexpr
    FIXED_SHIFT: tl.constexpr
    HOLDS_Q: tl.constexpr
    FP8_CASTS: tl.constexpr
    FNUZ_CASTS: tl.constexpr
    CHIPLETS: tl.constexpr
    WAVE_SIZE: tl.constexpr


class _KeyRange(NamedTuple):
    """One token's keys, and one split's stretch of them."""

    first: tl.tensor
    end: tl.tensor
    """The window holds the positions from `first` to `end`."""
    window_size: tl.tensor
    """The window's keys with their padding. The compressed keys start here."""
    num_visible: tl.tensor
    """The compressed rows that an index may name."""
    start: tl.tensor
    stop: tl.tensor
    """The split takes the keys from `start` to `stop`."""


class _Lookups(NamedTuple):
    """One token's indices, and its request's row of each block table."""

    topk_indices_ptr: tl.tensor
    window_table_ptr: tl.tensor
    compressed_table_ptr: tl.tensor


@triton.jit
def _is_in_window(block_start, key_range):
    """A block that is read ahead, past the split's end, counts as the split's last."""
    return tl.minimum(block_start, key_range.stop - 1) < key_range.window_size


@triton.jit
def _rows(block_start, key_range, lookups, BLOCK_N: tl.constexpr):
    """A block's request-local rows. Spare lanes repeat the last, which is cheaper than a mask."""
    in_window = _is_in_window(block_start, key_range)
    i = tl.minimum(block_start + tl.arange(0, BLOCK_N), key_range.stop - 1)
    window_rows = tl.minimum(key_range.first + i, key_range.end - 1)
    rows = tl.where(in_window, window_rows, i - key_range.window_size)
    if lookups.topk_indices_ptr is not None:
        rows = tl.load(lookups.topk_indices_ptr + rows, ~in_window, rows)
    return rows


@triton.jit
def _look_up(block_start, key_range, rows, lookups, window, compressed):
    """Each row's block in its cache, and its place there. A stray index reads row 0."""
    in_window = _is_in_window(block_start, key_range)
    rows = rows.to(tl.uint32)
    num_rows = tl.where(in_window, key_range.end, key_range.num_visible)
    rows = tl.where(rows < num_rows.to(tl.uint32), rows, 0)
    page = tl.where(in_window, rows // window.PAGE_SIZE, rows // compressed.PAGE_SIZE)
    i = tl.where(in_window, rows % window.PAGE_SIZE, rows % compressed.PAGE_SIZE)
    table_ptr = _either(in_window, lookups.window_table_ptr, lookups.compressed_table_ptr)
    return tl.load(table_ptr + page), i.to(tl.int32)


@triton.jit
def _either(condition, ptr, other_ptr):
    """Select as integers: AMD's buffer instructions need a pointer's base at compile time."""
    return tl.where(condition, ptr.to(tl.int64), other_ptr.to(tl.int64)).to(ptr.dtype)


@triton.jit
def _fetch(block_start, key_range, located, window, compressed, tile, PREFETCH: tl.constexpr):
    """The stored rows of a block of keys, from what `_look_up` found."""
    blocks, places = located
    in_window = _is_in_window(block_start, key_range)
    stride = tl.where(in_window, window.stride, compressed.stride)
    cache_ptr = _either(in_window, window.ptr, compressed.ptr)
    page_ptrs = cache_ptr + tl.maximum(blocks, 0).to(tl.int64) * stride
    page_size = tl.where(in_window, window.PAGE_SIZE, compressed.PAGE_SIZE)
    # Prefetched rows wait for the next step as words, since each byte would take a register.
    AS_WORDS: tl.constexpr = PREFETCH or tile.FNUZ_CASTS
    return kv_cache.fetch_kv_rows(page_ptrs, places, page_size, AS_WORDS, tile.SHORT_LOADS)


@triton.jit
def _attend(q, head_mask, key_range, lookups, window, compressed, tile, SECOND_PASS: tl.constexpr):
    """acc, m_i and l_i, from one pass over a split's keys.

    The block table is read a block before the keys, and the indices a block before that, so that no
    load waits for another. With PREFETCH, all three are one more block ahead of the dots.
    """
    # The second pass is rare, so it saves registers and not time.
    BLOCK_N: tl.constexpr = (
        min(tile.BLOCK_N, softmax.SECOND_PASS_N) if SECOND_PASS else tile.BLOCK_N
    )
    NUM_STAGES: tl.constexpr = 1 if SECOND_PASS else None
    PREFETCH: tl.constexpr = tile.PREFETCH and not SECOND_PASS
    ONLINE: tl.constexpr = SECOND_PASS or not tile.FIXED_SHIFT
    start, stop = key_range.start, key_range.stop
    rows = _rows(start, key_range, lookups, BLOCK_N)
    next_rows = _rows(start + BLOCK_N, key_range, lookups, BLOCK_N)
    located = _look_up(start, key_range, rows, lookups, window, compressed)
    if PREFETCH:
        following = _fetch(start, key_range, located, window, compressed, tile, PREFETCH)
        located = _look_up(start + BLOCK_N, key_range, next_rows, lookups, window, compressed)
        next_rows = _rows(start + 2 * BLOCK_N, key_range, lookups, BLOCK_N)
    acc, m_i, terms = softmax.begin(q, BLOCK_N, ONLINE)
    for block_start in tl.range(start, stop, BLOCK_N, num_stages=NUM_STAGES):
        in_window = block_start < key_range.window_size
        fetch_start, to_fetch = block_start + PREFETCH * BLOCK_N, located
        next_start = fetch_start + BLOCK_N
        located = _look_up(next_start, key_range, next_rows, lookups, window, compressed)
        next_rows = _rows(next_start + BLOCK_N, key_range, lookups, BLOCK_N)
        fetched = _fetch(fetch_start, key_range, to_fetch, window, compressed, tile, PREFETCH)
        if PREFETCH:
            fetched, following = following, fetched
        fp8_scale = tl.where(in_window, window.FP8_SCALE, compressed.FP8_SCALE)
        kv = kv_cache.dequantize_kv_rows(
            fetched, fp8_scale, tile.FP8_CASTS, tile.FNUZ_CASTS, tile.BLOCK_D
        )
        scores = softmax.scores_of(q, head_mask, kv, block_start)
        num_left = tl.where(in_window, key_range.end - key_range.first, stop) - block_start
        if num_left < BLOCK_N:
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < num_left, scores, -float("inf"))
        acc, m_i, terms = softmax.update(scores, kv, acc, m_i, terms, ONLINE)
    return acc, m_i, tl.sum(terms, 1)


@triton.jit
def _split_by_length(slot, num_slots, spans_ptr, num_tokens, RATIO: tl.constexpr, tile):
    """The token that a slot serves, that token's first slot, and its number of slots.

    Each token has one, and `num_slots - num_tokens` are shared out by the tokens' keys. A slot
    that is left over gets the token `num_tokens`.
    """
    token = tl.arange(0, _MAX_TOKENS_BY_LENGTH)
    span_ptrs, exists = spans_ptr + token * SPAN_SIZE, token < num_tokens
    end = tl.load(span_ptrs + SPAN_END, exists, 0)
    num_keys = end - tl.load(span_ptrs + SPAN_FIRST, exists, 0) + end // RATIO
    share = tl.maximum(tl.cdiv(tl.sum(num_keys), num_slots - num_tokens), tile.BLOCK_N)
    counts = tl.where(exists, tl.minimum(tl.maximum(num_keys // share, 1), _MAX_SPLITS), 0)
    ends = tl.cumsum(counts, 0)
    own = tl.sum((exists & (ends <= slot)).to(tl.int32))
    return own, tl.max(tl.where(ends <= slot, ends, 0)), tl.sum(tl.where(token == own, counts, 0))


@triton.jit(
    do_not_specialize=[
        "first_token",
        "num_tokens",
        "window_table_stride",
        "compressed_table_stride",
    ],
    do_not_specialize_on_alignment=["positions_ptr", "window_table_ptr", "compressed_table_ptr"],
)
def _paged_kernel(
    queries,
    positions_ptr,
    cos_sin_ptr,
    visible,
    window,
    window_table_ptr,
    window_table_stride,
    compressed,
    compressed_table_ptr,
    compressed_table_stride,
    out,
    first_token,
    num_tokens,
    num_heads,
    top_k,
    tile,
):
    """q [tokens, heads, 512] to out, or with splits to partial_out [tokens, heads, splits, 512].

    Grid: (tokens * blocks of heads, splits), or with splits by length (slots * blocks of heads,).
    A key is dequantized once for a block of heads.
    `window` and `compressed` are the `Pages` of the two caches.
    """
    head_blocks = tl.cdiv(num_heads, tile.BLOCK_H)
    program = chiplets.reorder(tl.program_id(0), tl.num_programs(0), head_blocks, tile.CHIPLETS)
    token_in_run = (program // head_blocks).to(tl.int64)
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first_split = token_in_run * num_splits
    if out.splits_ptr is not None:
        slot, num_slots = program // head_blocks, tl.num_programs(0) // head_blocks
        spans_ptr = visible.spans_ptr + first_token * SPAN_SIZE
        own, first_slot, num_splits = _split_by_length(
            slot, num_slots, spans_ptr, num_tokens, visible.COMPRESS_RATIO, tile
        )
        if own == num_tokens:
            return
        token_in_run, first_split = own.to(tl.int64), first_slot.to(tl.int64)
        split = slot - first_slot
        if (split == 0) & (program % head_blocks == 0):
            tl.store(out.splits_ptr + 2 * own, first_slot)
            tl.store(out.splits_ptr + 2 * own + 1, num_splits)
    token = first_token + token_in_run
    head = program % head_blocks * tile.BLOCK_H + tl.arange(0, tile.BLOCK_H)
    head_mask = head < num_heads
    request = tl.load(visible.spans_ptr + token * SPAN_SIZE + SPAN_REQUEST).to(tl.int64)
    first = tl.load(visible.spans_ptr + token * SPAN_SIZE + SPAN_FIRST)
    end = tl.load(visible.spans_ptr + token * SPAN_SIZE + SPAN_END)
    num_visible = end * 0 if visible.COMPRESS_RATIO is None else end // visible.COMPRESS_RATIO
    num_compressed, topk_indices_ptr = num_visible, visible.topk_indices_ptr
    if topk_indices_ptr is not None:
        topk_indices_ptr += token * top_k
        k = tl.arange(0, visible.BLOCK_K)
        if tile.SHORT_LOADS:
            # With longer loads of Pro's indices, Triton 3.8 spills a register on gfx942.
            k = tl.max_contiguous(k, 2)
        topk_indices = tl.load(topk_indices_ptr + k, k < top_k, -1)
        num_compressed = softmax.count_valid(topk_indices, num_visible, tile.WAVE_SIZE)

    out_ptr = out.ptr + token * out.stride
    first_partial = first_split * num_heads + split
    window_size = tl.cdiv(end - first, tile.BLOCK_N) * tile.BLOCK_N
    num_blocks = tl.cdiv(window_size + num_compressed, tile.BLOCK_N)
    split_size = tl.cdiv(num_blocks, num_splits) * tile.BLOCK_N
    start = split * split_size
    stop = tl.minimum(start + split_size, window_size + num_compressed)
    if start >= stop:
        if out.partial_out_ptr is None or (out.splits_ptr is not None and num_splits == 1):
            softmax.store_zeros(out_ptr + head * HEAD_DIM, head_mask)
        else:
            stats_ptrs = out.partial_stats_ptr + 2 * first_partial + 2 * head * num_splits
            tl.store(stats_ptrs, softmax.INITIAL_M, head_mask)
            tl.store(stats_ptrs + 1, 0.0, head_mask)
        return

    q_ptrs = queries.ptr + token * queries.stride + head * HEAD_DIM
    q = softmax.load_q(q_ptrs, head_mask, tile.BLOCK_D, tile.HOLDS_Q)
    if out.partial_out_ptr is None:
        sinks = tl.load(queries.sinks_ptr + head, head_mask, 0.0)
        positions = tl.load(positions_ptr + token + tl.arange(0, 1)).to(tl.int64)
    key_range = _KeyRange(first, end, window_size, num_visible, start, stop)
    lookups = _Lookups(
        topk_indices_ptr,
        window_table_ptr + request * window_table_stride,
        compressed_table_ptr + request * compressed_table_stride,
    )
    acc, m_i, l_i = _attend(
        q, head_mask, key_range, lookups, window, compressed, tile, SECOND_PASS=False
    )
    if tile.FIXED_SHIFT and softmax.is_out_of_range(l_i):
        acc, m_i, l_i = _attend(
            q, head_mask, key_range, lookups, window, compressed, tile, SECOND_PASS=True
        )

    if out.partial_out_ptr is None or (out.splits_ptr is not None and num_splits == 1):
        if out.splits_ptr is not None:
            # Most programs then end the other way, so these take no registers in the loop.
            sinks = tl.load(queries.sinks_ptr + head, head_mask, 0.0)
            positions = tl.load(positions_ptr + token + tl.arange(0, 1)).to(tl.int64)
        scale = softmax.output_scale(m_i, l_i, sinks)
        out_ptrs = out_ptr + head * HEAD_DIM
        softmax.store_output(out_ptrs, head_mask, acc, scale, cos_sin_ptr, positions)
    else:
        partial = head * num_splits
        stats_ptrs = out.partial_stats_ptr + 2 * first_partial + 2 * partial
        tl.store(stats_ptrs, m_i, head_mask)
        tl.store(stats_ptrs + 1, l_i, head_mask)
        partial_ptrs = out.partial_out_ptr + first_partial * HEAD_DIM + partial[:, None] * HEAD_DIM
        for j in tl.static_range(len(acc)):
            channel = tl.arange(0, tile.BLOCK_D) + j * tile.BLOCK_D
            tl.store(partial_ptrs + channel, acc[j], head_mask[:, None])


def _num_splits(gpu: Gpu, key_blocks: int, to_fill_gpu: int) -> int:
    """The fewest splits that are as short as the GPU allows, if they repay their merge."""
    longest = cdiv(key_blocks, max(1, min(MAX_SPLITS, to_fill_gpu)))
    repays = key_blocks - longest > gpu.tiles.thresholds.merge_cost
    return cdiv(key_blocks, longest) if repays else 1


def _may_split_by_length(keys: Keys, run: Run, num_heads: int) -> bool:
    """An indexer bounds every token's keys alike, so only layers without one need it."""
    num_tokens = run.stop - run.start
    fits = (
        num_tokens <= _MAX_TOKENS_BY_LENGTH.value and num_tokens * num_heads <= MAX_ROWS_BY_LENGTH
    )
    return fits and keys.topk_indices is None and keys.max_compressed(run) >= _MAX_KEYS_EVENLY


def attend_paged(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor
) -> None:
    """One launch for a run's tokens. If they leave the GPU idle, split-KV and a merge."""
    num_tokens, num_heads = run.stop - run.start, len(queries.sinks)
    may_be_uneven = _may_split_by_length(keys, run, num_heads)
    if num_heads < 64:
        tile = tiles.pick(gpu.tiles.paged_few_heads, num_tokens)
    else:
        # The tiles of larger batches have no registers left for splits by length, on gfx942.
        batch_size = num_tokens * (num_heads // 64)
        tile = tiles.pick(
            gpu.tiles.paged_many_heads, min(batch_size, 64) if may_be_uneven else batch_size
        )
    head_blocks = cdiv(num_heads, tile.block_h)
    num_programs = num_tokens * head_blocks
    key_blocks = cdiv(batch.window + keys.max_compressed(run), tile.block_n)
    to_fill_gpu = gpu.compute_units * tile.programs_per_cu // num_programs
    num_splits, splits = _num_splits(gpu, key_blocks, to_fill_gpu), None
    num_slots, grid = num_tokens * num_splits, (num_programs, num_splits)
    if to_fill_gpu < _MIN_SPLITS_EVENLY and may_be_uneven:
        num_slots = num_tokens + max(1, gpu.compute_units * tile.programs_per_cu // head_blocks)
        splits, grid = batch.spans.new_empty(num_tokens, 2), (num_slots * head_blocks, 1)
    partial_out = partial_stats = None
    if num_slots > num_tokens:
        partial_out = queries.sinks.new_empty(num_slots * num_heads, dims.HEAD_DIM)
        partial_stats = queries.sinks.new_empty(num_slots * num_heads, 2)
    window = keys.window
    # Without compressed rows the kernel ignores these arguments, so the window fills them.
    compressed = window if keys.compressed is None else keys.compressed.cache
    _paged_kernel[grid](
        queries=softmax.QueryRows(queries.q, queries.q.stride(0), queries.sinks),
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        visible=_Visible(
            spans_ptr=batch.spans,
            topk_indices_ptr=keys.topk_indices,
            COMPRESS_RATIO=constant(keys.compress_ratio),
            BLOCK_K=constant(dims.next_power_of_2(keys.top_k)),
        ),
        window=window.pages,
        window_table_ptr=window.block_table,
        window_table_stride=window.block_table.stride(0),
        compressed=compressed.pages,
        compressed_table_ptr=compressed.block_table,
        compressed_table_stride=compressed.block_table.stride(0),
        out=_Outputs(out, out.stride(0), partial_out, partial_stats, splits),
        first_token=run.start,
        num_tokens=num_tokens,
        num_heads=num_heads,
        top_k=keys.top_k,
        tile=constants(
            _Constants,
            BLOCK_H=tile.block_h,
            BLOCK_N=tile.block_n,
            BLOCK_D=tile.block_d,
            PREFETCH=tile.prefetch,
            SHORT_LOADS=tile.short_loads,
            FIXED_SHIFT=tile.fixed_shift,
            HOLDS_Q=tile.holds_q,
            FP8_CASTS=gpu.fp8_casts and not (window.fnuz or compressed.fnuz),
            FNUZ_CASTS=gpu.fnuz_casts,
            CHIPLETS=gpu.chiplets,
            WAVE_SIZE=gpu.wave_size,
        ),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    if partial_out is not None and partial_stats is not None:
        merge_splits(
            partial_out, partial_stats, num_splits if splits is None else splits, queries, run, out
        )
