"""Pool every 4 or 128 tokens into one cached row: a KV row, or an indexer key.

At ratio 4 a row pools eight tokens, and a token projects two sets of channels: the first
serves it among the older four, the second among the newer four.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import cache_layout, checks, rope
from dsv4_kernels.batch import END, OFFSET, REQUEST, SPAN
from dsv4_kernels.cache_layout import Pages
from dsv4_kernels.device import Target
from dsv4_kernels.norm import unit_rms

_REFERENCE_VALUES = 1 << 24


class CompressorWeights(NamedTuple):
    position_bias: torch.Tensor
    """float32 [ratio, sets * width], added to the scores."""
    norm: torch.Tensor
    """[width]."""
    eps: float


def compress_reference(
    projected: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    angles: torch.Tensor,
    state: Pages,
    cache: Pages,
) -> None:
    """Save float32 [tokens, values then scores] to `state`, and cache each completed row."""
    count = min(len(projected), len(spans), len(state.slots))
    ratio, width = len(weights.position_bias), len(weights.norm)
    sets = weights.position_bias.shape[1] // width
    request, end = spans[:count, REQUEST.value], spans[:count, END.value].long()
    values, scores = projected[:count].chunk(2, 1)
    saved = torch.cat((values, scores + weights.position_bias[(end - 1) % ratio]), 1)
    cache_layout.put_rows(state.data, torch.where(end > 0, state.slots[:count], -1), saved)

    slots = cache.slots[:count]
    slots = torch.where((end > 0) & (end % ratio == 0) & (slots >= 0), slots // ratio, -1)
    tokens = torch.arange(count, device=end.device)
    if tokens.is_cpu:  # No device to wait for, so skip the tokens that complete nothing.
        tokens = tokens[slots >= 0]
    pooled = torch.arange(sets * ratio, device=end.device)
    for some in tokens.split(_REFERENCE_VALUES // (len(pooled) * saved.shape[1])):
        position = end[some, None] - len(pooled) + pooled
        source = state.slots_of(request[some, None], position)
        rows = state.data[source // state.rows, source % state.rows].unflatten(2, (2, sets, width))
        values, scores = rows.transpose(2, 3)[:, pooled, pooled // ratio].unbind(2)
        absent = position[..., None] < 0
        share = scores.masked_fill(absent, -torch.inf).softmax(1)
        row = unit_rms((share * values.masked_fill(absent, 0)).sum(1), weights.eps) * weights.norm
        row = rope.rotate(row, (end[some] - ratio).clamp(min=0), angles)
        cache_layout.write_rows(cache, slots[some], row)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["state_slots_ptr", "slots_ptr", "table_ptr"],
)
def _compress_kernel(
    x_ptr, x_stride, bias_ptr, norm_ptr, eps, spans_ptr, angles_ptr,
    state_ptr, state_stride, table_ptr, table_stride, state_slots_ptr,
    cache_ptr, cache_stride, slots_ptr,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, SETS: tl.constexpr, STATE_ROWS: tl.constexpr,
    ROWS: tl.constexpr, FNUZ: tl.constexpr, CASTS: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SETS * WIDTH
    STEP: tl.constexpr = 8
    token = tl.program_id(0).to(tl.int64)
    span_ptr = spans_ptr + token * SPAN
    end = tl.load(span_ptr + END)
    state_slot = tl.load(state_slots_ptr + token)
    slot = tl.load(slots_ptr + token)
    x_ptr += token * x_stride

    if (end > 0) & (state_slot >= 0):
        both = tl.arange(0, HALF)
        out_ptr = state_ptr + state_slot // STATE_ROWS * state_stride
        out_ptr += state_slot % STATE_ROWS * 2 * HALF
        biased = tl.load(x_ptr + HALF + both) + tl.load(bias_ptr + (end - 1) % RATIO * HALF + both)
        tl.store(out_ptr + both, tl.load(x_ptr + both))
        tl.store(out_ptr + HALF + both, biased)

    if (end > 0) & (end % RATIO == 0) & (slot >= 0):
        offset = tl.load(span_ptr + OFFSET)
        table_ptr += tl.load(span_ptr + REQUEST).to(tl.int64) * table_stride
        channel = tl.arange(0, WIDTH)[None, :]
        # Each lane keeps a running softmax of its own, so the loop needs no reduction.
        peak = tl.full((STEP, WIDTH), -1e30, tl.float32)
        total = tl.zeros((STEP, WIDTH), tl.float32)
        pooled = tl.zeros((STEP, WIDTH), tl.float32)
        for done in range(0, SETS * RATIO, STEP):
            i = done + tl.arange(0, STEP)[:, None]
            age = SETS * RATIO - 1 - i
            position = end - 1 - age
            column = i // RATIO * WIDTH + channel
            # This step's tokens come from the input: other programs are still saving them.
            fresh = age <= offset
            old = (age > offset) & (position >= 0)
            old_ptr = cache_layout.page_of(
                state_ptr, state_stride, table_ptr, tl.maximum(position, 0), STATE_ROWS
            )
            old_ptr += position % STATE_ROWS * 2 * HALF + column
            fresh_ptr = x_ptr - age.to(tl.int64) * x_stride + column
            value = tl.load(old_ptr, old, 0.0) + tl.load(fresh_ptr, fresh, 0.0)
            score = tl.load(fresh_ptr + HALF, fresh, 0.0)
            score += tl.load(bias_ptr + i % RATIO * HALF + column, fresh, 0.0)
            score = tl.where(fresh, score, tl.load(old_ptr + HALF, old, -float("inf")))
            higher = tl.maximum(peak, score)
            fade, share = tl.exp(peak - higher), tl.exp(score - higher)
            total = total * fade + share
            pooled = pooled * fade + share * value
            peak = higher
        fade = tl.exp(peak - tl.max(peak, 0)[None, :])
        row = (tl.sum(pooled * fade, 0) / tl.sum(total * fade, 0))[None, :]
        row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        row *= tl.load(norm_ptr + channel).to(tl.float32)
        row = rope.rotate_tile(row, angles_ptr, end - RATIO)
        cache_layout.store_row(cache_ptr, cache_stride, slot // RATIO, row, ROWS, FNUZ, CASTS)


def compress(
    projected: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    angles: torch.Tensor,
    state: Pages,
    cache: Pages,
    *,
    target: Target,
) -> None:
    (ratio, half), width = weights.position_bias.shape, len(weights.norm)
    checks.shaped("projected", projected, torch.float32, None, 2 * half)
    checks.shaped("the state", state.data, torch.float32, None, None, 2 * half)
    checks.dense_rows(projected=projected, state=state.data, cache=cache.data)
    _compress_kernel[(min(len(projected), len(spans), len(state.slots)),)](
        projected, projected.stride(0), *weights, spans, angles,
        state.data, state.data.stride(0), state.table, state.table.stride(0), state.slots,
        cache.data, cache.data.stride(0), cache.slots,
        ratio, width, half // width, state.rows, cache.rows, cache.fnuz, target.fp8_casts,
        num_warps=8 if width == cache_layout.HEAD.value else 2,
    )  # fmt: skip
