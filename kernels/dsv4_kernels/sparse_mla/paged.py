"""Decode attention: read the packed pages in place, and split each token's keys.

A row is handled as eight tiles of 64 channels, each with one scale, so nothing is padded.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import cache_layout, rope
from dsv4_kernels.batch import END, FIRST, REQUEST, SPAN, Batch, Run
from dsv4_kernels.cache_layout import GROUP, HEAD
from dsv4_kernels.device import Target
from dsv4_kernels.sparse_mla import softmax
from dsv4_kernels.sparse_mla.reference import Keys, Queries

_TILES = tl.constexpr(HEAD.value // GROUP.value)
_MOST_SPLITS = 32


@triton.jit
def _attend(
    q, acc, peak, total, cache_ptr, stride, table_ptr, picks_ptr, start, stop, seen,
    ROWS: tl.constexpr, FNUZ: tl.constexpr, CASTS: tl.constexpr, KEYS: tl.constexpr,
    PINNED: tl.constexpr,
):  # fmt: skip
    """Take in one cache's rows from `start` to `stop`, or the rows that those picks name."""
    for done in range(start, stop, KEYS):
        rows = tl.minimum(done + tl.arange(0, KEYS), stop - 1)
        picked = None
        if picks_ptr is not None:
            rows = tl.load(picks_ptr + rows)
            picked = (rows >= 0) & (rows < seen)
            rows = tl.where(picked, rows, 0)
        page_ptrs = cache_layout.page_of(cache_ptr, stride, table_ptr, rows, ROWS)
        kv = cache_layout.load_kv(page_ptrs, rows, ROWS, FNUZ, CASTS, PINNED)
        scores = tl.zeros((peak.shape[0], KEYS), tl.float32)
        for i in tl.static_range(_TILES):
            scores = tl.dot(q[i], tl.trans(kv[i]), scores)
        shares, fade, peak, total = softmax.advance(scores, stop - done, picked, peak, total)
        updated = ()
        for i in tl.static_range(_TILES):
            updated += (tl.dot(shares, kv[i], acc[i] * fade),)
        acc = updated
    return acc, peak, total


@triton.jit(
    do_not_specialize=["start", "window_table_stride", "table_stride"],
    do_not_specialize_on_alignment=["positions_ptr", "window_table_ptr", "table_ptr"],
)
def _paged_kernel(
    q_ptr, q_stride, sinks_ptr, positions_ptr, angles_ptr, spans_ptr, picks_ptr,
    window_ptr, window_stride, window_table_ptr, window_table_stride,
    cache_ptr, cache_stride, table_ptr, table_stride,
    out_ptr, out_stride, parts_ptr, states_ptr, start, heads,
    WINDOW_ROWS: tl.constexpr, WINDOW_FNUZ: tl.constexpr, ROWS: tl.constexpr, FNUZ: tl.constexpr,
    RATIO: tl.constexpr, most_picks, CASTS: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, PINNED: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(heads, HEADS)
    local = (tl.program_id(0) // blocks).to(tl.int64)
    token = start + local
    head = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)
    used = head < heads
    at = head[:, None] * HEAD + tl.arange(0, GROUP)[None, :]
    request = tl.load(spans_ptr + token * SPAN + REQUEST).to(tl.int64)
    first = tl.load(spans_ptr + token * SPAN + FIRST)
    end = tl.load(spans_ptr + token * SPAN + END)
    count = 0
    if cache_ptr is not None:
        count = end // RATIO
    if picks_ptr is not None:
        count = tl.minimum(count, most_picks)
        picks_ptr += token * most_picks

    # Whole tiles, the window's and then the compressed ones, are dealt out evenly.
    near = tl.cdiv(end - first, KEYS) * KEYS
    share = tl.cdiv(tl.cdiv(near + count, KEYS), tl.num_programs(1)) * KEYS
    low = tl.program_id(1) * share
    q, acc = (), ()
    for i in tl.static_range(_TILES):
        q += (tl.load(q_ptr + token * q_stride + at + i * GROUP, used[:, None], 0.0),)
        acc += (tl.zeros((HEADS, GROUP), tl.float32),)
    peak = tl.full((HEADS,), softmax.FLOOR, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    acc, peak, total = _attend(
        q, acc, peak, total,
        window_ptr, window_stride, window_table_ptr + request * window_table_stride, None,
        first + low, tl.minimum(first + low + share, end), end,
        WINDOW_ROWS, WINDOW_FNUZ, CASTS, KEYS, PINNED,
    )  # fmt: skip
    if cache_ptr is not None:
        acc, peak, total = _attend(
            q, acc, peak, total,
            cache_ptr, cache_stride, table_ptr + request * table_stride, picks_ptr,
            tl.maximum(low - near, 0), tl.minimum(low + share - near, count), end // RATIO,
            ROWS, FNUZ, CASTS, KEYS, PINNED,
        )  # fmt: skip

    if parts_ptr is None:
        gain = softmax.final_gain(peak, total, tl.load(sinks_ptr + head, used, 0.0))[:, None]
        for i in tl.static_range(_TILES):
            y = acc[i] * gain
            if i == _TILES - 1:
                y = rope.rotate_tile(y, angles_ptr, tl.load(positions_ptr + token), True)
            tl.store(out_ptr + token * out_stride + at + i * GROUP, y, used[:, None])
    else:
        part = (local * heads + head) * tl.num_programs(1) + tl.program_id(1)
        tl.store(states_ptr + 2 * part, peak, used)
        tl.store(states_ptr + 2 * part + 1, total, used)
        part_ptrs = parts_ptr + part[:, None] * HEAD + tl.arange(0, GROUP)[None, :]
        for i in tl.static_range(_TILES):
            tl.store(part_ptrs + i * GROUP, acc[i], used[:, None] & (low < near + count))


@triton.jit(do_not_specialize=["start", "splits"], do_not_specialize_on_alignment=["positions_ptr"])
def _merge_kernel(
    parts_ptr, states_ptr, sinks_ptr, positions_ptr, angles_ptr, out_ptr, out_stride,
    start, splits, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    local, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split = tl.arange(0, SPLITS)
    part = (local * tl.num_programs(1) + head) * splits + split
    peaks = tl.load(states_ptr + 2 * part, split < splits, softmax.FLOOR)
    totals = tl.load(states_ptr + 2 * part + 1, split < splits, 0.0)
    channel = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    parts = tl.load(parts_ptr + part[:, None] * HEAD + channel, (split < splits)[:, None], 0.0)
    position, sink = tl.load(positions_ptr + start + local), tl.load(sinks_ptr + head)
    peak = tl.max(peaks)
    fade = tl.exp2(peaks - peak)
    gain = softmax.final_gain(peak, tl.sum(totals * fade), sink)
    # A split with no keys wrote no part.
    y = tl.sum(tl.where(totals[:, None] > 0, parts * fade[:, None], 0.0), 0)[None, :] * gain
    if tl.program_id(2) == HEAD // WIDTH - 1:
        y = rope.rotate_tile(y, angles_ptr, position, True)
    tl.store(out_ptr + (start + local) * out_stride + head * HEAD + channel, y)


def attend_paged(
    queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor, target: Target
) -> None:
    q, sinks, positions, angles = queries
    tokens, heads = run.stop - run.start, len(sinks)
    tile = dict(target.tile("paged_few_heads" if heads < 64 else "paged_many_heads", tokens))
    programs = tokens * triton.cdiv(heads, tile["HEADS"])
    tiles = triton.cdiv(batch.window + keys.most_compressed(run), tile["KEYS"])
    resident = target.compute_units * tile.pop("resident")
    splits = max(1, min(_MOST_SPLITS, tiles, resident // programs))
    parts = states = None
    if splits > 1:
        parts = sinks.new_empty(tokens, heads, splits, HEAD.value)
        states = sinks.new_empty(tokens, heads, splits, 2)
    window, far = keys.window, keys.compressed or keys.window
    _paged_kernel[programs, splits](
        q, q.stride(0), sinks, positions, angles, batch.spans, keys.picks,
        window.data, window.data.stride(0), window.table, window.table.stride(0),
        None if keys.compressed is None else far.data, far.data.stride(0),
        far.table, far.table.stride(0), out, out.stride(0), parts, states, run.start, heads,
        window.rows, window.fnuz, far.rows, far.fnuz, keys.ratio,
        0 if keys.picks is None else keys.picks.shape[1], target.fp8_casts, **tile,
    )  # fmt: skip
    if splits > 1:
        most, width = (8, HEAD.value) if splits <= 8 else (_MOST_SPLITS, 128)
        _merge_kernel[tokens, heads, HEAD.value // width](
            parts, states, sinks, positions, angles, out, out.stride(0), run.start, splits,
            most, width,
        )  # fmt: skip
