"""Pool every 4 or 128 tokens into one cached row: a KV row, or an index key.

Each token brings a value and a score for each channel. The row is the values' sum, weighted by a
softmax of the scores over the tokens. Tokens wait in a state cache until their row is complete.

With overlap, a row pools its own tokens and those of the row before. A token then brings two sets
of channels: the first serves it as one of the older tokens, and the second as one of the newer.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import CacheFormat, PagedCache
from dsv4_kernels.ops.rms_norm import unit_rms
from dsv4_kernels.tl_dims import SPAN_END, SPAN_OFFSET, SPAN_REQUEST, SPAN_SIZE

_REFERENCE_VALUES = 1 << 24
"""The reference works on this many at a time."""


class CompressorWeights(NamedTuple):
    ape: torch.Tensor
    """float32 [compress ratio, state dim]: a bias on the scores, by a token's place in its row."""
    norm: torch.Tensor
    """[head dim]."""
    eps: float


def compress_reference(
    kv_score: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    state: PagedCache,
    cache: PagedCache,
) -> None:
    """Save float32 [tokens, values then scores] to `state`, and cache each completed row."""
    count = min(len(kv_score), len(spans), len(state.slot_mapping))
    ratio, head_dim = len(weights.ape), len(weights.norm)
    num_sets = weights.ape.shape[1] // head_dim
    request, end = spans[:count, dims.SPAN_REQUEST], spans[:count, dims.SPAN_END].long()
    values, scores = kv_score[:count].chunk(2, 1)
    saved = torch.cat((values, scores + weights.ape[(end - 1) % ratio]), 1)
    kv_cache.scatter_rows(state.data, torch.where(end > 0, state.slot_mapping[:count], -1), saved)

    slots = cache.slot_mapping[:count]
    slots = torch.where((end > 0) & (end % ratio == 0) & (slots >= 0), slots // ratio, -1)
    tokens = torch.arange(count, device=end.device)
    if tokens.is_cpu:  # No device to wait for, so skip the tokens that complete nothing.
        tokens = tokens[slots >= 0]
    pooled = torch.arange(num_sets * ratio, device=end.device)
    for chunk in tokens.split(_REFERENCE_VALUES // (len(pooled) * saved.shape[1])):
        position = end[chunk, None] - len(pooled) + pooled
        source = state.slots_of(request[chunk, None], position)
        rows = state.data[source // state.page_size, source % state.page_size]
        rows = rows.unflatten(2, (2, num_sets, head_dim)).transpose(2, 3)
        values, scores = rows[:, pooled, pooled // ratio].unbind(2)
        absent = position[..., None] < 0
        p = scores.masked_fill(absent, -torch.inf).softmax(1)
        row = unit_rms((p * values.masked_fill(absent, 0)).sum(1), weights.eps) * weights.norm
        row = rope.rotate(row, (end[chunk] - ratio).clamp(min=0), cos_sin_cache)
        kv_cache.write_rows(cache, slots[chunk], row)


@triton.jit(
    do_not_specialize=["state_table_stride"],
    do_not_specialize_on_alignment=[
        "state_slot_mapping_ptr",
        "slot_mapping_ptr",
        "state_table_ptr",
    ],
)
def _compress_kernel(
    x_ptr,
    x_stride,
    ape_ptr,
    norm_ptr,
    eps,
    spans_ptr,
    cos_sin_ptr,
    state_ptr,
    state_stride,
    state_table_ptr,
    state_table_stride,
    state_slot_mapping_ptr,
    cache_ptr,
    cache_stride,
    slot_mapping_ptr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    NUM_SETS: tl.constexpr,
    STATE_PAGE_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    INDEX_KEYS: tl.constexpr,
    FNUZ: tl.constexpr,
    FP8_CASTS: tl.constexpr,
):
    """x [tokens, 2 * NUM_SETS * DIM], values then scores. Grid: (tokens,).

    Every program saves its token's state. One whose token ends a row also pools that row with an
    online softmax, and then normalises, rotates, quantizes and stores it.
    """
    STATE_DIM: tl.constexpr = NUM_SETS * DIM
    BLOCK_T: tl.constexpr = 8
    token = tl.program_id(0).to(tl.int64)
    span_ptr = spans_ptr + token * SPAN_SIZE
    end = tl.load(span_ptr + SPAN_END)
    state_slot = tl.load(state_slot_mapping_ptr + token)
    slot = tl.load(slot_mapping_ptr + token)
    x_ptr += token * x_stride

    if (end > 0) & (state_slot >= 0):
        offs = tl.arange(0, STATE_DIM)
        out_ptr = state_ptr + state_slot // STATE_PAGE_SIZE * state_stride
        out_ptr += state_slot % STATE_PAGE_SIZE * 2 * STATE_DIM
        scores = tl.load(x_ptr + STATE_DIM + offs)
        scores += tl.load(ape_ptr + (end - 1) % RATIO * STATE_DIM + offs)
        tl.store(out_ptr + offs, tl.load(x_ptr + offs))
        tl.store(out_ptr + STATE_DIM + offs, scores)

    if (end > 0) & (end % RATIO == 0) & (slot >= 0):
        offset = tl.load(span_ptr + SPAN_OFFSET)
        state_table_ptr += tl.load(span_ptr + SPAN_REQUEST).to(tl.int64) * state_table_stride
        channel = tl.arange(0, DIM)[None, :]
        # Each of the BLOCK_T rows keeps a softmax of its own, so the loop needs no reduction.
        m_i = tl.full((BLOCK_T, DIM), -1e30, tl.float32)
        l_i = tl.zeros((BLOCK_T, DIM), tl.float32)
        acc = tl.zeros((BLOCK_T, DIM), tl.float32)
        for block_start in range(0, NUM_SETS * RATIO, BLOCK_T):
            i = block_start + tl.arange(0, BLOCK_T)[:, None]
            age = NUM_SETS * RATIO - 1 - i
            position = end - 1 - age
            column = i // RATIO * DIM + channel
            # This step's tokens come from the input: other programs are still saving them.
            is_new = age <= offset
            is_saved = (age > offset) & (position >= 0)
            saved_ptrs = kv_cache.page_of(
                state_ptr, state_stride, state_table_ptr, tl.maximum(position, 0), STATE_PAGE_SIZE
            )
            saved_ptrs += position % STATE_PAGE_SIZE * 2 * STATE_DIM + column
            new_ptrs = x_ptr - age.to(tl.int64) * x_stride + column
            value = tl.load(saved_ptrs, is_saved, 0.0) + tl.load(new_ptrs, is_new, 0.0)
            score = tl.load(new_ptrs + STATE_DIM, is_new, 0.0)
            score += tl.load(ape_ptr + i % RATIO * STATE_DIM + column, is_new, 0.0)
            score = tl.where(
                is_new, score, tl.load(saved_ptrs + STATE_DIM, is_saved, -float("inf"))
            )
            m_new = tl.maximum(m_i, score)
            alpha, p = tl.exp(m_i - m_new), tl.exp(score - m_new)
            l_i = l_i * alpha + p
            acc = acc * alpha + p * value
            m_i = m_new
        alpha = tl.exp(m_i - tl.max(m_i, 0)[None, :])
        row = (tl.sum(acc * alpha, 0) / tl.sum(l_i * alpha, 0))[None, :]
        row *= tl.rsqrt(tl.sum(row * row) / DIM + eps)
        row *= tl.load(norm_ptr + channel).to(tl.float32)
        row = rope.rotate_tile(row, cos_sin_ptr, end - RATIO)
        if INDEX_KEYS:
            kv_cache.store_index_key(
                cache_ptr, cache_stride, slot // RATIO, row, PAGE_SIZE, FP8_CASTS
            )
        else:
            kv_cache.store_kv_row(
                cache_ptr, cache_stride, slot // RATIO, row, PAGE_SIZE, FNUZ, FP8_CASTS
            )


def compress_triton(
    gpu: Gpu,
    kv_score: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    state: PagedCache,
    cache: PagedCache,
) -> None:
    """float32 kv_score [tokens, 2 * state dim], whose rows may be strided. One launch."""
    (ratio, channels), head_dim = weights.ape.shape, len(weights.norm)
    checks.shaped("kv_score", kv_score, torch.float32, None, 2 * channels)
    checks.shaped("the state", state.data, torch.float32, None, None, 2 * channels)
    checks.contiguous_rows(kv_score=kv_score, state=state.data, cache=cache.data)
    index_keys = cache.format is CacheFormat.INDEX_KEYS
    _compress_kernel[(min(len(kv_score), len(spans), len(state.slot_mapping)),)](
        x_ptr=kv_score,
        x_stride=kv_score.stride(0),
        ape_ptr=weights.ape,
        norm_ptr=weights.norm,
        eps=weights.eps,
        spans_ptr=spans,
        cos_sin_ptr=cos_sin_cache,
        state_ptr=state.data,
        state_stride=state.data.stride(0),
        state_table_ptr=state.block_table,
        state_table_stride=state.block_table.stride(0),
        state_slot_mapping_ptr=state.slot_mapping,
        cache_ptr=cache.data,
        cache_stride=cache.data.stride(0),
        slot_mapping_ptr=cache.slot_mapping,
        RATIO=ratio,
        DIM=head_dim,
        NUM_SETS=channels // head_dim,
        STATE_PAGE_SIZE=state.page_size,
        PAGE_SIZE=cache.page_size,
        INDEX_KEYS=index_keys,
        FNUZ=cache.fnuz,
        FP8_CASTS=gpu.fp8_casts,
        num_warps=2 if index_keys else 8,
    )
