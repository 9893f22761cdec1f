"""Score every compressed row that a query may see, straight from the paged index keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, quant, tiles
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.groups import constants
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.tl_dims import INDEX_HEAD_DIM, SPAN_END, SPAN_REQUEST, SPAN_SIZE

ROW_ALIGNMENT = tl.constexpr(16)
"""Rows of logits are padded to this. Triton would compile another binary for any other stride."""

_REFERENCE_VALUES = 1 << 26
"""The reference works on this many at a time."""


class _Constants(NamedTuple):
    """The tile's sizes, and what the GPU can do with FP8."""

    BLOCK_M: tl.constexpr
    BLOCK_H: tl.constexpr
    BLOCK_N: tl.constexpr
    NUM_STAGES: tl.constexpr
    FP8_DOT: tl.constexpr
    FP8_CASTS: tl.constexpr


def padded_width(num_keys: int) -> int:
    return cdiv(max(num_keys, 1), ROW_ALIGNMENT.value) * ROW_ALIGNMENT.value


def index_logits_reference(
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    num_keys: int,
    num_prefills: int,
    top_k: int = 0,
) -> torch.Tensor:
    """float32 [tokens, at least `num_keys`]: the sum over heads of weight * relu(q . key).

    Columns that a token cannot see are undefined. So is the row of a token that sees at most
    `top_k`, since it selects them all. Unless `num_prefills` is 0, the tokens are those of that
    many requests, in order, so that neighbours can share each key.
    """
    q = quant.decode_fp8(query.codes)
    rows = torch.arange(padded_width(num_keys), device=q.device)
    out = q.new_empty(len(q), len(rows))
    requests = spans[:, dims.SPAN_REQUEST]
    chunk_size = max(1, _REFERENCE_VALUES // (len(rows) * dims.INDEX_HEAD_DIM))
    for start in range(0, len(q), chunk_size):
        chunk = slice(start, start + chunk_size)
        owners = requests.amax(0, True) if num_prefills == 1 else requests[chunk]
        k = kv_cache.read_rows(keys, keys.slots_of(owners[:, None], rows[None]))
        out[chunk] = (query.weights[chunk, None] @ (q[chunk] @ k.mT).relu())[:, 0]
    return out


@triton.jit
def _dot_operand(codes, FP8_DOT: tl.constexpr, FP8_CASTS: tl.constexpr):
    """OCP bytes in a type that the matrix unit multiplies. As fnuz they have half their value."""
    if FP8_DOT == "ocp":
        values = codes.to(tl.float8e4nv, bitcast=True)
    elif FP8_DOT == "fnuz":
        values = codes.to(tl.float8e4b8, bitcast=True)
    else:
        values = quant.fp8_to_fp16(codes, FP8_CASTS)
    return values


@triton.jit
def _load_keys(row_ptrs, FP8_DOT: tl.constexpr, FP8_CASTS: tl.constexpr):
    """[keys, 128], as `_dot_operand` gives them."""
    if FP8_DOT == "fnuz":
        keys = quant.words_as_fnuz(quant.load_words(row_ptrs[:, None], INDEX_HEAD_DIM))
    elif FP8_CASTS or FP8_DOT == "ocp":
        codes = tl.load(row_ptrs[:, None] + tl.arange(0, INDEX_HEAD_DIM))
        keys = _dot_operand(codes, FP8_DOT, FP8_CASTS)
    else:
        # Through words, so that the keys are widened once, and not again by every wave.
        codes = quant.words_as_bytes(quant.load_words(row_ptrs[:, None], INDEX_HEAD_DIM))
        keys = _dot_operand(codes, FP8_DOT, FP8_CASTS)
    return keys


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
    out_ptr,
    out_stride,
    num_tokens,
    num_heads,
    top_k,
    tile,
    RATIO: tl.constexpr,
):
    """q [tokens, heads, 128] to out [tokens, keys]. Grid: (blocks of tokens, splits of the keys).

    Each step is one GEMM of BLOCK_N keys by every head of BLOCK_M tokens, and then a weighted sum
    over the heads. A block of tokens that spans several requests makes a pass for each.
    """
    BLOCK_M: tl.constexpr = tile.BLOCK_M
    BLOCK_H: tl.constexpr = tile.BLOCK_H
    BLOCK_N: tl.constexpr = tile.BLOCK_N
    PAGE_SIZE: tl.constexpr = keys.PAGE_SIZE
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M
    token = first_token + tl.arange(0, BLOCK_M)
    ends = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END, token < num_tokens, 0)
    requests = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_REQUEST, token < num_tokens, 0)
    visible = tl.minimum(ends // RATIO, out_stride)
    visible = tl.where(visible > top_k, visible, 0)
    if tl.program_id(1) * BLOCK_N >= tl.max(visible):
        return

    lane = tl.arange(0, BLOCK_M * BLOCK_H)
    q_mask = (first_token + lane // BLOCK_H < num_tokens) & (lane % BLOCK_H < num_heads)
    row = (first_token + lane // BLOCK_H) * num_heads + lane % BLOCK_H
    channel = tl.arange(0, INDEX_HEAD_DIM)
    q = tl.load(q_ptr + row[None, :] * INDEX_HEAD_DIM + channel[:, None], q_mask[None, :], 0)
    q = _dot_operand(q, tile.FP8_DOT, tile.FP8_CASTS)
    weights = tl.load(weights_ptr + row, q_mask, 0.0)
    if tile.FP8_DOT == "fnuz":
        weights *= 4.0  # Both operands are read at half their value.
    last_request = tl.max(tl.where(visible > 0, requests, 0))
    first_request = tl.min(tl.where(visible > 0, requests, last_request))
    for later in range(1 if BLOCK_M == 1 else last_request - first_request + 1):
        is_own = (requests == first_request + later) & (visible > 0)
        table_ptr = block_table_ptr + (first_request + later).to(tl.int64) * block_table_stride
        # A graph fixes the grid, so the size of a split is worked out here, from the real length.
        num_keys = tl.max(tl.where(is_own, visible, 0))
        split_size = tl.cdiv(tl.cdiv(num_keys, BLOCK_N), tl.num_programs(1)) * BLOCK_N
        start = tl.program_id(1) * split_size
        stop = tl.minimum(start + split_size, num_keys)
        for block_start in tl.range(start, stop, BLOCK_N, num_stages=tile.NUM_STAGES):
            key = block_start + tl.arange(0, BLOCK_N)
            key_mask = key < num_keys
            # Whole pages are read unmasked: a stale key spoils only its own column.
            lookup = block_start if PAGE_SIZE % BLOCK_N == 0 else tl.minimum(key, num_keys - 1)
            page_ptrs = kv_cache.page_of(keys, table_ptr, lookup)
            i = tl.arange(0, BLOCK_N) % PAGE_SIZE if BLOCK_N % PAGE_SIZE == 0 else key % PAGE_SIZE
            k = _load_keys(page_ptrs + i * INDEX_HEAD_DIM, tile.FP8_DOT, tile.FP8_CASTS)
            scale_ptrs = (page_ptrs + PAGE_SIZE * INDEX_HEAD_DIM).to(tl.pointer_type(tl.float32))
            scale = tl.load(scale_ptrs + i)
            scores = tl.maximum(tl.dot(k, q), 0.0) * weights[None, :]
            logits = tl.sum(tl.reshape(scores, (BLOCK_N, BLOCK_M, BLOCK_H)), 2) * scale[:, None]
            out_mask = key_mask[:, None] & is_own[None, :]
            tl.store(out_ptr + token[None, :] * out_stride + key[:, None], logits, out_mask)


def index_logits_triton(
    gpu: Gpu,
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    num_keys: int,
    num_prefills: int,
    top_k: int = 0,
) -> torch.Tensor:
    """float32 [tokens, padded keys]. At most one launch, whose keys are split to fill the GPU."""
    checks.shaped("the keys", keys.data, torch.uint8, None, None, dims.INDEX_ROW_BYTES)
    checks.contiguous(codes=query.codes, weights=query.weights, spans=spans)
    keys.check_layout()
    num_tokens, num_heads = query.weights.shape
    out = query.weights.new_empty(num_tokens, padded_width(num_keys))
    if num_keys <= top_k:
        return out
    table = gpu.tiles.prefill_logits if num_prefills else gpu.tiles.decode_logits
    tile = tiles.pick(table, num_tokens)
    num_blocks = cdiv(num_tokens, tile.block_m)
    num_splits = cdiv(tile.programs_per_cu * gpu.compute_units, max(num_blocks, 1))
    _logits_kernel[num_blocks, min(num_splits, cdiv(out.shape[1], tile.block_n))](
        q_ptr=query.codes,
        weights_ptr=query.weights,
        keys=keys.pages,
        block_table_ptr=keys.block_table,
        block_table_stride=keys.block_table.stride(0),
        spans_ptr=spans,
        out_ptr=out,
        out_stride=out.stride(0),
        num_tokens=num_tokens,
        num_heads=num_heads,
        top_k=top_k,
        tile=constants(
            _Constants,
            BLOCK_M=tile.block_m,
            BLOCK_H=max(16, dims.next_power_of_2(num_heads)),
            BLOCK_N=tile.block_n,
            NUM_STAGES=tile.num_stages,
            FP8_DOT=gpu.fp8_dot,
            FP8_CASTS=gpu.fp8_casts,
        ),
        RATIO=keys.compress_ratio,
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return out
