"""Prefill logits. All tokens of a request read the same keys, so arithmetic sets the time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, tiles
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.index_logits import scoring
from dsv4_kernels.ops.index_logits.reference import GatheredKeys, padded_width
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.tiles.attention import FEW_INDEX_HEADS
from dsv4_kernels.tl_dims import (
    INDEX_HEAD_DIM,
    PREFILL_CONTEXT,
    PREFILL_REQUEST,
    PREFILL_SIZE,
    SPAN_END,
    SPAN_REQUEST,
    SPAN_SIZE,
)


class _Keys(NamedTuple):
    """`GatheredKeys`, as the kernel takes them."""

    codes_ptr: torch.Tensor
    scales_ptr: torch.Tensor
    prefills_ptr: torch.Tensor
    RATIO: tl.constexpr


@triton.jit(
    do_not_specialize=["num_tokens", "top_k"], do_not_specialize_on_alignment=["weights_ptr"]
)
def _prefill_logits_kernel(
    q_ptr, weights_ptr, keys, spans_ptr, out, num_tokens, num_heads, top_k, tile
):
    """q [tokens, heads, 128] to out [tokens, keys]. Grid: (blocks of tokens, splits of the keys).

    A block of tokens that spans several requests makes a pass for each.
    """
    first_token, i = tl.program_id(0).to(tl.int64) * tile.BLOCK_M, tl.arange(0, tile.BLOCK_M)
    span_ptrs, exists = spans_ptr + (first_token + i) * SPAN_SIZE, first_token + i < num_tokens
    requests = tl.load(span_ptrs + SPAN_REQUEST, exists, 0)
    visible = tl.minimum(tl.load(span_ptrs + SPAN_END, exists, 0) // keys.RATIO, out.stride)
    visible = tl.where(visible > top_k, visible, 0)
    if tl.program_id(1) * tile.BLOCK_N >= tl.max(visible):
        return

    queries = scoring.load_queries(q_ptr, weights_ptr, first_token, num_tokens, num_heads, tile)
    last_request = tl.max(tl.where(visible > 0, requests, 0))
    first_request = tl.min(tl.where(visible > 0, requests, last_request))
    first_prefill = first_request - tl.load(keys.prefills_ptr + PREFILL_REQUEST)
    for later in range(1 if tile.BLOCK_M == 1 else last_request - first_request + 1):
        is_own = (requests == first_request + later) & (visible > 0)
        wanted = tl.min(tl.where(is_own, i, tile.BLOCK_M)), tl.max(tl.where(is_own, i + 1, 0))
        entry_ptr = keys.prefills_ptr + (first_prefill + later) * PREFILL_SIZE
        origin = tl.load(entry_ptr + PREFILL_CONTEXT) // keys.RATIO
        num_keys = tl.max(tl.where(is_own, visible, 0))
        split_size = tl.cdiv(tl.cdiv(num_keys, tile.BLOCK_N), tl.num_programs(1)) * tile.BLOCK_N
        start = tl.program_id(1) * split_size
        stop = tl.minimum(start + split_size, num_keys)
        for block_start in tl.range(start, stop, tile.BLOCK_N, num_stages=tile.NUM_STAGES):
            key = block_start + tl.arange(0, tile.BLOCK_N)
            # A row past the request's last spoils only its own column.
            k = scoring.load_keys(keys.codes_ptr + (origin + key) * INDEX_HEAD_DIM, tile, False)
            scale = tl.load(keys.scales_ptr + origin + key)
            scoring.store_logits(out, first_token, wanted, key, num_keys, k, scale, queries, tile)


def prefill_logits_triton(
    gpu: Gpu,
    query: IndexQuery,
    keys: GatheredKeys,
    spans: torch.Tensor,
    num_keys: int,
    top_k: int = 0,
) -> torch.Tensor:
    """float32 [tokens, padded keys]. At most one launch, whose keys are split to fill the GPU."""
    checks.contiguous(codes=query.codes, weights=query.weights, spans=spans)
    checks.contiguous(keys=keys.codes, scales=keys.scales, prefills=keys.prefills)
    num_tokens, num_heads = query.weights.shape
    out = query.weights.new_empty(num_tokens, padded_width(num_keys))
    if num_keys <= top_k:
        return out
    table = gpu.tiles.prefill_logits
    if num_heads <= FEW_INDEX_HEADS:
        table = gpu.tiles.prefill_logits_few_heads
    tile = tiles.pick(table, num_tokens)
    num_blocks = cdiv(num_tokens, tile.block_m)
    num_splits = max(1, tile.programs_per_cu * gpu.compute_units // max(num_blocks, 1))
    _prefill_logits_kernel[num_blocks, min(num_splits, cdiv(out.shape[1], tile.block_n))](
        q_ptr=query.codes,
        weights_ptr=query.weights,
        keys=_Keys(keys.codes, keys.scales, keys.prefills, constant(keys.compress_ratio)),
        spans_ptr=spans,
        out=scoring.Logits(out, out.stride(0)),
        num_tokens=num_tokens,
        num_heads=num_heads,
        top_k=top_k,
        tile=scoring.fitted(gpu, tile, tile.block_m, num_heads),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return out
