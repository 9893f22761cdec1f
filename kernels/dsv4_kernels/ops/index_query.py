"""Rotate the indexer's queries and quantize them, folding each scale into its head's weight."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.tl_dims import INDEX_HEAD_DIM

_BLOCK_H = 16  # Untuned.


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


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _query_kernel(
    q_ptr,
    weights_ptr,
    positions_ptr,
    cos_sin_ptr,
    out_codes_ptr,
    out_weights_ptr,
    num_heads,
    softmax_scale,
    FP8_CASTS: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    """q [tokens, heads, 128], with one FP8 scale a head. Grid: (tokens, blocks of heads)."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    mask = head < num_heads
    row = token * num_heads + head
    offs = row[:, None] * INDEX_HEAD_DIM + tl.arange(0, INDEX_HEAD_DIM)[None, :]
    q = tl.load(q_ptr + offs, mask[:, None], 0.0).to(tl.float32)
    weights = tl.load(weights_ptr + row, mask, 0.0).to(tl.float32)
    q = rope.rotate_tile(q, cos_sin_ptr, tl.load(positions_ptr + token))
    codes, exponents = quant.quantize_fp8_tile(q, False, FP8_CASTS)
    tl.store(out_codes_ptr + offs, quant.without_negative_zero(codes), mask[:, None])
    tl.store(out_weights_ptr + row, weights * quant.ue8m0_to_fp32(exponents) * softmax_scale, mask)


def index_query_triton(
    gpu: Gpu,
    q: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
) -> IndexQuery:
    """Contiguous BF16 q [tokens, heads, 128] and weights [tokens, heads]. One launch."""
    num_tokens, num_heads = weights.shape
    checks.shaped("q", q, torch.bfloat16, num_tokens, num_heads, dims.INDEX_HEAD_DIM)
    checks.contiguous(q=q, weights=weights, positions=positions, cos_sin_cache=cos_sin_cache)
    out = IndexQuery(
        torch.empty_like(q, dtype=torch.uint8), torch.empty_like(weights, dtype=torch.float32)
    )
    _query_kernel[num_tokens, dims.cdiv(num_heads, _BLOCK_H)](
        q_ptr=q,
        weights_ptr=weights,
        positions_ptr=positions,
        cos_sin_ptr=cos_sin_cache,
        out_codes_ptr=out.codes,
        out_weights_ptr=out.weights,
        num_heads=num_heads,
        softmax_scale=(num_heads * dims.INDEX_HEAD_DIM) ** -0.5,
        FP8_CASTS=gpu.fp8_casts,
        BLOCK_H=_BLOCK_H,
    )
    return out
