"""The definition of the indexer's logits, and of its gathered keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from dsv4_kernels import dims, kv_cache, quant
from dsv4_kernels.batch import Prefills
from dsv4_kernels.dims import PREFILL_CONTEXT, PREFILL_REQUEST, PREFILL_SEQ_LEN
from dsv4_kernels.groups import constant
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.tiles.attention import MAX_LOGITS_BLOCK_N

ROW_ALIGNMENT = constant(16)
"""Rows of logits are padded to this. Triton would compile another binary for any other stride."""

_REFERENCE_VALUES = 1 << 26
"""The reference works on this many at a time."""


class GatheredKeys(NamedTuple):
    """The index keys of a run's prefills. Each one's start at its PREFILL_CONTEXT // ratio.

    Rows between and after those are undefined. They let a kernel read whole blocks with no mask.
    """

    codes: torch.Tensor
    """uint8 [rows, 128]: OCP FP8 without 0x80, so fnuz hardware can read it too."""
    scales: torch.Tensor
    """float32 [rows]."""
    prefills: torch.Tensor
    """`Prefills.table`."""
    compress_ratio: int


def padded_width(num_keys: int) -> int:
    return dims.cdiv(max(num_keys, 1), ROW_ALIGNMENT.value) * ROW_ALIGNMENT.value


def gathered_rows(context: int, compress_ratio: int) -> int:
    return context // compress_ratio + MAX_LOGITS_BLOCK_N


def gather_index_keys_reference(keys: PagedCache, prefills: Prefills) -> GatheredKeys:
    table, ratio = prefills.table, keys.compress_ratio
    rows = torch.arange(gathered_rows(prefills.context, ratio), device=table.device)
    origins = table[:, PREFILL_CONTEXT] // ratio
    prefill = (rows[:, None] >= origins).sum(1) - 1
    own_rows = torch.minimum(rows - origins[prefill], table[prefill, PREFILL_SEQ_LEN] // ratio)
    codes, scales = keys.gather_bytes(keys.slots_of(table[prefill, PREFILL_REQUEST], own_rows))
    codes = codes.masked_fill(codes == 0x80, 0)
    return GatheredKeys(codes, scales.view(torch.float32)[:, 0], table, ratio)


def _logits(
    query: IndexQuery,
    spans: torch.Tensor,
    num_keys: int,
    read: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    is_one_request: bool,
) -> torch.Tensor:
    """`read` gives float32 keys [n, rows, 128], for requests [n, 1] and their rows [1, rows]."""
    q = quant.decode_fp8(query.codes)
    rows = torch.arange(padded_width(num_keys), device=q.device)
    out = q.new_empty(len(q), len(rows))
    requests = spans[:, dims.SPAN_REQUEST]
    chunk_size = max(1, _REFERENCE_VALUES // (len(rows) * dims.INDEX_HEAD_DIM))
    for start in range(0, len(q), chunk_size):
        chunk = slice(start, start + chunk_size)
        owners = requests.amax(0, True) if is_one_request else requests[chunk]
        k = read(owners[:, None], rows[None])
        out[chunk] = (query.weights[chunk, None] @ (q[chunk] @ k.mT).relu())[:, 0]
    return out


def index_logits_reference(
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    num_keys: int,
    top_k: int = 0,
    query_len: int = 1,
) -> torch.Tensor:
    """float32 [tokens, at least `num_keys`]: the sum over heads of weight * relu(q . key).

    Columns that a token cannot see are undefined. So is the row of a token that sees at most
    `top_k`, since it selects them all. `query_len` is `Run`'s, and changes no result.
    """

    def read(requests: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return kv_cache.read_rows(keys, keys.slots_of(requests, rows))

    return _logits(query, spans, num_keys, read, is_one_request=False)


def prefill_logits_reference(
    query: IndexQuery, keys: GatheredKeys, spans: torch.Tensor, num_keys: int, top_k: int = 0
) -> torch.Tensor:
    """`index_logits`, for any stretch of the tokens of the prefills whose keys these are."""

    def read(requests: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        prefill = (requests - keys.prefills[0, PREFILL_REQUEST]).clamp(min=0)
        origins = keys.prefills[prefill, PREFILL_CONTEXT] // keys.compress_ratio
        rows = (origins + rows).clamp(max=len(keys.codes) - 1)
        return quant.decode_fp8(keys.codes[rows]) * keys.scales[rows][..., None]

    return _logits(query, spans, num_keys, read, len(keys.prefills) == 1)
