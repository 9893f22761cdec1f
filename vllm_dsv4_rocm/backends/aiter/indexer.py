"""AITER's prefill logits and top-k over the FP8 index cache.

Decode logits stay with Triton, as in vLLM: AITER's kernel reads shuffled pages, and V4's are not.
So do several prefills that share a run, which only short contexts do.
"""

import functools
from collections.abc import Sequence

import torch
from vllm.v1.attention.ops import rocm_aiter_mla_sparse

from dsv4_kernels.cases import Case, batch_case, indexer, tensor_case
from dsv4_kernels.dims import SPAN_END, SPAN_REQUEST
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_logits import index_logits_triton, padded_width
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.top_k import top_k_triton
from vllm_dsv4_rocm.backends.interface import Check, Functions
from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

# Above this many rows, a step is too large to be a decode step.
_MAX_DECODE_ROWS = 512


def index_logits(
    gpu: Gpu,
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    num_keys: int,
    num_prefills: int,
    top_k: int = 0,
) -> torch.Tensor:
    """It ignores `top_k`, since AITER's top-k does not promise to leave short rows unread."""
    if num_prefills != 1:
        return index_logits_triton(gpu, query, keys, spans, num_keys, num_prefills)
    rows = torch.arange(padded_width(num_keys), device=spans.device)
    codes, scales = keys.gather_bytes(keys.slots_of(spans[:, SPAN_REQUEST].amax(0, True), rows))
    dtype, scales = torch.float8_e4m3fn, scales.view(torch.float32)[:, 0]
    if gpu.fp8_dot == "fnuz":
        # Both operands are OCP bytes, read at half their value. Queries hold no 0x80.
        dtype, scales = torch.float8_e4m3fnuz, 4 * scales
        codes.masked_fill_(codes == 0x80, 0)
    ends = spans[:, SPAN_END] // keys.compress_ratio
    return rocm_aiter_mla_sparse.rocm_fp8_mqa_logits(
        query.codes.view(dtype), (codes.view(dtype), scales), query.weights, ends * 0, ends
    )


def top_k(
    gpu: Gpu, logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor, compress_ratio: int
) -> None:
    """Where vLLM's own measurements favour AITER. It has no rule for ties or NaN."""
    (rows, k), width = out.shape, logits.shape[1]
    is_prefill = rows > _MAX_DECODE_ROWS
    supported = rocm_aiter_ops.is_indexer_top_k_supported(
        is_prefill=is_prefill, compress_ratio=compress_ratio, num_rows=rows, max_valid_seq_len=width
    )
    if not supported or rocm_aiter_ops.dsv4_indexer_prefers_native_top_k(
        num_rows=rows, num_columns=width, topk_tokens=k
    ):
        top_k_triton(gpu, logits, spans, out, compress_ratio)
        return
    ends = spans[:, SPAN_END] // compress_ratio
    if is_prefill:
        rocm_aiter_ops.indexer_top_k_prefill(logits, ends * 0, ends, out, k)
    else:
        rocm_aiter_ops.indexer_top_k_decode(logits, 1, ends, out, k)


def ops(gpu: Gpu) -> Functions:
    return {op.__name__: functools.partial(op, gpu) for op in (index_logits, top_k)}


def checks(gpu: Gpu, served: Sequence[Case] = ()) -> list[Check]:
    """The warm-up builds the other variants of these kernels, so `served` is not needed."""
    cases = [batch_case(indexer.index_logits, "prefill", [(1000, 67)], 64)]
    if rocm_aiter_ops.is_indexer_top_k_enabled():
        lengths = [0, 1, 1023, 1024, 1025, 3000]
        cases += [
            tensor_case(indexer.top_k, "decode", lengths, 1024),
            tensor_case(indexer.top_k, "prefill", lengths * 90, 1024),
        ]
    return [(case, ops(gpu)[case.op]) for case in cases]
