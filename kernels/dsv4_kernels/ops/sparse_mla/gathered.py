"""Prefill attention over gathered BF16 rows, for all of a run's requests at once.

With few heads, one token leaves the matrix unit idle and waits for its rows. So neighbouring tokens
of a request join in one program where they read much the same rows: in the window, in layers with
no indexer, and while the indexer selects a large part of the context.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, chiplets, dims, tiles
from dsv4_kernels.batch import MAX_PREFILLS, Batch, Run
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.gather import (
    NO_COMPRESSION,
    PREFILL_SIZE,
    PREFILL_START,
    PREFILL_STOP,
    gather,
    origins,
)
from dsv4_kernels.ops.sparse_mla.reference import Keys, Queries
from dsv4_kernels.ops.sparse_mla.topk_mask import topk_mask
from dsv4_kernels.tl_dims import HEAD_DIM, SPAN_END, SPAN_FIRST, SPAN_SIZE

MAX_JOINED_TOKENS = 8
_MAX_PREFILLS = tl.constexpr(MAX_PREFILLS)
_CHIPLET_RUN = tl.constexpr(16)
"""Neighbouring tokens read nearly the same rows. Untuned."""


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
def _rows(block_start, window_size, num_compressed, topk_indices_ptr, BLOCK_N: tl.constexpr):
    """A block's rows, counted from the window's first or from compressed row 0."""
    in_window = block_start < window_size
    i = block_start - tl.where(in_window, 0, window_size) + tl.arange(0, BLOCK_N)
    if topk_indices_ptr is not None:
        i = tl.load(topk_indices_ptr + i, ~in_window & (i < num_compressed), i)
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
def _attend(
    q,
    q_mask,
    keys,
    line,
    topk_indices_ptr,
    topk_mask_ptrs,
    limits,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ONLINE: tl.constexpr,
):
    """acc, m_i and l_i, from one pass over the keys.

    `limits` has what each query row sees, where those are of several tokens.
    """
    rows_ptr, window_origin, compressed_origin = keys
    first, end, window_size, num_visible, num_compressed = line
    BLOCK_D: tl.constexpr = q[0].shape[1]
    HOLDS_Q: tl.constexpr = not q[0].dtype.is_ptr()
    acc, m_i, terms = softmax.begin(q, BLOCK_N, ONLINE)
    # Indices are read a block ahead, so that the rows' loads need not wait for them.
    rows = _rows(0, window_size, num_compressed, topk_indices_ptr, BLOCK_N)
    column = tl.arange(0, BLOCK_N)[None, :]
    for block_start in tl.range(0, window_size + num_compressed, BLOCK_N, num_stages=NUM_STAGES):
        in_window = block_start < window_size
        # Spare lanes repeat the last row, which is cheaper than a mask. Unsigned, so -1 does too.
        last = tl.where(in_window, end - first, num_visible) - 1
        offsets = tl.minimum(rows.to(tl.uint32), last.to(tl.uint32)).to(tl.int32)
        offsets += tl.where(in_window, window_origin + first, compressed_origin)
        kv_ptrs = rows_ptr + offsets[:, None] * HEAD_DIM + tl.arange(0, BLOCK_D)
        if not HOLDS_Q:
            scores = _scores_from_memory(q[0], q_mask, kv_ptrs)
        kv = ()
        for i in tl.static_range(len(q)):
            kv += (tl.load(kv_ptrs + i * BLOCK_D),)  # type: ignore[assignment]
        rows = _rows(block_start + BLOCK_N, window_size, num_compressed, topk_indices_ptr, BLOCK_N)
        if HOLDS_Q:
            scores = softmax.scores_of(q, q_mask, kv, block_start)
        row = block_start - window_size
        if topk_mask_ptrs is not None:
            mask_ptrs = topk_mask_ptrs[:, None] + column
            is_listed = tl.load(mask_ptrs + tl.multiple_of(tl.maximum(row, 0), BLOCK_N)) != 0
            scores = tl.where(is_listed | in_window, scores, -float("inf"))
        if limits is None:
            num_left = tl.where(in_window, end - first - block_start, num_compressed - row)
            if num_left < BLOCK_N:
                scores = tl.where(column < num_left, scores, -float("inf"))
        else:
            firsts, ends, counts, least_count = limits
            if in_window | (row + BLOCK_N > least_count):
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
    q_ptr,
    q_stride,
    sinks_ptr,
    positions_ptr,
    cos_sin_ptr,
    spans_ptr,
    prefills_ptr,
    topk_indices_ptr,
    topk_mask_ptr,
    topk_mask_stride,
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
    CHIPLETS: tl.constexpr,
    WAVE_SIZE: tl.constexpr,
    FIXED_SHIFT: tl.constexpr,
    HOLDS_Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """q [tokens, heads, 512] to out. Grid: (blocks of tokens * blocks of heads,).

    It is FlashAttention whose queries are BLOCK_H heads of BLOCK_M tokens. Their keys form one
    line: the window's, padded to whole blocks, and then the compressed ones. Those are the rows
    that one token's indices name, or else all visible rows, under a mask if there is one.
    """
    head_blocks = tl.cdiv(num_heads, BLOCK_H)
    program = chiplets.reorder(tl.program_id(0), tl.num_programs(0), _CHIPLET_RUN, CHIPLETS)
    prefill, start, stop = _find_tokens(prefills_ptr, num_prefills, program // head_blocks, BLOCK_M)
    if start >= stop:
        return
    lane = tl.arange(0, BLOCK_M * BLOCK_H)
    head = program % head_blocks * BLOCK_H + lane % BLOCK_H
    q_mask = (head < num_heads) & (start + lane // BLOCK_H < stop)
    token_in_run = tl.minimum(start + lane // BLOCK_H, stop - 1)
    token = first_token + token_in_run
    # These loads need no other, so they all wait for memory together with q's.
    span_ptrs = spans_ptr + (first_token + start if BLOCK_M == 1 else token) * SPAN_SIZE
    firsts, ends = tl.load(span_ptrs + SPAN_FIRST), tl.load(span_ptrs + SPAN_END)
    tokens = first_token + tl.minimum(start + tl.arange(0, BLOCK_M), stop - 1)
    positions = tl.load(positions_ptr + tokens).to(tl.int64)
    sinks = tl.load(sinks_ptr + head, q_mask, 0.0)
    window_origin, compressed_origin = origins(
        prefills_ptr, prefill, window, num_window_rows, compress_ratio
    )
    if topk_indices_ptr is not None:
        topk_indices_ptr += (first_token + start).to(tl.int64) * top_k
        k = tl.arange(0, BLOCK_K)
        topk_indices = tl.load(topk_indices_ptr + k, k < top_k, -1)
    q_ptrs = _row_ptrs(
        q_ptr + (first_token + start).to(tl.int64) * q_stride, q_stride, head, BLOCK_H
    )
    q = softmax.load_q(q_ptrs, q_mask, BLOCK_D, HOLDS_Q)

    first, end, limits = firsts, ends, None
    if BLOCK_M > 1:
        end, counts = tl.max(ends), ends // compress_ratio
        limits = (firsts, ends, counts, tl.min(counts))
        first = tl.min(tl.where(ends > 0, firsts, end))
    num_visible = end // compress_ratio
    num_compressed = num_visible
    if topk_indices_ptr is not None:
        num_compressed = softmax.count_valid(topk_indices, num_visible, WAVE_SIZE)
    window_size = tl.cdiv(end - first, BLOCK_N) * BLOCK_N
    out_ptr += (first_token + start).to(tl.int64) * out_stride
    if window_size + num_compressed <= 0:
        softmax.store_zeros(_row_ptrs(out_ptr, out_stride, head, BLOCK_H), q_mask)
        return

    mask_ptrs = None if topk_mask_ptr is None else topk_mask_ptr + token_in_run * topk_mask_stride
    line = (first, end, window_size, num_visible, num_compressed)
    keys = (rows_ptr, window_origin, compressed_origin)
    acc, m_i, l_i = _attend(
        q, q_mask, keys, line, topk_indices_ptr, mask_ptrs, limits, BLOCK_N, None, not FIXED_SHIFT
    )
    if FIXED_SHIFT and softmax.is_out_of_range(l_i):
        SMALL_N: tl.constexpr = min(BLOCK_N, softmax.SECOND_PASS_N)
        acc, m_i, l_i = _attend(
            q, q_mask, keys, line, topk_indices_ptr, mask_ptrs, limits, SMALL_N, 1, True
        )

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
        q_ptr=queries.q,
        q_stride=queries.q.stride(0),
        sinks_ptr=queries.sinks,
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        spans_ptr=batch.spans,
        prefills_ptr=run.prefills.table,
        topk_indices_ptr=topk_indices,
        topk_mask_ptr=mask,
        topk_mask_stride=0 if mask is None else mask.stride(0),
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
        CHIPLETS=gpu.chiplets,
        WAVE_SIZE=gpu.wave_size,
        FIXED_SHIFT=tile.fixed_shift,
        HOLDS_Q=tile.holds_q,
        BLOCK_M=block_m,
        BLOCK_H=block_h,
        BLOCK_N=tile.block_n,
        BLOCK_D=tile.block_d,
        BLOCK_K=dims.next_power_of_2(top_k),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
