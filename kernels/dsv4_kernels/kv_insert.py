"""Normalise and rotate the queries; rotate, quantise and cache the KV row. One launch."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import cache_layout, checks, rope
from dsv4_kernels.cache_layout import HEAD, Pages
from dsv4_kernels.device import Target
from dsv4_kernels.norm import unit_rms

_HEADS = 4


def kv_insert_reference(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    angles: torch.Tensor,
    cache: Pages,
    eps: float,
) -> None:
    """Update q [tokens, heads, 512] in place, if given, and write kv [tokens, 512] to its slots.

    There may be fewer slots than tokens; every query is still updated.
    """
    if q is not None:
        q.copy_(rope.rotate(unit_rms(q, eps), positions, angles))
    count = min(len(kv), len(cache.slots))
    rows = rope.rotate(kv[:count], positions[:count], angles)
    cache_layout.write_rows(cache, cache.slots[:count], rows)


@triton.jit(
    do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["slots_ptr", "positions_ptr"]
)
def _insert_kernel(
    q_ptr, q_stride, kv_ptr, kv_stride, positions_ptr, angles_ptr,
    cache_ptr, cache_stride, slots_ptr, slot_count, heads, eps,
    ROWS: tl.constexpr, FNUZ: tl.constexpr, CASTS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    # A token's programs are neighbours: its head blocks, then its KV row.
    parts = tl.cdiv(heads, HEADS) + 1
    token = (tl.program_id(0) // parts).to(tl.int64)
    part = tl.program_id(0) % parts
    position = tl.load(positions_ptr + token)
    channel = tl.arange(0, HEAD)[None, :]
    if part == parts - 1:
        slot = tl.load(slots_ptr + token, token < slot_count, -1)
        kv = tl.load(kv_ptr + token * kv_stride + channel).to(tl.float32)
        kv = rope.rotate_tile(kv, angles_ptr, position)
        if slot >= 0:
            cache_layout.store_row(cache_ptr, cache_stride, slot, kv, ROWS, FNUZ, CASTS)
    elif q_ptr is not None:
        head = part * HEADS + tl.arange(0, HEADS)[:, None]
        q_ptrs = q_ptr + token * q_stride + head * HEAD + channel
        q = tl.load(q_ptrs, head < heads, 0.0).to(tl.float32)
        q *= tl.rsqrt(tl.sum(q * q, 1) / HEAD + eps)[:, None]
        tl.store(q_ptrs, rope.rotate_tile(q, angles_ptr, position), head < heads)


def check_arguments(
    q: torch.Tensor | None, kv: torch.Tensor, positions: torch.Tensor, cache: Pages
) -> None:
    checks.shaped("kv", kv, torch.bfloat16, len(positions), HEAD.value)
    checks.shaped("the cache", cache.data, torch.uint8, None, None, cache_layout.KV_ROW_BYTES)
    checks.dense_rows(q=q, kv=kv, cache=cache.data)
    if q is not None:
        checks.shaped("q", q, torch.bfloat16, len(kv), None, HEAD.value)


def kv_insert(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    angles: torch.Tensor,
    cache: Pages,
    eps: float,
    *,
    target: Target,
) -> None:
    check_arguments(q, kv, positions, cache)
    heads, q_stride = (0, 0) if q is None else (q.shape[1], q.stride(0))
    _insert_kernel[(len(kv) * (triton.cdiv(heads, _HEADS) + 1),)](
        q, q_stride, kv, kv.stride(0), positions, angles,
        cache.data, cache.data.stride(0), cache.slots, len(cache.slots), heads, eps,
        cache.rows, cache.fnuz, target.fp8_casts, _HEADS, num_warps=2,
    )  # fmt: skip
