"""Normalise and rotate the queries; rotate, quantize and cache the KV row. One launch."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.rms_norm import unit_rms
from dsv4_kernels.tl_dims import HEAD_DIM

_BLOCK_H = tl.constexpr(4)  # Untuned.


def kv_insert_reference(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: PagedCache,
    eps: float,
) -> None:
    """Update q [tokens, heads, 512] in place, if given, and write kv [tokens, 512] to its slots.

    There may be fewer slots than tokens; every query is still updated.
    """
    if q is not None:
        q.copy_(rope.rotate(unit_rms(q, eps), positions, cos_sin_cache))
    count = min(len(kv), len(cache.slot_mapping))
    rows = rope.rotate(kv[:count], positions[:count], cos_sin_cache)
    kv_cache.write_rows(cache, cache.slot_mapping[:count], rows)


@triton.jit(
    do_not_specialize=["num_slots"],
    do_not_specialize_on_alignment=["slot_mapping_ptr", "positions_ptr"],
)
def _insert_kernel(
    q_ptr,
    q_stride,
    kv_ptr,
    kv_stride,
    positions_ptr,
    cos_sin_ptr,
    cache,
    slot_mapping_ptr,
    num_slots,
    num_heads,
    eps,
    FP8_CASTS: tl.constexpr,
):
    """q [tokens, heads, 512] and kv [tokens, 512]. Grid: (tokens * (blocks of heads + 1),).

    A token's programs are neighbours: one for each block of heads, and a last for its KV row.
    """
    num_jobs = tl.cdiv(num_heads, _BLOCK_H) + 1
    token = (tl.program_id(0) // num_jobs).to(tl.int64)
    job = tl.program_id(0) % num_jobs
    position = tl.load(positions_ptr + token)
    channel = tl.arange(0, HEAD_DIM)[None, :]
    if job == num_jobs - 1:
        slot = tl.load(slot_mapping_ptr + token, token < num_slots, -1)
        kv = tl.load(kv_ptr + token * kv_stride + channel).to(tl.float32)
        kv = rope.rotate_tile(kv, cos_sin_ptr, position)
        if slot >= 0:
            kv_cache.store_kv_row(cache, slot, kv, FP8_CASTS)
    elif q_ptr is not None:
        head = job * _BLOCK_H + tl.arange(0, _BLOCK_H)[:, None]
        q_ptrs = q_ptr + token * q_stride + head * HEAD_DIM + channel
        q = tl.load(q_ptrs, head < num_heads, 0.0).to(tl.float32)
        q *= tl.rsqrt(tl.sum(q * q, 1) / HEAD_DIM + eps)[:, None]
        tl.store(q_ptrs, rope.rotate_tile(q, cos_sin_ptr, position), head < num_heads)


def check_arguments(
    q: torch.Tensor | None, kv: torch.Tensor, positions: torch.Tensor, cache: PagedCache
) -> None:
    checks.shaped("kv", kv, torch.bfloat16, len(positions), dims.HEAD_DIM)
    checks.shaped("the cache", cache.data, torch.uint8, None, None, dims.KV_ROW_BYTES)
    checks.contiguous_rows(q=q, kv=kv, cache=cache.data)
    if q is not None:
        checks.shaped("q", q, torch.bfloat16, len(kv), None, dims.HEAD_DIM)


def kv_insert_triton(
    gpu: Gpu,
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: PagedCache,
    eps: float,
) -> None:
    """q [tokens, heads, 512] and kv [tokens, 512] are BF16, and their rows may be strided."""
    check_arguments(q, kv, positions, cache)
    checks.contiguous(positions=positions, cos_sin_cache=cos_sin_cache)
    checks.contiguous(slot_mapping=cache.slot_mapping)
    num_heads = 0 if q is None else q.shape[1]
    _insert_kernel[(len(kv) * (dims.cdiv(num_heads, _BLOCK_H.value) + 1),)](
        q_ptr=q,
        q_stride=0 if q is None else q.stride(0),
        kv_ptr=kv,
        kv_stride=kv.stride(0),
        positions_ptr=positions,
        cos_sin_ptr=cos_sin_cache,
        cache=cache.pages,
        slot_mapping_ptr=cache.slot_mapping,
        num_slots=len(cache.slot_mapping),
        num_heads=num_heads,
        eps=eps,
        FP8_CASTS=gpu.fp8_casts,
        num_warps=2,
    )
