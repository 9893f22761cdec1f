"""A short step's `kv_insert`, `compress` for both caches and `index_query`, in one launch.

None of them reads what another writes, so each takes a stretch of the programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops import compress, index_query, kv_insert
from dsv4_kernels.ops.compress import CompressorWeights
from dsv4_kernels.ops.index_query import IndexQuery


class Insertion(NamedTuple):
    q: torch.Tensor
    kv: torch.Tensor
    cache: PagedCache
    eps: float | None


class Compression(NamedTuple):
    kv_score: torch.Tensor
    weights: CompressorWeights
    state: PagedCache
    cache: PagedCache


class Indexing(NamedTuple):
    keys: Compression
    q: torch.Tensor
    weights: torch.Tensor


def write_caches_reference(
    window: Insertion,
    rows: Compression,
    indexer: Indexing | None,
    spans: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
) -> IndexQuery | None:
    q, kv, cache, eps = window
    kv_insert.kv_insert_reference(q, kv, positions, cos_sin_cache, cache, eps)
    for kv_score, weights, state, cache in (rows,) if indexer is None else (rows, indexer.keys):
        compress.compress_reference(kv_score, weights, spans, cos_sin_cache, state, cache)
    if indexer is None:
        return None
    return index_query.index_query_reference(indexer.q, indexer.weights, positions, cos_sin_cache)


@triton.jit(
    do_not_specialize=[
        *("rows_end", "keys_end", "query_end"),
        *("num_window_slots", "rows_table_stride", "keys_table_stride"),
    ],
    do_not_specialize_on_alignment=[
        *("positions_ptr", "window_slots_ptr"),
        *("rows_table_ptr", "rows_state_slots_ptr", "rows_slots_ptr"),
        *("keys_table_ptr", "keys_state_slots_ptr", "keys_slots_ptr"),
    ],
)
def _write_kernel(
    rows,
    keys,
    query,
    window,
    rows_end,
    keys_end,
    query_end,
    spans_ptr,
    positions_ptr,
    cos_sin_ptr,
    window_slots_ptr,
    num_window_slots,
    rows_table_ptr,
    rows_table_stride,
    rows_state_slots_ptr,
    rows_slots_ptr,
    keys_table_ptr,
    keys_table_stride,
    keys_state_slots_ptr,
    keys_slots_ptr,
):
    """Grid: (the programs of the four jobs,). The compressors take longest, and so start first."""
    program = tl.program_id(0)
    if program < rows_end:
        tables = rows_table_ptr, rows_table_stride, rows_state_slots_ptr, rows_slots_ptr
        compress.compress_token(rows, program, spans_ptr, cos_sin_ptr, tables)
    elif program >= query_end:
        program -= query_end
        kv_insert.insert(
            window, program, positions_ptr, cos_sin_ptr, window_slots_ptr, num_window_slots
        )
    elif keys_table_ptr is not None:  # Triton 3.6 cannot compare a group that holds None.
        if program < keys_end:
            of_keys = keys_table_ptr, keys_table_stride, keys_state_slots_ptr, keys_slots_ptr
            compress.compress_token(keys, program - rows_end, spans_ptr, cos_sin_ptr, of_keys)
        else:
            index_query.quantize(query, program - keys_end, positions_ptr, cos_sin_ptr)


def write_caches_triton(
    gpu: Gpu,
    window: Insertion,
    rows: Compression,
    indexer: Indexing | None,
    spans: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
) -> IndexQuery | None:
    """Each part has the layout that its own op asks for."""

    def job_of(each: Compression) -> tuple[compress.CompressJob, int]:
        return compress.compress_job(gpu, *each[:2], spans, each.state, each.cache)

    checks.contiguous(cos_sin_cache=cos_sin_cache)
    q, kv, cache, eps = window
    window_job, window_programs = kv_insert.insert_job(gpu, q, kv, positions, cache, eps)
    rows_job, rows_end = job_of(rows)
    keys_job, keys_programs = job_of(indexer.keys) if indexer else (None, 0)
    query_job, query_programs = index_query.query_job(gpu, *indexer[1:]) if indexer else (None, 0)
    query_end = rows_end + keys_programs + query_programs
    keys_tables = dict.fromkeys(compress.step_tables(rows.state, rows.cache, "keys_"))
    if indexer:
        keys_tables = compress.step_tables(indexer.keys.state, indexer.keys.cache, "keys_")
    _write_kernel[(query_end + window_programs,)](
        rows=rows_job,
        keys=keys_job,
        query=query_job,
        window=window_job,
        rows_end=rows_end,
        keys_end=rows_end + keys_programs,
        query_end=query_end,
        spans_ptr=spans,
        positions_ptr=positions,
        cos_sin_ptr=cos_sin_cache,
        window_slots_ptr=cache.slot_mapping,
        num_window_slots=len(cache.slot_mapping),
        **compress.step_tables(rows.state, rows.cache, "rows_"),
        **keys_tables,
    )
    return query_job.out if query_job else None
