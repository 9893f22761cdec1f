"""Score every compressed row that a query may see, straight from the paged index keys."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import cache_layout, checks, quant
from dsv4_kernels.batch import END, REQUEST, SPAN
from dsv4_kernels.cache_layout import INDEX_HEAD, Pages
from dsv4_kernels.device import Target
from dsv4_kernels.index_query import IndexQuery

RATIO = tl.constexpr(4)
"""Tokens for each index key."""
ROW_STEP = tl.constexpr(16)
"""Rows of logits are padded to this, so that every width shares one compiled kernel."""

_REFERENCE_VALUES = 1 << 26
_PROGRAMS_PER_UNIT = 4


def padded_width(width: int) -> int:
    return triton.cdiv(max(width, 1), ROW_STEP.value) * ROW_STEP.value


def index_logits_reference(
    query: IndexQuery, keys: Pages, spans: torch.Tensor, width: int, shared: bool
) -> torch.Tensor:
    """float32 [tokens, at least `width`]: the sum over heads of weight * relu(q . key).

    Columns that a token cannot see are undefined. `shared` promises a single request.
    """
    q = quant.decode_fp8(query.codes)
    rows = torch.arange(padded_width(width), device=q.device)
    out = q.new_empty(len(q), len(rows))
    step = max(1, _REFERENCE_VALUES // (len(rows) * INDEX_HEAD.value))
    for start in range(0, len(q), step):
        some = slice(start, start + step)
        requests = spans[:, REQUEST.value].amax(0, True) if shared else spans[some, REQUEST.value]
        k = cache_layout.read_rows(keys, keys.slots_of(requests[:, None], rows[None]))
        out[some] = (query.weights[some, None] @ (q[some] @ k.mT).relu())[:, 0]
    return out


@triton.jit
def _operand(codes, DOT: tl.constexpr, CASTS: tl.constexpr):
    if DOT == "ocp":
        values = codes.to(tl.float8e4nv, bitcast=True)
    elif DOT == "fnuz":
        values = codes.to(tl.float8e4b8, bitcast=True)
    else:
        values = quant.widen_fp8_half(codes, CASTS)
    return values


@triton.jit
def _load_keys(row_ptrs, DOT: tl.constexpr):
    if DOT == "fnuz":
        # OCP's -0 is fnuz's NaN. Four bytes at a time, keep a sign only where a size carries.
        word_ptrs = tl.multiple_of(row_ptrs.to(tl.pointer_type(tl.int32)), 16)
        words = tl.load(word_ptrs[:, None] + tl.arange(0, INDEX_HEAD // 4))
        words &= ((words & 0x7F7F7F7F) + 0x7F7F7F7F) | 0x7F7F7F7F
        bytes_ = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
        codes = tl.reshape(bytes_.to(tl.uint8), (words.shape[0], INDEX_HEAD))
    else:
        codes = tl.load(row_ptrs[:, None] + tl.arange(0, INDEX_HEAD))
    return codes


@triton.jit(
    do_not_specialize=["tokens", "table_stride"],
    do_not_specialize_on_alignment=["table_ptr", "weights_ptr"],
)
def _logits_kernel(
    q_ptr, weights_ptr, cache_ptr, cache_stride, table_ptr, table_stride, spans_ptr,
    out_ptr, out_stride, tokens, heads,
    ROWS: tl.constexpr, DOT: tl.constexpr, CASTS: tl.constexpr, HEADS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * QUERIES
    token = first + tl.arange(0, QUERIES)
    seen = tl.load(spans_ptr + token * SPAN + END, token < tokens, 0) // RATIO
    request = tl.max(tl.load(spans_ptr + token * SPAN + REQUEST, token < tokens, 0))
    table_ptr += request.to(tl.int64) * table_stride
    # The grid cannot follow the context inside a graph, so the shares do.
    most = tl.minimum(tl.max(seen), out_stride)
    share = tl.cdiv(tl.cdiv(most, KEYS), tl.num_programs(1)) * KEYS
    start = tl.program_id(1) * share
    if start >= most:
        return

    lane = tl.arange(0, QUERIES * HEADS)
    used = (first + lane // HEADS < tokens) & (lane % HEADS < heads)
    row = (first + lane // HEADS) * heads + lane % HEADS
    channel = tl.arange(0, INDEX_HEAD)
    q = tl.load(q_ptr + row[None, :] * INDEX_HEAD + channel[:, None], used[None, :], 0)
    q = _operand(q, DOT, CASTS)
    weights = tl.load(weights_ptr + row, used, 0.0)
    if DOT == "fnuz":
        weights *= 4.0  # Both operands are OCP bytes, read at half their value.
    for done in tl.range(start, tl.minimum(start + share, most), KEYS, num_stages=STAGES):
        key = done + tl.arange(0, KEYS)
        live = key < most
        # Whole pages are read unmasked: a stale key spoils only its own column.
        page = done if ROWS % KEYS == 0 else tl.minimum(key, most - 1)
        page_ptrs = cache_layout.page_of(cache_ptr, cache_stride, table_ptr, page, ROWS)
        row_in_page = tl.arange(0, KEYS) % ROWS if KEYS % ROWS == 0 else key % ROWS
        k = _load_keys(page_ptrs + row_in_page * INDEX_HEAD, DOT)
        scale_ptrs = (page_ptrs + ROWS * INDEX_HEAD).to(tl.pointer_type(tl.float32))
        scale = tl.load(scale_ptrs + row_in_page)
        scores = tl.maximum(tl.dot(_operand(k, DOT, CASTS), q), 0.0) * weights[None, :]
        logits = tl.sum(tl.reshape(scores, (KEYS, QUERIES, HEADS)), 2) * scale[:, None]
        inside = live[:, None] & (token < tokens)[None, :]
        tl.store(out_ptr + token[None, :] * out_stride + key[:, None], logits, inside)


def index_logits(
    query: IndexQuery, keys: Pages, spans: torch.Tensor, width: int, shared: bool, *, target: Target
) -> torch.Tensor:
    checks.shaped("the keys", keys.data, torch.uint8, None, None, cache_layout.INDEX_ROW_BYTES)
    checks.dense(codes=query.codes, weights=query.weights, spans=spans)
    tokens, heads = query.weights.shape
    out = query.weights.new_empty(tokens, padded_width(width))
    tile = target.tile("prefill_logits" if shared else "decode_logits", tokens)
    blocks = triton.cdiv(tokens, tile["QUERIES"])
    splits = triton.cdiv(_PROGRAMS_PER_UNIT * target.compute_units, max(blocks, 1))
    _logits_kernel[blocks, min(splits, triton.cdiv(out.shape[1], tile["KEYS"]))](
        *query, keys.data, keys.data.stride(0), keys.table, keys.table.stride(0), spans,
        out, out.stride(0), tokens, heads, keys.rows, target.fp8_dot, target.fp8_casts,
        max(16, triton.next_power_of_2(heads)), **tile,
    )  # fmt: skip
    return out
