"""Rotate the indexer's queries and quantise them, folding each scale into its head's weight."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, quant, rope
from dsv4_kernels.cache_layout import INDEX_HEAD
from dsv4_kernels.device import Target

_HEADS = 16


class IndexQuery(NamedTuple):
    codes: torch.Tensor
    """uint8 [tokens, heads, 128]: OCP FP8 without 0x80, so fnuz hardware can read it too."""
    weights: torch.Tensor
    """float32 [tokens, heads]. They may be negative."""


def index_query_reference(
    q: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor
) -> IndexQuery:
    """From BF16 q [tokens, heads, 128] and weights [tokens, heads]."""
    codes, exponents = quant.quantize_fp8(rope.rotate(q, positions, angles))
    gain = (q.shape[1] * q.shape[2]) ** -0.5
    folded = weights.float() * quant.powers_of_two(exponents) * gain
    return IndexQuery(codes.masked_fill(codes == 0x80, 0), folded)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _query_kernel(
    q_ptr, weights_ptr, positions_ptr, angles_ptr, codes_ptr, folded_ptr, heads, gain,
    CASTS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    live = head < heads
    row = token * heads + head
    at = row[:, None] * INDEX_HEAD + tl.arange(0, INDEX_HEAD)[None, :]
    q = tl.load(q_ptr + at, live[:, None], 0.0).to(tl.float32)
    weights = tl.load(weights_ptr + row, live, 0.0).to(tl.float32)
    q = rope.rotate_tile(q, angles_ptr, tl.load(positions_ptr + token))
    codes, exponents = quant.encode_fp8(q, False, CASTS)
    tl.store(codes_ptr + at, quant.without_negative_zero(codes), live[:, None])
    tl.store(folded_ptr + row, weights * quant.power_of_two(exponents) * gain, live)


def index_query(
    q: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    angles: torch.Tensor,
    *,
    target: Target,
) -> IndexQuery:
    tokens, heads = weights.shape
    checks.shaped("q", q, torch.bfloat16, tokens, heads, INDEX_HEAD.value)
    checks.dense(q=q, weights=weights)
    out = IndexQuery(
        torch.empty_like(q, dtype=torch.uint8), torch.empty_like(weights, dtype=torch.float32)
    )
    _query_kernel[tokens, triton.cdiv(heads, _HEADS)](
        q, weights, positions, angles, *out, heads, (heads * INDEX_HEAD.value) ** -0.5,
        target.fp8_casts, _HEADS,
    )  # fmt: skip
    return out
