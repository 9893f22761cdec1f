"""Decode logits, straight from the pages.

Up to BLOCK_M neighbouring tokens of one request form a group, which reads each key once. The
groups' blocks of keys are laid end to end, and every program takes an equal stretch:

    │ a request of a million tokens                     │ short │ short │ short │
    │ program 0     │ program 1     │ program 2     │ program 3     │ program 4     │

Programs work that out from the spans, so one graph is even for any mix of lengths.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, tiles
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_logits import scoring
from dsv4_kernels.ops.index_logits.reference import padded_width
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.tiles.attention import FEW_INDEX_HEADS
from dsv4_kernels.tl_dims import SPAN_END, SPAN_OFFSET, SPAN_REQUEST, SPAN_SIZE

_FEW_TOKENS, _MANY_TOKENS = 32, 256
"""The spans that a program reads at a time. One wave sums the few with no barrier."""


@triton.jit
def _work(spans_ptr, token, num_tokens, top_k, tile, RATIO: tl.constexpr):
    """A bound on the blocks of keys of the group that each token begins, if it begins one."""
    span_ptrs, exists = spans_ptr + token * SPAN_SIZE, token < num_tokens
    end = tl.load(span_ptrs + SPAN_END, exists, 0)
    begins = end > 0
    if tile.BLOCK_M > 1:
        # A request may be cut by the start of this call, or by a token that is padding.
        is_cut = tl.load(span_ptrs - SPAN_SIZE + SPAN_END, exists & (token > 0), 0) == 0
        begins &= is_cut | (tl.load(span_ptrs + SPAN_OFFSET, exists, 0) % tile.BLOCK_M == 0)
    num_keys = (end + (tile.BLOCK_M - 1)) // RATIO
    return tl.where(begins & (num_keys > top_k), tl.cdiv(num_keys, tile.BLOCK_N), 0)


@triton.jit
def _score_group(query, keys, table, spans_ptr, out, first_token, num_tokens, blocks, tile, RATIO):
    """The logits of the group that `first_token` begins, for its `blocks` from and to."""
    q_ptr, weights_ptr, num_heads = query
    block_table_ptr, block_table_stride = table
    BLOCK_N: tl.constexpr = tile.BLOCK_N
    PAGE_SIZE: tl.constexpr = keys.PAGE_SIZE
    queries = scoring.load_queries(q_ptr, weights_ptr, first_token, num_tokens, num_heads, tile)
    span_ptr, i = spans_ptr + first_token * SPAN_SIZE, tl.arange(0, tile.BLOCK_M)
    request = tl.load(span_ptr + SPAN_REQUEST)
    room = tile.BLOCK_M - tl.load(span_ptr + SPAN_OFFSET) % tile.BLOCK_M
    exists = first_token + i < num_tokens
    ends = tl.load(span_ptr + i * SPAN_SIZE + SPAN_END, exists, 0)
    is_own = tl.load(span_ptr + i * SPAN_SIZE + SPAN_REQUEST, exists, 0) == request
    ends = tl.where(is_own & (i < room), ends, 0)
    wanted = 0, tl.max(tl.where(ends > 0, i + 1, 0))
    num_keys = tl.minimum(tl.max(ends) // RATIO, out.stride)
    table_ptr = block_table_ptr + request.to(tl.int64) * block_table_stride
    stop = tl.minimum(blocks[1] * BLOCK_N, num_keys)
    for block_start in tl.range(blocks[0] * BLOCK_N, stop, BLOCK_N, num_stages=tile.NUM_STAGES):
        key = block_start + tl.arange(0, BLOCK_N)
        # Whole pages are read unmasked: a stale key spoils only its own column.
        lookup = block_start if PAGE_SIZE % BLOCK_N == 0 else tl.minimum(key, num_keys - 1)
        page_ptrs = kv_cache.page_of(keys, table_ptr, lookup)
        row = tl.arange(0, BLOCK_N) % PAGE_SIZE if BLOCK_N % PAGE_SIZE == 0 else key % PAGE_SIZE
        row_ptrs, scale_ptrs = kv_cache.index_key_ptrs(keys, page_ptrs, row)
        k, scale = scoring.load_keys(row_ptrs, tile, True, keys.TILED), tl.load(scale_ptrs)
        scoring.store_logits(out, first_token, wanted, key, num_keys, k, scale, queries, tile)


@triton.jit(
    do_not_specialize=["num_tokens", "block_table_stride", "top_k"],
    do_not_specialize_on_alignment=["block_table_ptr", "weights_ptr"],
)
def _logits_kernel(
    q_ptr,
    weights_ptr,
    keys,
    block_table_ptr,
    block_table_stride,
    spans_ptr,
    out,
    num_tokens,
    num_heads,
    top_k,
    tile,
    RATIO: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """q [tokens, heads, 128] to out [tokens, keys]. Grid: (stretches of the work,)."""
    lane = tl.arange(0, BLOCK_T)
    total = 0
    for first in range(0, num_tokens, BLOCK_T):
        total += tl.sum(_work(spans_ptr, first + lane, num_tokens, top_k, tile, RATIO))
    stretch = tl.cdiv(total, tl.num_programs(0))
    position = tl.program_id(0) * stretch
    stop = tl.minimum(position + stretch, total)
    query, table = (q_ptr, weights_ptr, num_heads), (block_table_ptr, block_table_stride)
    first, done = 0, 0
    while position < stop:
        ends = done + tl.cumsum(_work(spans_ptr, first + lane, num_tokens, top_k, tile, RATIO), 0)
        passed = tl.sum((ends <= position).to(tl.int32))
        group_start = tl.max(tl.where(ends <= position, ends, done))
        if passed == BLOCK_T:
            first, done = first + BLOCK_T, group_start
        else:
            group_end = tl.min(tl.where(ends > position, ends, stop))
            blocks = position - group_start, tl.minimum(group_end, stop) - group_start
            token = (first + passed).to(tl.int64)
            _score_group(query, keys, table, spans_ptr, out, token, num_tokens, blocks, tile, RATIO)
            position = group_end


def index_logits_triton(
    gpu: Gpu,
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    num_keys: int,
    top_k: int = 0,
    query_len: int = 1,
) -> torch.Tensor:
    """float32 [tokens, padded keys]. At most one launch."""
    checks.shaped("the keys", keys.data, torch.uint8, None, None, dims.INDEX_ROW_BYTES)
    checks.contiguous(codes=query.codes, weights=query.weights, spans=spans)
    keys.check_layout()
    num_tokens, num_heads = query.weights.shape
    out = query.weights.new_empty(num_tokens, padded_width(num_keys))
    if num_keys <= top_k:
        return out
    table = gpu.tiles.decode_logits if query_len == 1 else gpu.tiles.drafted_logits
    if query_len > 1 and num_heads <= FEW_INDEX_HEADS:
        table = gpu.tiles.drafted_logits_few_heads
    tile = tiles.pick(table, num_tokens)
    block_m = min(tile.block_m, dims.next_power_of_2(query_len))
    most_blocks = num_tokens * cdiv(out.shape[1], tile.block_n)
    _logits_kernel[(min(tile.programs_per_cu * gpu.compute_units, most_blocks),)](
        q_ptr=query.codes,
        weights_ptr=query.weights,
        keys=keys.pages,
        block_table_ptr=keys.block_table,
        block_table_stride=keys.block_table.stride(0),
        spans_ptr=spans,
        out=scoring.Logits(out, out.stride(0)),
        num_tokens=num_tokens,
        num_heads=num_heads,
        top_k=top_k,
        tile=scoring.fitted(gpu, tile, block_m, num_heads),
        RATIO=keys.compress_ratio,
        BLOCK_T=_FEW_TOKENS if num_tokens <= _FEW_TOKENS else _MANY_TOKENS,
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return out
