"""AITER's OPUS attention for long prefills on gfx950. Everything shorter stays with Triton."""

import functools
from collections.abc import Sequence

import torch
from vllm.utils.math_utils import round_up
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.cases import Case, attention, batch_case
from dsv4_kernels.dims import HEAD_DIM, PREFILL_REQUEST, ROPE_DIM
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.sparse_mla import Keys, Queries, sparse_mla_triton
from dsv4_kernels.ops.sparse_mla.gather import NO_COMPRESSION, gather, origins_reference
from vllm_dsv4_rocm.backends.interface import Check, Functions
from vllm_dsv4_rocm.compat import vllm_rocm

_MIN_QUERIES = vllm_rocm.opus_min_queries()
_MAX_INDICES = 1 << 23
_MAX_SINK = 1e30
# vLLM's ragged kernels are compiled for each power of two of widths up to this one,
_WIDEST_BLOCK = 1024
# and again for each size that is not a multiple of this.
_SIZE_STEP = 16


def _dense_indices(
    keys: Keys, batch: Batch, run: Run, chunk: slice, num_window_rows: int
) -> torch.Tensor:
    """The gathered rows that each token sees, with -1 for the others."""
    assert run.prefills is not None
    table, ratio = run.prefills.table, keys.compress_ratio or NO_COMPRESSION
    request, first, end, _ = batch.spans[chunk, :, None].unbind(1)
    # A run's requests are neighbours. Padding names request 0, and sees nothing.
    prefill = (request - table[0, PREFILL_REQUEST]).clamp(min=0)
    window_origins, compressed_origins = origins_reference(
        table, batch.window, num_window_rows, ratio
    )
    arange = functools.partial(torch.arange, dtype=torch.int32, device=end.device)
    window = first + arange(batch.window)
    window = torch.where(window < end, window + window_origins[prefill], -1)
    if keys.compressed is None:
        return window
    rows = (
        arange(keys.max_compressed(run)) if keys.topk_indices is None else keys.topk_indices[chunk]
    )
    is_visible = (rows >= 0) & (rows < end // ratio)
    return torch.cat((window, torch.where(is_visible, rows + compressed_origins[prefill], -1)), 1)


def _padded_width(width: int) -> int:
    return max(round_up(width, _SIZE_STEP), _WIDEST_BLOCK)


def _ragged(dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices without their -1, and their indptr. Padded, all sizes share one binary."""
    num_tokens, width = dense.shape
    margins = (0, _padded_width(width) - width, 0, -num_tokens % _SIZE_STEP)
    dense = torch.nn.functional.pad(dense, margins, value=-1)
    indices, indptr = rocm.build_ragged_indices_from_dense(
        dense, dense.new_full((len(dense),), width)
    )
    return indices, indptr[: num_tokens + 1]


def _attend(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor
) -> None:
    rows, num_window_rows = gather(gpu, keys, batch, run)
    chunk_size = max(1, _MAX_INDICES // _padded_width(batch.window + keys.max_compressed(run)))
    # A softmax that includes an infinite sink would give NaN, where the limit is 0.
    sinks = queries.sinks.clamp(max=_MAX_SINK)
    for start in range(run.start, run.stop, chunk_size):
        chunk = slice(start, min(start + chunk_size, run.stop))
        indices, indptr = _ragged(_dense_indices(keys, batch, run, chunk, num_window_rows))
        q, scale = queries.q[chunk], HEAD_DIM**-0.5
        if not vllm_rocm.opus_attention(q, rows, indices, indptr, scale, sinks, out[chunk]):
            raise ImportError("this AITER has no pa_sparse_prefill_opus")
        # A slice that starts at an odd token is misaligned, which would take another binary.
        positions = queries.positions[chunk].clone()
        rocm.rocm_inverse_rope_rows_(out[chunk], positions, queries.cos_sin_cache, ROPE_DIM)


def sparse_mla(gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor) -> None:
    for run in batch.runs:
        if run.prefills is not None and run.prefills.max_query_len >= _MIN_QUERIES:
            _attend(gpu, queries, keys, batch, run, out)
        else:
            sparse_mla_triton(gpu, queries, keys, batch._replace(runs=(run,)), out)


def ops(gpu: Gpu) -> Functions:
    return {"sparse_mla": functools.partial(sparse_mla, gpu)}


def checks(gpu: Gpu, served: Sequence[Case] = ()) -> list[Check]:
    """OPUS is one module for every shape, so `served` is not needed."""
    requests = [(300, 1), (30, 64), (500, _MIN_QUERIES)]
    cases = [
        batch_case(attention.sparse_mla, "C4, a long prefill", requests, 8, 4, 64),
        batch_case(attention.sparse_mla, "C128, a long prefill", requests, 8, 128),
    ]
    return [(case, ops(gpu)[case.op]) for case in cases]
