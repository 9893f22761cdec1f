"""Prefill attention for one request: widen its rows to BF16 once, since many queries read each."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import cache_layout, rope
from dsv4_kernels.batch import END, FIRST, SPAN, Batch, Run
from dsv4_kernels.cache_layout import GROUP, HEAD, Pages
from dsv4_kernels.device import Target
from dsv4_kernels.sparse_mla import softmax
from dsv4_kernels.sparse_mla.reference import Keys, Queries

_GATHER_ROWS = 32


@triton.jit(do_not_specialize=["first", "count"], do_not_specialize_on_alignment=["table_ptr"])
def _gather_kernel(
    cache_ptr, stride, table_ptr, out_ptr, first, count,
    ROWS: tl.constexpr, FNUZ: tl.constexpr, CASTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    rows = first + tl.minimum(i, count - 1)
    page_ptrs = cache_layout.page_of(cache_ptr, stride, table_ptr, rows, ROWS)
    kv = cache_layout.load_kv(page_ptrs, rows, ROWS, FNUZ, CASTS)
    out_ptrs = out_ptr + i[:, None].to(tl.int64) * HEAD + tl.arange(0, GROUP)[None, :]
    for group in tl.static_range(HEAD // GROUP):
        tl.store(out_ptrs + group * GROUP, kv[group], live[:, None])


@triton.jit
def _attend(q, acc, peak, total, rows_ptr, picks_ptr, count, seen, KEYS: tl.constexpr):
    """Take in the first `count` of `seen` rows, or those that as many picks name."""
    for done in range(0, count, KEYS):
        # Spare lanes repeat the last row, which is cheaper than a mask.
        row = tl.minimum(done + tl.arange(0, KEYS), count - 1)
        picked = None
        if picks_ptr is not None:
            row = tl.load(picks_ptr + row)
            picked = (row >= 0) & (row < seen)
            row = tl.minimum(row.to(tl.uint32), (seen - 1).to(tl.uint32))
        kv = tl.load(rows_ptr + row[:, None].to(tl.int64) * HEAD + tl.arange(0, HEAD)[None, :])
        scores = tl.dot(q, tl.trans(kv))
        shares, fade, peak, total = softmax.advance(scores, count - done, picked, peak, total)
        acc = tl.dot(shares, kv, acc * fade)
    return acc, peak, total


@triton.jit(
    do_not_specialize=["start", "oldest", "window_rows"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _gathered_kernel(
    q_ptr, q_stride, sinks_ptr, positions_ptr, angles_ptr, spans_ptr, picks_ptr, rows_ptr,
    out_ptr, out_stride, start, oldest, window_rows, heads,
    RATIO: tl.constexpr, most_picks, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(heads, HEADS)
    token = start + (tl.program_id(0) // blocks).to(tl.int64)
    head = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)
    used = head < heads
    channel = tl.arange(0, HEAD)[None, :]
    first = tl.load(spans_ptr + token * SPAN + FIRST)
    end = tl.load(spans_ptr + token * SPAN + END)

    q = tl.load(q_ptr + token * q_stride + head[:, None] * HEAD + channel, used[:, None], 0.0)
    acc = tl.zeros((HEADS, HEAD), tl.float32)
    peak = tl.full((HEADS,), softmax.FLOOR, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    near_ptr = rows_ptr + (first - oldest).to(tl.int64) * HEAD
    acc, peak, total = _attend(q, acc, peak, total, near_ptr, None, end - first, end - first, KEYS)
    if RATIO > 1:
        seen = end // RATIO
        count = seen
        if picks_ptr is not None:
            count = tl.minimum(seen, most_picks)
            picks_ptr += token * most_picks
        far_ptr = rows_ptr + window_rows.to(tl.int64) * HEAD
        acc, peak, total = _attend(q, acc, peak, total, far_ptr, picks_ptr, count, seen, KEYS)
    y = acc * softmax.final_gain(peak, total, tl.load(sinks_ptr + head, used, 0.0))[:, None]
    y = rope.rotate_tile(y, angles_ptr, tl.load(positions_ptr + token), True)
    tl.store(out_ptr + token * out_stride + head[:, None] * HEAD + channel, y, used[:, None])


def _gather(cache: Pages, request: int, first: int, out: torch.Tensor, target: Target) -> None:
    _gather_kernel[(triton.cdiv(len(out), _GATHER_ROWS),)](
        cache.data, cache.data.stride(0), cache.table[request], out, first, len(out),
        cache.rows, cache.fnuz, target.fp8_casts, _GATHER_ROWS,
    )  # fmt: skip


def gathered_rows(tokens: int, context: int, window: int, ratio: int) -> tuple[int, int]:
    """The window rows and compressed rows that a request's newest `tokens` can reach."""
    return min(context, tokens + window - 1), context // ratio if ratio > 1 else 0


def gather(keys: Keys, batch: Batch, run: Run, target: Target) -> tuple[torch.Tensor, int]:
    """A run's window rows and then its compressed rows, as BF16, and the number of the former."""
    assert run.request is not None
    near, far = gathered_rows(run.stop - run.start, run.context, batch.window, keys.ratio)
    rows = batch.spans.new_empty(near + far, HEAD.value, dtype=torch.bfloat16)
    _gather(keys.window, run.request, run.context - near, rows[:near], target)
    if keys.compressed is not None:
        _gather(keys.compressed, run.request, 0, rows[near:], target)
    return rows, near


def attend_gathered(
    queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor, target: Target
) -> None:
    q, sinks, positions, angles = queries
    tokens, heads = run.stop - run.start, len(sinks)
    rows, near = gather(keys, batch, run, target)
    tile = target.tile("gathered_attention", heads)
    _gathered_kernel[(tokens * triton.cdiv(heads, tile["HEADS"]),)](
        q, q.stride(0), sinks, positions, angles, batch.spans, keys.picks, rows,
        out, out.stride(0), run.start, run.context - near, near, heads, keys.ratio,
        0 if keys.picks is None else keys.picks.shape[1], **tile,
    )  # fmt: skip
