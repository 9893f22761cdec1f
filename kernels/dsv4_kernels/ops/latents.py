"""V4.1's compressor. A row pools one token or two into a latent, which also gives its index key.

    pool_pairs ──► latent ──┬──────────────────► store_latents
    (or rms_norm)           └─ linear (`wk`) ──►

A pair may straddle two steps, so each request keeps its latest tokens in a ring: one block, with
a position in the row `position % rows`. Only the second op writes it, so no read races a write.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.kv_cache import PagedCache, Pages
from dsv4_kernels.ops.rms_norm import unit_rms
from dsv4_kernels.tl_dims import (
    HEAD_DIM,
    INDEX_HEAD_DIM,
    SPAN_END,
    SPAN_OFFSET,
    SPAN_REQUEST,
    SPAN_SIZE,
)


class Pairs(NamedTuple):
    kv_score: torch.Tensor
    """float32 [tokens, 1024]: each token's values, and then its scores."""
    ring: PagedCache
    """Its slots only tell padding, which is negative, from tokens."""


class Latents(NamedTuple):
    """For each token, the row that it ends. Those of other tokens are never read."""

    rows: torch.Tensor
    """BF16 [tokens, 512], normalised."""
    keys: torch.Tensor
    """BF16 [tokens, 128], before their norm."""
    key_norm: torch.Tensor
    eps: float


def _ring_slots(ring: PagedCache, spans: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Negative for padding, and for a request that holds only the null block."""
    block = ring.block_table[spans[:, dims.SPAN_REQUEST], 0].long()
    is_real = (spans[:, dims.SPAN_END] > 0) & (ring.slot_mapping[: len(spans)] >= 0) & (block > 0)
    return torch.where(is_real, block * ring.page_size + positions % ring.page_size, -1)


def pool_pairs_reference(
    pairs: Pairs, norm: torch.Tensor, eps: float, spans: torch.Tensor
) -> torch.Tensor:
    """BF16 [tokens, 512]: for a token at an odd position, its latent. Other rows are zeros.

    Each channel is a softmax of the pair's scores over its values. There may be fewer spans than
    tokens.
    """
    own, ring, end = pairs.kv_score[: len(spans)], pairs.ring, spans[:, dims.SPAN_END]
    slots = _ring_slots(ring, spans, end - 2)
    saved = ring.data[slots.clamp(min=0) // ring.page_size, slots % ring.page_size]
    before = torch.where(spans[:, dims.SPAN_OFFSET, None] > 0, own.roll(1, 0), saved)
    values, scores = torch.stack((before, own)).chunk(2, -1)
    pooled = (values * scores.softmax(0)).sum(0).bfloat16()
    latents = (unit_rms(pooled, eps) * norm.float()).bfloat16()
    latents = torch.where(((slots >= 0) & (end % 2 == 0))[:, None], latents, 0)
    return torch.nn.functional.pad(latents, (0, 0, 0, len(pairs.kv_score) - len(spans)))


def store_latents_reference(
    latents: Latents,
    pairs: Pairs | None,
    spans: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    rows: PagedCache,
    keys: PagedCache,
) -> None:
    """Rotate each finished row and its key at the row's first position, and cache both.

    With `pairs`, also save as many of each request's latest tokens as its ring holds.
    """
    count, ratio, end = len(spans), rows.compress_ratio, spans[:, dims.SPAN_END]
    is_done, positions = (end > 0) & (end % ratio == 0), (end - ratio).clamp(min=0)
    normed_keys = (unit_rms(latents.keys, latents.eps) * latents.key_norm.float()).bfloat16()
    for cache, values in ((rows, latents.rows), (keys, normed_keys)):
        slots = cache.slot_mapping[:count]
        slots = torch.where(is_done & (slots >= 0), slots // ratio, -1)
        kv_cache.write_rows(cache, slots, rope.rotate(values[:count], positions, cos_sin_cache))
    if pairs is not None:
        slots, size = _ring_slots(pairs.ring, spans, end - 1), pairs.ring.page_size
        is_replaced = torch.zeros_like(is_done)
        is_replaced[:-size] = (slots[size:] >= 0) & (spans[size:, dims.SPAN_OFFSET] >= size)
        slots = torch.where(is_replaced, -1, slots)
        kv_cache.scatter_rows(pairs.ring.data, slots, pairs.kv_score[:count])


class _Pairs(NamedTuple):
    """`Pairs`, as the kernels take them, but for the ring's block table and slots."""

    x_ptr: torch.Tensor
    x_stride: int
    ring: Pages


@triton.jit
def _ring_block(spans_ptr, token, num_spans, table):
    """The block of a token's ring. It is 0, the null block, for padding."""
    table_ptr, table_stride, slots_ptr = table
    span_ptr, exists = spans_ptr + token * SPAN_SIZE, token < num_spans
    is_real = (tl.load(span_ptr + SPAN_END, exists, 0) > 0) & (
        tl.load(slots_ptr + token, exists, -1) >= 0
    )
    request = tl.load(span_ptr + SPAN_REQUEST, exists, 0).to(tl.int64)
    return tl.load(table_ptr + request * table_stride, is_real, 0).to(tl.int64)


@triton.jit
def _ring_row(ring, block, position):
    return ring.ptr + block * ring.stride + position % ring.PAGE_SIZE * (2 * HEAD_DIM)


@triton.jit(
    do_not_specialize=["num_spans", "table_stride"],
    do_not_specialize_on_alignment=["table_ptr", "slots_ptr"],
)
def _pool_pairs_kernel(
    pairs, norm_ptr, eps, spans_ptr, num_spans, table_ptr, table_stride, slots_ptr, out_ptr
):
    """To out [tokens, 512]. Grid: (tokens,)."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    block = _ring_block(spans_ptr, token, num_spans, (table_ptr, table_stride, slots_ptr))
    end = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END, block > 0, 1)
    latent = tl.zeros((HEAD_DIM,), tl.float32)
    if end % 2 == 0:
        own_ptrs = pairs.x_ptr + token * pairs.x_stride + channel
        if tl.load(spans_ptr + token * SPAN_SIZE + SPAN_OFFSET) > 0:
            value = tl.load(own_ptrs - pairs.x_stride)
            score = tl.load(own_ptrs - pairs.x_stride + HEAD_DIM)
        else:
            saved_ptrs = _ring_row(pairs.ring, block, end - 2) + channel
            value, score = tl.load(saved_ptrs), tl.load(saved_ptrs + HEAD_DIM)
        gap = tl.load(own_ptrs + HEAD_DIM) - score
        pooled = tl.sigmoid(gap) * tl.load(own_ptrs) + tl.sigmoid(-gap) * value
        pooled = pooled.to(tl.bfloat16).to(tl.float32)
        latent = pooled * tl.rsqrt(tl.sum(pooled * pooled) / HEAD_DIM + eps)
        latent *= tl.load(norm_ptr + channel).to(tl.float32)
    tl.store(out_ptr + token * HEAD_DIM + channel, latent)


class _Rows(NamedTuple):
    """`Latents`, and their caches' data."""

    rows_ptr: torch.Tensor
    keys_ptr: torch.Tensor
    key_norm_ptr: torch.Tensor
    eps: float
    rows: Pages
    keys: Pages
    RATIO: tl.constexpr
    FP8_CASTS: tl.constexpr


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["row_slots_ptr", "key_slots_ptr", "table_ptr", "slots_ptr"],
)
def _store_latents_kernel(
    job,
    pairs,
    spans_ptr,
    cos_sin_ptr,
    row_slots_ptr,
    key_slots_ptr,
    table_ptr,
    table_stride,
    slots_ptr,
):
    """Grid: (spans, 2 or 3). A token has a program each for its row, its key and its ring."""
    token = tl.program_id(0).to(tl.int64)
    end = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END)
    is_done = (end > 0) & (end % job.RATIO == 0)
    if tl.program_id(1) == 0:
        slot = tl.load(row_slots_ptr + token)
        if is_done & (slot >= 0):
            row = tl.load(job.rows_ptr + token * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
            rotated = rope.rotate_tile(row.to(tl.float32), cos_sin_ptr, end - job.RATIO)
            kv_cache.store_kv_row(job.rows, slot // job.RATIO, rotated, job.FP8_CASTS)
    elif tl.program_id(1) == 1:
        slot = tl.load(key_slots_ptr + token)
        if is_done & (slot >= 0):
            channel = tl.arange(0, INDEX_HEAD_DIM)[None, :]
            key = tl.load(job.keys_ptr + token * INDEX_HEAD_DIM + channel).to(tl.float32)
            key *= tl.rsqrt(tl.sum(key * key) / INDEX_HEAD_DIM + job.eps)
            key = (key * tl.load(job.key_norm_ptr + channel).to(tl.float32)).to(tl.bfloat16)
            key = rope.rotate_tile(key.to(tl.float32), cos_sin_ptr, end - job.RATIO)
            kv_cache.store_index_key(job.keys, slot // job.RATIO, key, job.FP8_CASTS)
    elif table_ptr is not None:
        table, later = (table_ptr, table_stride, slots_ptr), token + pairs.ring.PAGE_SIZE
        block = _ring_block(spans_ptr, token, tl.num_programs(0), table)
        # A ring belongs to one request, so an equal block means that its later token has this row.
        if (block > 0) & (block != _ring_block(spans_ptr, later, tl.num_programs(0), table)):
            offs = tl.arange(0, 2 * HEAD_DIM)
            state = tl.load(pairs.x_ptr + token * pairs.x_stride + offs)
            tl.store(_ring_row(pairs.ring, block, end - 1) + offs, state)


def _pair_arguments(pairs: Pairs | None) -> dict[str, object]:
    if pairs is None:
        return dict.fromkeys(("pairs", "table_ptr", "table_stride", "slots_ptr"))
    kv_score, ring = pairs
    checks.shaped("kv_score", kv_score, torch.float32, None, 2 * dims.HEAD_DIM)
    checks.shaped("the ring", ring.data, torch.float32, None, None, 2 * dims.HEAD_DIM)
    checks.contiguous_rows(kv_score=kv_score)
    ring.check_layout()
    return {
        "pairs": _Pairs(kv_score, kv_score.stride(0), ring.pages),
        "table_ptr": ring.block_table,
        "table_stride": ring.block_table.stride(0),
        "slots_ptr": ring.slot_mapping,
    }


def pool_pairs_triton(
    gpu: Gpu, pairs: Pairs, norm: torch.Tensor, eps: float, spans: torch.Tensor
) -> torch.Tensor:
    """The rows of `kv_score` may be strided. One launch."""
    checks.contiguous(norm=norm, spans=spans)
    out = norm.new_empty(len(pairs.kv_score), dims.HEAD_DIM, dtype=torch.bfloat16)
    _pool_pairs_kernel[(len(out),)](
        **_pair_arguments(pairs),
        norm_ptr=norm,
        eps=eps,
        spans_ptr=spans,
        num_spans=len(spans),
        out_ptr=out,
    )
    return out


def store_latents_triton(
    gpu: Gpu,
    latents: Latents,
    pairs: Pairs | None,
    spans: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    rows: PagedCache,
    keys: PagedCache,
) -> None:
    """Contiguous latents and keys. One launch."""
    checks.shaped("the latents", latents.rows, torch.bfloat16, None, dims.HEAD_DIM)
    checks.shaped("their keys", latents.keys, torch.bfloat16, None, dims.INDEX_HEAD_DIM)
    checks.contiguous(latents=latents.rows, keys=latents.keys, key_norm=latents.key_norm)
    checks.contiguous(spans=spans, cos_sin_cache=cos_sin_cache)
    rows.check_layout()
    keys.check_layout()
    constants = constant(rows.compress_ratio), constant(gpu.fp8_casts)
    _store_latents_kernel[len(spans), 2 if pairs is None else 3](
        job=_Rows(*latents, rows.pages, keys.pages, *constants),
        **_pair_arguments(pairs),
        spans_ptr=spans,
        cos_sin_ptr=cos_sin_cache,
        row_slots_ptr=rows.slot_mapping,
        key_slots_ptr=keys.slot_mapping,
        num_warps=2,
    )
