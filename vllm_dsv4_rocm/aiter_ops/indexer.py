"""AITER's prefill logits and top-k over the FP8 index cache.

Decode logits stay with Triton, as in vLLM: AITER's kernel reads shuffled pages, and V4's are not.
"""

import functools
from collections.abc import Sequence

import torch
from vllm._aiter_ops import rocm_aiter_ops
from vllm.v1.attention.ops import rocm_aiter_mla_sparse

from dsv4_kernels.batch import END, REQUEST
from dsv4_kernels.cache_layout import Pages, parts
from dsv4_kernels.cases import Case, attention, plain, staged
from dsv4_kernels.device import Target
from dsv4_kernels.index_logits import RATIO, padded_width
from dsv4_kernels.index_query import IndexQuery
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm.runtime import Functions
from vllm_dsv4_rocm.self_check import Check

# Above this many rows, a step is too large to be a decode step.
_DECODE_ROWS = 512


def index_logits(
    query: IndexQuery, keys: Pages, spans: torch.Tensor, width: int, shared: bool, *, target: Target
) -> torch.Tensor:
    if not shared:
        return OPS["index_logits"].triton(query, keys, spans, width, shared, target=target)
    rows = torch.arange(padded_width(width), device=spans.device)
    slots = keys.slots_of(spans[:, REQUEST.value].amax(0, True), rows)
    codes, scales = (part[slots // keys.rows, slots % keys.rows] for part in parts(keys.data))
    dtype, scales = torch.float8_e4m3fn, scales.view(torch.float32)[:, 0]
    if target.fp8_dot == "fnuz":
        # Both operands are OCP bytes, read at half their value. Queries hold no 0x80.
        dtype, scales = torch.float8_e4m3fnuz, 4 * scales
        codes.masked_fill_(codes == 0x80, 0)
    ends = spans[:, END.value] // RATIO.value
    return rocm_aiter_mla_sparse.rocm_fp8_mqa_logits(
        query.codes.view(dtype), (codes.view(dtype), scales), query.weights, ends * 0, ends
    )


def top_k(logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor, *, target: Target) -> None:
    """Where vLLM's own measurements favour AITER. It has no rule for ties or NaN."""
    (rows, k), width = out.shape, logits.shape[1]
    prefill = rows > _DECODE_ROWS
    supported = rocm_aiter_ops.is_indexer_top_k_supported(
        is_prefill=prefill, compress_ratio=RATIO.value, num_rows=rows, max_valid_seq_len=width
    )
    if not supported or rocm_aiter_ops.dsv4_indexer_prefers_native_top_k(
        num_rows=rows, num_columns=width, topk_tokens=k
    ):
        OPS["top_k"].triton(logits, spans, out, target=target)
        return
    ends = spans[:, END.value] // RATIO.value
    if prefill:
        rocm_aiter_ops.indexer_top_k_prefill(logits, ends * 0, ends, out, k)
    else:
        rocm_aiter_ops.indexer_top_k_decode(logits, 1, ends, out, k)


def ops(target: Target) -> Functions:
    return {op.__name__: functools.partial(op, target=target) for op in (index_logits, top_k)}


def checks(target: Target, served: Sequence[Case] = ()) -> list[Check]:
    """The warm-up builds the other variants of these kernels, so `served` is not needed."""
    cases = [staged(attention.index_logits, "prefill", [(1000, 67)], 64)]
    if rocm_aiter_ops.is_indexer_top_k_enabled():
        lengths = [0, 1, 1023, 1024, 1025, 3000]
        cases += [
            plain(attention.top_k, "decode", lengths, 1024),
            plain(attention.top_k, "prefill", lengths * 90, 1024),
        ]
    return [(case, ops(target)[case.op]) for case in cases]
