"""Rotate the queries, which V4 first normalises; rotate, quantize and cache the KV row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.kv_cache import PagedCache, Pages
from dsv4_kernels.ops.rms_norm import unit_rms
from dsv4_kernels.tl_dims import HEAD_DIM

_BLOCK_H = constant(4)  # Untuned.


def kv_insert_reference(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: PagedCache,
    eps: float | None,
) -> None:
    """Update q [tokens, heads, 512] in place, if given, and write kv [tokens, 512] to its slots.

    There may be fewer slots than tokens; every query is still updated. With no `eps`, the queries
    get no norm.
    """
    if q is not None:
        q.copy_(rope.rotate(q if eps is None else unit_rms(q, eps), positions, cos_sin_cache))
    count = min(len(kv), len(cache.slot_mapping))
    rows = rope.rotate(kv[:count], positions[:count], cos_sin_cache)
    kv_cache.write_rows(cache, cache.slot_mapping[:count], rows)


class InsertJob(NamedTuple):
    q_ptr: torch.Tensor | None
    """[tokens, heads, 512]."""
    q_stride: int
    kv_ptr: torch.Tensor
    """[tokens, 512]."""
    kv_stride: int
    cache: Pages
    num_heads: int
    eps: float | None
    FP8_CASTS: tl.constexpr


@triton.jit
def insert(job, program, positions_ptr, cos_sin_ptr, slot_mapping_ptr, num_slots):
    """A token's programs are neighbours: one for each block of heads, and a last for its KV row."""
    num_parts = tl.cdiv(job.num_heads, _BLOCK_H) + 1
    token, part = (program // num_parts).to(tl.int64), program % num_parts
    position = tl.load(positions_ptr + token)
    channel = tl.arange(0, HEAD_DIM)[None, :]
    if part == num_parts - 1:
        slot = tl.load(slot_mapping_ptr + token, token < num_slots, -1)
        kv = tl.load(job.kv_ptr + token * job.kv_stride + channel).to(tl.float32)
        kv = rope.rotate_tile(kv, cos_sin_ptr, position)
        if slot >= 0:
            kv_cache.store_kv_row(job.cache, slot, kv, job.FP8_CASTS)
    elif job.q_ptr is not None:
        head = part * _BLOCK_H + tl.arange(0, _BLOCK_H)[:, None]
        q_ptrs = job.q_ptr + token * job.q_stride + head * HEAD_DIM + channel
        q = tl.load(q_ptrs, head < job.num_heads, 0.0).to(tl.float32)
        if job.eps is not None:
            q *= tl.rsqrt(tl.sum(q * q, 1) / HEAD_DIM + job.eps)[:, None]
        tl.store(q_ptrs, rope.rotate_tile(q, cos_sin_ptr, position), head < job.num_heads)


@triton.jit(
    do_not_specialize=["num_slots"],
    do_not_specialize_on_alignment=["slot_mapping_ptr", "positions_ptr"],
)
def _insert_kernel(job, positions_ptr, cos_sin_ptr, slot_mapping_ptr, num_slots):
    """Grid: (tokens * (blocks of heads + 1),)."""
    insert(job, tl.program_id(0), positions_ptr, cos_sin_ptr, slot_mapping_ptr, num_slots)


def check_arguments(
    q: torch.Tensor | None, kv: torch.Tensor, positions: torch.Tensor, cache: PagedCache
) -> None:
    checks.shaped("kv", kv, torch.bfloat16, len(positions), dims.HEAD_DIM)
    checks.shaped("the cache", cache.data, torch.uint8, None, None, dims.KV_ROW_BYTES)
    checks.contiguous_rows(q=q, kv=kv, cache=cache.data)
    if q is not None:
        checks.shaped("q", q, torch.bfloat16, len(kv), None, dims.HEAD_DIM)


def insert_job(
    gpu: Gpu,
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    cache: PagedCache,
    eps: float | None,
) -> tuple[InsertJob, int]:
    """With its number of programs."""
    check_arguments(q, kv, positions, cache)
    checks.contiguous(positions=positions, slot_mapping=cache.slot_mapping)
    job = InsertJob(
        q_ptr=q,
        q_stride=0 if q is None else q.stride(0),
        kv_ptr=kv,
        kv_stride=kv.stride(0),
        cache=cache.pages,
        num_heads=0 if q is None else q.shape[1],
        eps=eps,
        FP8_CASTS=constant(gpu.fp8_casts),
    )
    return job, len(kv) * (dims.cdiv(job.num_heads, _BLOCK_H.value) + 1)


def kv_insert_triton(
    gpu: Gpu,
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: PagedCache,
    eps: float | None,
) -> None:
    """q [tokens, heads, 512] and kv [tokens, 512] are BF16, and their rows may be strided."""
    checks.contiguous(cos_sin_cache=cos_sin_cache)
    job, programs = insert_job(gpu, q, kv, positions, cache, eps)
    slots, warps = cache.slot_mapping, gpu.tiles.thresholds.writer_warps(len(kv))
    _insert_kernel[(programs,)](job, positions, cos_sin_cache, slots, len(slots), num_warps=warps)
