"""Rotate the indexer's queries and quantize them, folding each scale into its head's weight."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.tl_dims import INDEX_HEAD_DIM

_BLOCK_H = constant(16)  # Untuned.


class IndexQuery(NamedTuple):
    codes: torch.Tensor
    """uint8 [tokens, heads, 128]: OCP FP8 without 0x80, so fnuz hardware can read it too."""
    weights: torch.Tensor
    """float32 [tokens, heads]. They may be negative."""


def index_query_reference(
    q: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor, cos_sin_cache: torch.Tensor
) -> IndexQuery:
    """From BF16 q [tokens, heads, 128] and weights [tokens, heads]."""
    codes, exponents = quant.quantize_fp8(rope.rotate(q, positions, cos_sin_cache))
    softmax_scale = (q.shape[1] * q.shape[2]) ** -0.5
    folded = weights.float() * quant.decode_ue8m0(exponents) * softmax_scale
    return IndexQuery(codes.masked_fill(codes == 0x80, 0), folded)


class QueryJob(NamedTuple):
    q_ptr: torch.Tensor
    """[tokens, heads, 128]."""
    weights_ptr: torch.Tensor
    out: IndexQuery
    num_heads: int
    softmax_scale: float
    FP8_CASTS: tl.constexpr


@triton.jit
def quantize(job, program, positions_ptr, cos_sin_ptr):
    """A block of one token's heads, with one FP8 scale a head."""
    num_blocks = tl.cdiv(job.num_heads, _BLOCK_H)
    token = (program // num_blocks).to(tl.int64)
    head = program % num_blocks * _BLOCK_H + tl.arange(0, _BLOCK_H)
    mask = head < job.num_heads
    row = token * job.num_heads + head
    offs = row[:, None] * INDEX_HEAD_DIM + tl.arange(0, INDEX_HEAD_DIM)[None, :]
    q = tl.load(job.q_ptr + offs, mask[:, None], 0.0).to(tl.float32)
    weights = tl.load(job.weights_ptr + row, mask, 0.0).to(tl.float32)
    q = rope.rotate_tile(q, cos_sin_ptr, tl.load(positions_ptr + token))
    codes, exponents = quant.quantize_fp8_tile(q, False, job.FP8_CASTS)
    tl.store(job.out.codes + offs, quant.without_negative_zero(codes), mask[:, None])
    weights = weights * quant.ue8m0_to_fp32(exponents) * job.softmax_scale
    tl.store(job.out.weights + row, weights, mask)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _query_kernel(job, positions_ptr, cos_sin_ptr):
    """Grid: (tokens * blocks of heads,)."""
    quantize(job, tl.program_id(0), positions_ptr, cos_sin_ptr)


def query_job(gpu: Gpu, q: torch.Tensor, weights: torch.Tensor) -> tuple[QueryJob, int]:
    """With its number of programs."""
    num_tokens, num_heads = weights.shape
    checks.shaped("q", q, torch.bfloat16, num_tokens, num_heads, dims.INDEX_HEAD_DIM)
    checks.contiguous(q=q, weights=weights)
    out = IndexQuery(
        torch.empty_like(q, dtype=torch.uint8), torch.empty_like(weights, dtype=torch.float32)
    )
    softmax_scale = (num_heads * dims.INDEX_HEAD_DIM) ** -0.5
    job = QueryJob(q, weights, out, num_heads, softmax_scale, constant(gpu.fp8_casts))
    return job, num_tokens * dims.cdiv(num_heads, _BLOCK_H.value)


def index_query_triton(
    gpu: Gpu,
    q: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
) -> IndexQuery:
    """Contiguous BF16 q [tokens, heads, 128] and weights [tokens, heads]. One launch."""
    checks.contiguous(positions=positions, cos_sin_cache=cos_sin_cache)
    job, programs = query_job(gpu, q, weights)
    _query_kernel[(programs,)](job, positions, cos_sin_cache)
    return job.out
