"""AITER's prefill logits and top-k over the FP8 index cache.

Decode logits stay with Triton, as in vLLM: AITER's kernel reads shuffled pages, and V4's are not.
So do several prefills that share a run, which only short contexts do.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.attention.ops import rocm_aiter_mla_sparse

from dsv4_kernels.cases import Case, Rng, batch_case, indexer, tensor_case
from dsv4_kernels.dims import SPAN_END
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_logits import (
    GatheredKeys,
    index_logits_triton,
    padded_width,
    prefill_logits_triton,
)
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.top_k import top_k_triton
from dsv4_kernels.released import FLASH, INDEX_RATIO
from vllm_dsv4_rocm.backends.interface import Check, Functions
from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

# Above this many rows, a step is too large to be a decode step.
_MAX_DECODE_ROWS = 512
# On gfx942, AITER builds another logits kernel from 2**19 logits, another from 2**21, and a last
# from 2,048 rows of 8,192 keys. These reach each of them, where a short prefill has the first.
_MANY_KEYS, _MANY_ROWS = 8200, (130, 301, 2050)
_CHECKED_TOKENS = 18


def index_logits(
    gpu: Gpu,
    query: IndexQuery,
    keys: PagedCache,
    spans: torch.Tensor,
    num_keys: int,
    top_k: int = 0,
    query_len: int = 1,
) -> torch.Tensor:
    """It ignores `top_k`, since AITER's top-k does not promise to leave short rows unread."""
    return index_logits_triton(gpu, query, keys, spans, num_keys, 0, query_len)


def prefill_logits(
    gpu: Gpu,
    query: IndexQuery,
    keys: GatheredKeys,
    spans: torch.Tensor,
    num_keys: int,
    top_k: int = 0,
) -> torch.Tensor:
    """It too ignores `top_k`."""
    if len(keys.prefills) != 1:
        return prefill_logits_triton(gpu, query, keys, spans, num_keys)
    width = padded_width(num_keys)
    codes, scales, dtype = keys.codes[:width], keys.scales[:width], torch.float8_e4m3fn
    if gpu.fp8_dot == "fnuz":
        # Both operands are OCP bytes without 0x80, read at half their value.
        dtype, scales = torch.float8_e4m3fnuz, 4 * scales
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
    return {op.__name__: functools.partial(op, gpu) for op in (index_logits, prefill_logits, top_k)}


def _logits_among_padding(
    gpu: Gpu, num_rows: int, query: IndexQuery, keys: GatheredKeys, spans: torch.Tensor, *rest: Any
) -> torch.Tensor:
    """Of tokens put at both ends of `num_rows`. The others see no key, and need no reference."""
    rows = (torch.arange(len(spans), device=spans.device) - len(spans) // 2) % num_rows
    codes, weights, spans = (
        part.new_zeros(num_rows, *part.shape[1:]).index_copy_(0, rows, part)
        for part in (query.codes, query.weights, spans)
    )
    return prefill_logits(gpu, IndexQuery(codes, weights), keys, spans, *rest)[rows]


def _num_heads(served: Sequence[Case]) -> int:
    """AITER's logits kernels are built for it."""
    for case in served:
        if case.op == "prefill_logits":
            return case.make(Rng(torch.device("cpu"))).args[0].weights.shape[1]
    return FLASH.index_n_heads


def checks(gpu: Gpu, served: Sequence[Case] = ()) -> list[Check]:
    """They also build the logits kernels, which the warm-up's lengths may not reach."""
    num_heads = _num_heads(served)
    cases = [batch_case(indexer.prefill_logits, "prefill", [(1000, 67)], num_heads)]
    if rocm_aiter_ops.is_indexer_top_k_enabled():
        lengths = [0, 1, 1023, 1024, 1025, 3000]
        cases += [
            tensor_case(indexer.top_k, "decode", lengths, 1024),
            tensor_case(indexer.top_k, "prefill", lengths * 90, 1024),
        ]
    found: list[Check] = [(case, ops(gpu)[case.op]) for case in cases]
    requests = [(_MANY_KEYS * INDEX_RATIO, _CHECKED_TOKENS)]
    for num_rows in _MANY_ROWS:
        case = batch_case(indexer.prefill_logits, f"long, {num_rows} rows", requests, num_heads)
        found.append((case, functools.partial(_logits_among_padding, gpu, num_rows)))
    return found
