"""The softmax that the attention kernels share, in base 2.

All heads share each key, so a query row is one head of one token. m_i is each row's shift, and l_i
its sum of exp2(score - m_i). q, kv and acc are tuples of tiles of BLOCK_D channels.

In FlashAttention's ONLINE softmax, m_i is the largest score so far. With a fixed shift, as in
FlashDecoding++, it stays 0, so no step rescales acc or waits for another wave's maximum. Extreme
scores then call for a second pass over the keys, which is online.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims
from dsv4_kernels.groups import constant
from dsv4_kernels.tl_dims import HEAD_DIM, ROPE_DIM

LOG2_E = constant(math.log2(math.e))
QK_SCALE = constant(dims.HEAD_DIM**-0.5 * LOG2_E.value)
INITIAL_M = constant(-1e30)
"""The first shift is finite, so that a head with no keys never computes infinity minus infinity."""
SECOND_PASS_N = constant(32)
"""The most keys in a block of the second pass. More take the first pass's registers on an H100."""
_MIN_SUM, _MAX_SUM = constant(2.0**-80), constant(2.0**100)
"""Between these, float32's exponent has room for every term that counts, times its value."""


class QueryRows(NamedTuple):
    """The part of `Queries` that scores are made of, as a kernel takes it."""

    ptr: torch.Tensor
    """[tokens, heads, 512]."""
    stride: int
    """The distance between tokens."""
    sinks_ptr: torch.Tensor


@triton.jit
def load_q(q_ptrs, mask, BLOCK_D: tl.constexpr, HOLDS_Q: tl.constexpr):
    """From a pointer to each query row. Without HOLDS_Q, `scores_of` reads them in each step."""
    q = ()
    for i in tl.static_range(HEAD_DIM // BLOCK_D):
        tile_ptrs = q_ptrs[:, None] + (tl.arange(0, BLOCK_D)[None, :] + i * BLOCK_D)
        q += (tl.load(tile_ptrs, mask[:, None], 0.0) if HOLDS_Q else tile_ptrs,)  # type: ignore[assignment]
    return q


@triton.jit
def begin(q, BLOCK_N: tl.constexpr, ONLINE: tl.constexpr):
    """acc, m_i, and the terms of l_i as [rows, BLOCK_N], which saves a reduction in each step."""
    ROWS: tl.constexpr = q[0].shape[0]
    acc = ()
    for i in tl.static_range(len(q)):
        acc += (tl.zeros(q[i].shape, tl.float32),)  # type: ignore[assignment]
    m_i = tl.full((ROWS,), INITIAL_M if ONLINE else 0.0, tl.float32)
    return acc, m_i, tl.zeros((ROWS, BLOCK_N), tl.float32)


@triton.jit
def count_valid(topk_indices, num_visible, WAVE_SIZE: tl.constexpr):
    """How many of a token's indices name a row. The others come last."""
    is_read = tl.arange(0, topk_indices.shape[0]) < num_visible
    count = tl.sum((is_read & (topk_indices >= 0) & (topk_indices < num_visible)).to(tl.int32))
    # This maximum is `count` itself. AMD's compiler knows that all lanes agree only after such a
    # reduction within one wave. Without it, the loop's bounds and pointers take vector registers.
    return tl.max(count - tl.arange(0, WAVE_SIZE))


@triton.jit
def _read(q, mask, block_start):
    if q.dtype.is_ptr():
        # The offset is 0. Triton 3.8 cannot tell, or it would move the load out of the loop.
        q = tl.load(q + (block_start >> 30) * HEAD_DIM, mask[:, None], 0.0)
    return q


@triton.jit
def scores_of(q, mask, kv, block_start):
    """[query rows, keys], not yet scaled. Pairs of tiles add up apart, so that their dots overlap.

    Callers mask the scores in a branch. That also hides the second dot from Triton 3.6 and 3.8,
    which would otherwise make every group of four warps compute all of the first.
    """
    scores = tl.zeros((q[0].shape[0], kv[0].shape[0]), tl.float32)
    for i in tl.static_range(0, len(q), 2):
        pair = tl.dot(_read(q[i], mask, block_start), tl.trans(kv[i]))
        if len(q) > 1:
            pair = tl.dot(_read(q[i + 1], mask, block_start), tl.trans(kv[i + 1]), pair)
        scores = pair if i == 0 else scores + pair
    return scores


@triton.jit
def update(scores, kv, acc, m_i, terms, ONLINE: tl.constexpr):
    """Add one block of keys."""
    alpha = 1.0
    if ONLINE:
        m_old, m_i = m_i, tl.maximum(m_i, tl.max(scores, 1) * QK_SCALE)
        alpha = tl.exp2(m_old - m_i)[:, None]
    p = tl.exp2(scores * QK_SCALE - m_i[:, None])
    terms = terms * alpha + p
    p = p.to(tl.bfloat16)
    updated = ()
    for i in tl.static_range(len(kv)):
        updated += (tl.dot(p, kv[i], acc[i] * alpha),)  # type: ignore[assignment]
    return updated, m_i, terms


@triton.jit
def is_out_of_range(l_i):
    """Whether any row needs the online softmax, after a pass with no shift."""
    return tl.min(((l_i >= _MIN_SUM) & (l_i <= _MAX_SUM)).to(tl.int32)) == 0


@triton.jit
def output_scale(m_i, l_i, sinks):
    """One over the denominator, which the sink joins. It is 0 for a head that saw no key."""
    return tl.where(l_i > 0, 1 / (l_i + tl.exp2(sinks * LOG2_E - m_i)), 0.0)


@triton.jit
def _rotate_back(y, cos_sin_ptr, positions):
    """The inverse RoPE on the last tile of channels, whose rows are [tokens, heads].

    `rope.rotate_tile` would load angles as wide as the tile, and Triton would then move the tile
    through LDS into their layout.
    """
    TOKENS: tl.constexpr = positions.shape[0]
    GROUPS: tl.constexpr = y.shape[1] // ROPE_DIM
    cos_ptrs = cos_sin_ptr + positions[:, None, None, None] * ROPE_DIM + tl.arange(0, ROPE_DIM // 2)
    cos, sin = tl.load(cos_ptrs), tl.load(cos_ptrs + ROPE_DIM // 2)
    even, odd = tl.split(tl.reshape(y, (TOKENS, y.shape[0] // TOKENS, GROUPS, ROPE_DIM // 2, 2)))
    is_rotary = tl.arange(0, GROUPS)[None, None, :, None] == GROUPS - 1
    new_even = tl.where(is_rotary, even * cos + odd * sin, even)
    new_odd = tl.where(is_rotary, odd * cos - even * sin, odd)
    return tl.reshape(tl.join(new_even, new_odd), y.shape)


@triton.jit
def store_output(out_ptrs, mask, acc, scale, cos_sin_ptr, positions):
    """Scale each row, and rotate it back to the position of its token."""
    BLOCK_D: tl.constexpr = acc[0].shape[1]
    for i in tl.static_range(len(acc)):
        y = acc[i] * scale[:, None]
        if i == len(acc) - 1:
            y = _rotate_back(y, cos_sin_ptr, positions)
        tl.store(out_ptrs[:, None] + tl.arange(0, BLOCK_D) + i * BLOCK_D, y, mask[:, None])


@triton.jit
def store_zeros(out_ptrs, mask):
    """The output of query rows that see no key."""
    for start in range(0, HEAD_DIM, ROPE_DIM):
        tl.store(out_ptrs[:, None] + start + tl.arange(0, ROPE_DIM)[None, :], 0.0, mask[:, None])
