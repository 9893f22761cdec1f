"""V4.1's candidates: one indexer keeps its best blocks of rows, and later ones score only those.

    the first     index logits ──► block_maxima ──► top_k ──► blocks
    later ones    candidate_logits ──► top_k ──► candidate_rows

A token's candidate columns are its blocks' rows, one block after another. If it sees no more blocks
than it may keep, they are its rows themselves, and its blocks are not read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, quant, tiles
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_logits import padded_width, scoring
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.tl_dims import SPAN_END, SPAN_REQUEST, SPAN_SIZE

_MAXIMA_LOGITS, _MAXIMA_PROGRAMS_PER_CU = 4096, 4  # Untuned.
_REFERENCE_VALUES = 1 << 26
"""The reference works on this many at a time."""


class Candidates(NamedTuple):
    blocks: torch.Tensor
    """int32 [tokens, blocks kept], in any order."""
    block_size: int
    """The rows in a block: a power of two."""

    @property
    def num_rows(self) -> int:
        return self.blocks.shape[1] * self.block_size


def block_maxima_reference(
    logits: torch.Tensor, spans: torch.Tensor, compress_ratio: int, block_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's largest logit, and spans that end at each token's number of blocks.

    The block of the newest row gets infinity, so that it is always kept. Later ones are undefined.
    """
    num_blocks = (spans[:, dims.SPAN_END, None] // compress_ratio + block_size - 1) // block_size
    width = padded_width(cdiv(logits.shape[1], block_size))
    known = torch.where(logits.isnan(), -torch.inf, logits)
    known = torch.nn.functional.pad(known, (0, width * block_size - logits.shape[1]))
    maxima = known.unflatten(1, (width, block_size)).amax(2)
    is_newest = torch.arange(width, device=spans.device) == num_blocks - 1
    is_end = torch.arange(dims.SPAN_SIZE, device=spans.device) == dims.SPAN_END
    return maxima.masked_fill(is_newest, torch.inf), num_blocks * is_end


def _rows_of(columns: torch.Tensor, candidates: Candidates, visible: torch.Tensor) -> torch.Tensor:
    """-1 for a column that is negative, or that stands for no visible row."""
    (blocks, size), inside = candidates, (columns >= 0) & (columns < candidates.num_rows)
    place = (columns * inside // size).long().expand(len(blocks), -1)
    rows = blocks.gather(1, place) * size + columns % size
    rows = torch.where(visible > candidates.num_rows, rows, columns)
    return torch.where(inside & (rows >= 0) & (rows < visible), rows, -1)


def candidate_logits_reference(
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    candidates: Candidates,
    top_k: int = 0,
) -> torch.Tensor:
    """`index_logits` of each token's candidate columns. A row that it cannot see is minus infinity.

    As there, columns past the number of its visible rows are undefined.
    """
    columns = torch.arange(padded_width(candidates.num_rows), device=spans.device)[None]
    rows = _rows_of(columns, candidates, spans[:, dims.SPAN_END, None] // keys.compress_ratio)
    q = quant.decode_fp8(query.codes)
    out = q.new_empty(rows.shape)
    chunk_size = max(1, _REFERENCE_VALUES // (rows.shape[1] * dims.INDEX_HEAD_DIM))
    for start in range(0, len(q), chunk_size):
        chunk = slice(start, start + chunk_size)
        slots = keys.slots_of(spans[chunk, dims.SPAN_REQUEST, None], rows[chunk])
        scores = q[chunk] @ kv_cache.read_rows(keys, slots).mT
        out[chunk] = (query.weights[chunk, None] @ scores.relu())[:, 0]
    return out.masked_fill(rows < 0, -torch.inf)


def candidate_rows_reference(
    picks: torch.Tensor, spans: torch.Tensor, candidates: Candidates, compress_ratio: int
) -> None:
    """Turn int32 `picks` [tokens, k] from candidate columns into request-local rows, or -1."""
    picks.copy_(_rows_of(picks, candidates, spans[:, dims.SPAN_END, None] // compress_ratio))


@triton.jit
def _maxima_kernel(
    logits,
    spans_ptr,
    out,
    block_spans_ptr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """logits [tokens, rows] to out [tokens, blocks]. Grid: (tokens, splits), which take turns."""
    token = tl.program_id(0).to(tl.int64)
    visible = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END) // RATIO
    num_blocks = tl.minimum(tl.cdiv(tl.minimum(visible, logits.stride), SIZE), out.stride)
    if tl.program_id(1) == 0:
        field = tl.arange(0, SPAN_SIZE)
        tl.store(block_spans_ptr + token * SPAN_SIZE + field, (field == SPAN_END) * num_blocks)
    for start in range(tl.program_id(1) * BLOCK, num_blocks, tl.num_programs(1) * BLOCK):
        block = start + tl.arange(0, BLOCK)
        row = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        # Every block but the newest is whole.
        is_whole = block[:, None] < num_blocks - 1
        x = tl.load(logits.ptr + token * logits.stride + row, is_whole, float("inf"))
        maxima = tl.max(tl.where(x == x, x, -float("inf")), 1)
        tl.store(out.ptr + token * out.stride + block, maxima, block < num_blocks)


class _Candidates(NamedTuple):
    blocks_ptr: torch.Tensor
    COUNT: tl.constexpr
    SIZE: tl.constexpr
    RATIO: tl.constexpr


@triton.jit
def _rows(column, candidates, token, visible):
    """`_rows_of`, for one token."""
    inside = (column >= 0) & (column < candidates.COUNT * candidates.SIZE)
    is_chosen = visible > candidates.COUNT * candidates.SIZE
    block_ptrs = candidates.blocks_ptr + token * candidates.COUNT + column // candidates.SIZE
    first = tl.load(block_ptrs, inside & is_chosen, 0) * candidates.SIZE
    row = tl.where(is_chosen, first + column % candidates.SIZE, column)
    return tl.where(inside & (row >= 0) & (row < visible), row, -1)


@triton.jit(
    do_not_specialize=["block_table_stride", "top_k"],
    do_not_specialize_on_alignment=["block_table_ptr", "weights_ptr"],
)
def _candidate_logits_kernel(
    q_ptr,
    weights_ptr,
    num_heads,
    keys,
    block_table_ptr,
    block_table_stride,
    spans_ptr,
    candidates,
    out,
    top_k,
    tile,
):
    """q [tokens, heads, 128] to out [tokens, columns]. Grid: (tokens, splits of the columns)."""
    token = tl.program_id(0).to(tl.int64)
    visible = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END) // candidates.RATIO
    num_columns = tl.where(visible > top_k, tl.minimum(visible, out.stride), 0)
    split_size = tl.cdiv(tl.cdiv(num_columns, tile.BLOCK_N), tl.num_programs(1)) * tile.BLOCK_N
    start = tl.program_id(1) * split_size
    stop = tl.minimum(start + split_size, num_columns)
    if start >= stop:
        return
    q, weights = scoring.load_queries(q_ptr, weights_ptr, token, token + 1, num_heads, tile)[0]
    request = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_REQUEST).to(tl.int64)
    table_ptr = block_table_ptr + request * block_table_stride
    for block_start in tl.range(start, stop, tile.BLOCK_N, num_stages=tile.NUM_STAGES):
        column = block_start + tl.arange(0, tile.BLOCK_N)
        row = _rows(column, candidates, token, visible)
        # Masks are costly, so a spare lane reads the first row.
        read = tl.maximum(row, 0)
        page_ptrs = kv_cache.page_of(keys, table_ptr, read)
        row_ptrs, scale_ptrs = kv_cache.index_key_ptrs(keys, page_ptrs, read % keys.PAGE_SIZE)
        k = scoring.load_keys(row_ptrs, tile, True, keys.TILED)
        logits = tl.sum(tl.maximum(tl.dot(k, q), 0.0) * weights[None, :], 1) * tl.load(scale_ptrs)
        logits = tl.where(row >= 0, logits, -float("inf"))
        tl.store(out.ptr + token * out.stride + column, logits, column < stop)


@triton.jit(do_not_specialize_on_alignment=["picks_ptr"])
def _candidate_rows_kernel(picks_ptr, spans_ptr, candidates, K: tl.constexpr, BLOCK: tl.constexpr):
    """picks [tokens, K], in place. Grid: (tokens,)."""
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    visible = tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END) // candidates.RATIO
    column = tl.load(picks_ptr + token * K + place, place < K, -1)
    tl.store(picks_ptr + token * K + place, _rows(column, candidates, token, visible), place < K)


def _grouped(candidates: Candidates, num_tokens: int, compress_ratio: int) -> _Candidates:
    checks.shaped("the blocks", candidates.blocks, torch.int32, num_tokens, None)
    checks.contiguous(blocks=candidates.blocks)
    sizes = candidates.blocks.shape[1], candidates.block_size, compress_ratio
    return _Candidates(candidates.blocks, *map(constant, sizes))


def _num_splits(gpu: Gpu, programs_per_cu: int, num_tokens: int, most: int) -> int:
    return max(1, min(most, programs_per_cu * gpu.compute_units // max(num_tokens, 1)))


def block_maxima_triton(
    gpu: Gpu, logits: torch.Tensor, spans: torch.Tensor, compress_ratio: int, block_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 logits [tokens, padded rows], whose rows may be strided, as AITER's. One launch."""
    checks.shaped("logits", logits, torch.float32, len(spans), None)
    checks.contiguous_rows(logits=logits)
    checks.contiguous(spans=spans)
    num_tokens, width = logits.shape
    out = logits.new_empty(num_tokens, padded_width(cdiv(width, block_size)))
    block_spans, most = torch.empty_like(spans), cdiv(width, _MAXIMA_LOGITS)
    _maxima_kernel[num_tokens, _num_splits(gpu, _MAXIMA_PROGRAMS_PER_CU, num_tokens, most)](
        logits=scoring.Logits(logits, logits.stride(0)),
        spans_ptr=spans,
        out=scoring.Logits(out, out.shape[1]),
        block_spans_ptr=block_spans,
        RATIO=compress_ratio,
        SIZE=block_size,
        BLOCK=max(1, _MAXIMA_LOGITS // block_size),
    )
    return out, block_spans


def candidate_logits_triton(
    gpu: Gpu,
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    candidates: Candidates,
    top_k: int = 0,
) -> torch.Tensor:
    """float32 [tokens, padded columns]. One launch, straight from the pages."""
    checks.shaped("the keys", keys.data, torch.uint8, None, None, dims.INDEX_ROW_BYTES)
    checks.contiguous(codes=query.codes, weights=query.weights, spans=spans)
    keys.check_layout()
    num_tokens, num_heads = query.weights.shape
    out = query.weights.new_empty(num_tokens, padded_width(candidates.num_rows))
    tile = tiles.pick(gpu.tiles.candidate_logits, num_tokens)
    most = cdiv(out.shape[1], tile.block_n)
    _candidate_logits_kernel[num_tokens, _num_splits(gpu, tile.programs_per_cu, num_tokens, most)](
        q_ptr=query.codes,
        weights_ptr=query.weights,
        num_heads=num_heads,
        keys=keys.pages,
        block_table_ptr=keys.block_table,
        block_table_stride=keys.block_table.stride(0),
        spans_ptr=spans,
        candidates=_grouped(candidates, num_tokens, keys.compress_ratio),
        out=scoring.Logits(out, out.shape[1]),
        top_k=top_k,
        tile=scoring.fitted(gpu, tile, 1, num_heads),
        num_stages=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return out


def candidate_rows_triton(
    gpu: Gpu, picks: torch.Tensor, spans: torch.Tensor, candidates: Candidates, compress_ratio: int
) -> None:
    """Contiguous picks. One launch."""
    checks.contiguous(picks=picks, spans=spans)
    num_tokens, k = picks.shape
    grouped = _grouped(candidates, num_tokens, compress_ratio)
    _candidate_rows_kernel[(num_tokens,)](picks, spans, grouped, K=k, BLOCK=dims.next_power_of_2(k))
