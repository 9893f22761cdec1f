"""Prefill attention over gathered BF16 rows, for all of a run's requests at once.

With few heads, one token leaves the matrix unit idle and waits for its rows. So neighbouring tokens
of a request join in one program where they read much the same rows: in the window, in layers with
no indexer, and while the indexer selects a large part of the context.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, chiplets, dims, tiles
from dsv4_kernels.batch import MAX_PREFILLS, Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant, constants
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.gather import (
    NO_COMPRESSION,
    gather,
    origins,
)
from dsv4_kernels.ops.sparse_mla.reference import Keys, Queries
from dsv4_kernels.ops.sparse_mla.topk_mask import topk_mask
from dsv4_kernels.tl_dims import (
    HEAD_DIM,
    PREFILL_SIZE,
    PREFILL_START,
    PREFILL_STOP,
    SPAN_END,
    SPAN_FIRST,
    SPAN_SIZE,
)

MAX_JOINED_TOKENS = 8
_MAX_PREFILLS = constant(MAX_PREFILLS)
_CHIPLET_RUN = constant(16)
"""Neighbouring tokens read nearly the same rows. Untuned."""


class _Visible(NamedTuple):
    """Which keys each token attends to. The indexer's choice comes as indices or as a mask."""

    spans_ptr: torch.Tensor
    prefills_ptr: torch.Tensor
    topk_indices_ptr: torch.Tensor | None
    topk_mask_ptr: torch.Tensor | None
    topk_mask_stride: int
    BLOCK_K: tl.constexpr
    """This block holds all of a token's indices."""


class _Constants(NamedTuple):
    """The tile, and then what the kernel needs to know of the GPU."""

    BLOCK_M: tl.constexpr
    BLOCK_H: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_D: tl.constexpr
    FIXED_SHIFT: tl.constexpr
    HOLDS_Q: tl.constexpr
    CHIPLETS: tl.constexpr
    WAVE_SIZE: tl.constexpr


class _KeyRange(NamedTuple):
    """The keys that a program reads, for all of its tokens together."""

    first: tl.tensor
    end: tl.tensor
    """The windows hold the positions from `first` to `end`."""
    window_size: tl.tensor
    """The window's keys with their padding. The compressed keys start here."""
    num_visible: tl.tensor
    num_compressed: tl.tensor
    """How many of the visible compressed rows are read."""


class _Lookups(NamedTuple):
    """Where a program finds its keys among the gathered rows."""

    rows_ptr: tl.tensor
    window_origin: tl.tensor
    compressed_origin: tl.tensor
    topk_indices_ptr: tl.tensor
    topk_mask_ptrs: tl.tensor


class _Limits(NamedTuple):
    """What each query row sees, where those are of several tokens."""

    firsts: tl.tensor
    ends: tl.tensor
    counts: tl.tensor
    """The compressed rows that each one sees."""
    least_count: tl.tensor


@triton.jit
def _find_tokens(prefills_ptr, num_prefills, block, BLOCK_M: tl.constexpr):
    """A block's prefill, its first token, and where that prefill's tokens stop.

    Prefill i's blocks are numbered from its start // BLOCK_M + i, so some blocks have no tokens.
    """
    i = tl.arange(0, _MAX_PREFILLS)
    starts = tl.load(prefills_ptr + i * PREFILL_SIZE + PREFILL_START, i < num_prefills, 0)
    prefill = tl.sum(((i < num_prefills) & (starts // BLOCK_M + i <= block)).to(tl.int32)) - 1
    start = tl.load(prefills_ptr + prefill * PREFILL_SIZE + PREFILL_START)
    stop = tl.load(prefills_ptr + prefill * PREFILL_SIZE + PREFILL_STOP)
    return prefill, start + (block - start // BLOCK_M - prefill) * BLOCK_M, stop


@triton.jit
def _row_ptrs(token_ptr, stride, head, BLOCK_H: tl.constexpr):
    """From a block's first token in [tokens, heads, 512], to each of its query rows."""
    later = tl.arange(0, head.shape[0]) // BLOCK_H
    return token_ptr + later.to(tl.int64) * stride + head * HEAD_DIM


@triton.jit
def _rows(block_start, key_range, lookups, BLOCK_N: tl.constexpr):
    """A block's rows, counted from the window's first or from compressed row 0."""
    in_window = block_start < key_range.window_size
    i = block_start - tl.where(in_window, 0, key_range.window_size) + tl.arange(0, BLOCK_N)
    if lookups.topk_indices_ptr is not None:
        i = tl.load(lookups.topk_indices_ptr + i, ~in_window & (i < key_range.num_compressed), i)
    return i


@triton.jit
def _scores_from_memory(q_ptrs, q_mask, kv_ptrs):
    """A loop holds one tile of each. Unrolled, Triton 3.8 loads them all, and spills."""
    scores = tl.zeros((q_ptrs.shape[0], kv_ptrs.shape[0]), tl.float32)
    for channel in range(0, HEAD_DIM, q_ptrs.shape[1]):
        q = tl.load(q_ptrs + channel, q_mask[:, None], 0.0)
        scores = tl.dot(q, tl.trans(tl.load(kv_ptrs + channel)), scores)
    return scores


@triton.jit
def _attend(q, q_mask, key_range, lookups, limits, tile, SECOND_PASS: tl.constexpr):
    """acc, m_i and l_i, from one pass over the keys. For one token, `limits` is None."""
    # The second pass is rare, so it saves registers and not time.
    BLOCK_N: tl.constexpr = (
        min(tile.BLOCK_N, softmax.SECOND_PASS_N) if SECOND_PASS else tile.BLOCK_N
    )
    NUM_STAGES: tl.constexpr = 1 if SECOND_PASS else None
    ONLINE: tl.constexpr = SECOND_PASS or not tile.FIXED_SHIFT
    first, end = key_range.first, key_range.end
    window_size, num_compressed = key_range.window_size, key_range.num_compressed
    acc, m_i, terms = softmax.begin(q, BLOCK_N, ONLINE)
    # Indices are read a block ahead, so that the rows' loads need not wait for them.
    rows = _rows(0, key_range, lookups, BLOCK_N)
    column = tl.arange(0, BLOCK_N)[None, :]
    for block_start in tl.range(0, window_size + num_compressed, BLOCK_N, num_stages=NUM_STAGES):
        in_window = block_start < window_size
        # Spare lanes repeat the last row, which is cheaper than a mask. The minimum is unsigned, so
        # an index of -1 also reads the last row.
        last = tl.where(in_window, end - first, key_range.num_visible) - 1
        offsets = tl.minimum(rows.to(tl.uint32), last.to(tl.uint32)).to(tl.int32)
        offsets += tl.where(in_window, lookups.window_origin + first, lookups.compressed_origin)
        kv_ptrs = lookups.rows_ptr + offsets[:, None] * HEAD_DIM + tl.arange(0, tile.BLOCK_D)
        if not tile.HOLDS_Q:
            scores = _scores_from_memory(q[0], q_mask, kv_ptrs)
        kv = ()
        for i in tl.static_range(len(q)):
            kv += (tl.load(kv_ptrs + i * tile.BLOCK_D),)  # type: ignore[assignment]
        rows = _rows(block_start + BLOCK_N, key_range, lookups, BLOCK_N)
        if tile.HOLDS_Q:
            scores = softmax.scores_of(q, q_mask, kv, block_start)
        row = block_start - window_size
        if lookups.topk_mask_ptrs is not None:
            mask_ptrs = lookups.topk_mask_ptrs[:, None] + column
            is_listed = tl.load(mask_ptrs + tl.multiple_of(tl.maximum(row, 0), BLOCK_N)) != 0
            scores = tl.where(is_listed | in_window, scores, -float("inf"))
        if limits is None:
            num_left = tl.where(in_window, end - first - block_start, num_compressed - row)
            if num_left < BLOCK_N:
                scores = tl.where(column < num_left, scores, -float("inf"))
        elif in_window | (row + BLOCK_N > limits.least_count):
            firsts, ends, counts = limits.firsts, limits.ends, limits.counts
            low = tl.where(in_window, firsts - first - block_start, 0)[:, None]
            high = tl.where(in_window, ends - first - block_start, counts - row)[:, None]
            scores = tl.where((column >= low) & (column < high), scores, -float("inf"))
        acc, m_i, terms = softmax.update(scores, kv, acc, m_i, terms, ONLINE)
    return acc, m_i, tl.sum(terms, 1)


@triton.jit(
    do_not_specialize=["first_token", "num_prefills", "num_window_rows", "compress_ratio"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _gathered_kernel(
    queries,
    positions_ptr,
    cos_sin_ptr,
    visible,
    rows_ptr,
    out_ptr,
    out_stride,
    first_token,
    num_prefills,
    window,
    num_window_rows,
    compress_ratio,
    num_heads,
    top_k,
    tile,
):
    """q [tokens, heads, 512] to out. Grid: (blocks of tokens * blocks of heads,).

    It is FlashAttention whose queries are BLOCK_H heads of BLOCK_M tokens. Their keys form one
    range: the window's, padded to whole blocks, and then the compressed ones. Those are the rows
    that one token's indices name, or else all visible rows, under a mask if there is one.
    """
    BLOCK_M: tl.constexpr = tile.BLOCK_M
    BLOCK_H: tl.constexpr = tile.BLOCK_H
    prefills_ptr, topk_indices_ptr = visible.prefills_ptr, visible.topk_indices_ptr
    head_blocks = tl.cdiv(num_heads, BLOCK_H)
    program = chiplets.reorder(tl.program_id(0), tl.num_programs(0), _CHIPLET_RUN, tile.CHIPLETS)
    prefill, start, stop = _find_tokens(prefills_ptr, num_prefills, program // head_blocks, BLOCK_M)
    if start >= stop:
        return
    lane = tl.arange(0, BLOCK_M * BLOCK_H)
    head = program % head_blocks * BLOCK_H + lane % BLOCK_H
    q_mask = (head < num_heads) & (start + lane // BLOCK_H < stop)
    token_in_run = tl.minimum(start + lane // BLOCK_H, stop - 1)
    token = first_token + token_in_run
    # The loads from here to q need no other, so they all wait for memory together.
    span_ptrs = visible.spans_ptr + (first_token + start if BLOCK_M == 1 else token) * SPAN_SIZE
    firsts, ends = tl.load(span_ptrs + SPAN_FIRST), tl.load(span_ptrs + SPAN_END)
    tokens = first_token + tl.minimum(start + tl.arange(0, BLOCK_M), stop - 1)
    positions = tl.load(positions_ptr + tokens).to(tl.int64)
    sinks = tl.load(queries.sinks_ptr + head, q_mask, 0.0)
    window_origin, compressed_origin = origins(
        prefills_ptr, prefill, window, num_window_rows, compress_ratio
    )
    if topk_indices_ptr is not None:
        topk_indices_ptr += (first_token + start).to(tl.int64) * top_k
        k = tl.arange(0, visible.BLOCK_K)
        topk_indices = tl.load(topk_indices_ptr + k, k < top_k, -1)
    q_ptr = queries.ptr + (first_token + start).to(tl.int64) * queries.stride
    q_ptrs = _row_ptrs(q_ptr, queries.stride, head, BLOCK_H)
    q = softmax.load_q(q_ptrs, q_mask, tile.BLOCK_D, tile.HOLDS_Q)

    first, end, limits = firsts, ends, None
    if BLOCK_M > 1:
        end, counts = tl.max(ends), ends // compress_ratio
        limits = _Limits(firsts, ends, counts, tl.min(counts))
        first = tl.min(tl.where(ends > 0, firsts, end))
    num_visible = end // compress_ratio
    num_compressed = num_visible
    if topk_indices_ptr is not None:
        num_compressed = softmax.count_valid(topk_indices, num_visible, tile.WAVE_SIZE)
    window_size = tl.cdiv(end - first, tile.BLOCK_N) * tile.BLOCK_N
    out_ptr += (first_token + start).to(tl.int64) * out_stride
    if window_size + num_compressed <= 0:
        softmax.store_zeros(_row_ptrs(out_ptr, out_stride, head, BLOCK_H), q_mask)
        return

    mask_ptrs = visible.topk_mask_ptr
    if mask_ptrs is not None:
        mask_ptrs += token_in_run * visible.topk_mask_stride
    key_range = _KeyRange(first, end, window_size, num_visible, num_compressed)
    lookups = _Lookups(rows_ptr, window_origin, compressed_origin, topk_indices_ptr, mask_ptrs)
    acc, m_i, l_i = _attend(q, q_mask, key_range, lookups, limits, tile, SECOND_PASS=False)
    if tile.FIXED_SHIFT and softmax.is_out_of_range(l_i):
        acc, m_i, l_i = _attend(q, q_mask, key_range, lookups, limits, tile, SECOND_PASS=True)

    scale = softmax.output_scale(m_i, l_i, sinks)
    out_ptrs = _row_ptrs(out_ptr, out_stride, head, BLOCK_H)
    softmax.store_output(out_ptrs, q_mask, acc, scale, cos_sin_ptr, positions)


def attend_gathered(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor
) -> None:
    """For a run of prefills: one gather, perhaps a mask, and one launch of attention."""
    assert run.prefills is not None
    checks.contiguous(prefills=run.prefills.table)
    num_heads, ratio = queries.sinks.shape[0], keys.compress_ratio or NO_COMPRESSION
    rows, num_window_rows = gather(gpu, keys, batch, run)
    # Tokens join until they fill the tile of the most heads.
    tile = gpu.tiles.gathered_attention[tiles.ANY]
    block_m = max(1, min(tile.block_h // dims.next_power_of_2(num_heads), MAX_JOINED_TOKENS))
    num_visible, topk_indices, mask = run.max_seq_len // ratio, None, None
    if keys.topk_indices is not None and num_visible > keys.top_k:
        if num_visible * tile.joined_cost <= keys.top_k * block_m:
            width = cdiv(num_visible, tile.block_n) * tile.block_n
            mask = topk_mask(keys.topk_indices, run, width)
        else:
            block_m, topk_indices = 1, keys.topk_indices
    if block_m == 1:
        tile = tiles.pick(gpu.tiles.gathered_attention, num_heads)
    top_k, block_h = 0 if topk_indices is None else keys.top_k, tile.block_h // block_m
    token_blocks = (run.stop - run.start) // block_m + run.num_prefills
    _gathered_kernel[(token_blocks * cdiv(num_heads, block_h),)](
        queries=softmax.QueryRows(queries.q, queries.q.stride(0), queries.sinks),
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        visible=_Visible(
            spans_ptr=batch.spans,
            prefills_ptr=run.prefills.table,
            topk_indices_ptr=topk_indices,
            topk_mask_ptr=mask,
            topk_mask_stride=0 if mask is None else mask.stride(0),
            BLOCK_K=constant(dims.next_power_of_2(top_k)),
        ),
        rows_ptr=rows,
        out_ptr=out,
        out_stride=out.stride(0),
        first_token=run.start,
        num_prefills=run.num_prefills,
        window=batch.window,
        num_window_rows=num_window_rows,
        compress_ratio=ratio,
        num_heads=num_heads,
        top_k=top_k,
        tile=constants(
            _Constants,
            BLOCK_M=block_m,
            BLOCK_H=block_h,
            BLOCK_N=tile.block_n,
            BLOCK_D=tile.block_d,
            FIXED_SHIFT=tile.fixed_shift,
            HOLDS_Q=tile.holds_q,
            CHIPLETS=gpu.chiplets,
            WAVE_SIZE=gpu.wave_size,
        ),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
