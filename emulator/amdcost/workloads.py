"""The calls of a decode step that multiply matrices, on one rank of real deployments.

Values do not change what a loop executes, so weights and caches are zeros that take no memory.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from dsv4_kernels import dims, kv_cache
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import CacheFormat, PagedCache
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.experts.by_token import Routed
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.linear import Projection
from dsv4_kernels.ops.route import Gate
from dsv4_kernels.ops.sparse_mla import CompressedKeys, Keys, Queries
from dsv4_kernels.released import FLASH, PRO, Shapes
from dsv4_kernels.weights import Weight, WeightFormat

_ATTENTION_CONTEXT, _INDEXER_CONTEXT = 8192, 1 << 17
_CACHE_BYTES = 3 << 30
"""A real cache is past 2 GiB, where Triton uses other load instructions."""
_WINDOW_PAGE_SIZE = 64


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]
    streamed: list[torch.Tensor]
    """The weights or the cache, whose bytes come from memory."""


class Workload(NamedTuple):
    name: str
    make: Callable[[Gpu], Call]
    last_block: bool = False
    """Whether to sample the last weight of a joined launch, and not its first."""


class Rank(NamedTuple):
    name: str
    shapes: Shapes
    tp_size: int
    ep_size: int = 1
    expert_format: WeightFormat = "fp4"

    @property
    def num_heads(self) -> int:
        return self.shapes.num_attention_heads // self.tp_size

    @property
    def expert_width(self) -> int:
        return self.shapes.moe_intermediate_size // self.tp_size


PRO_TP8 = Rank("Pro TP8", PRO, 8)
PRO_EP8 = Rank("Pro EP8", PRO, 1, 8)
FLASH_TP4 = Rank("Flash TP4", FLASH, 4)
FLASH_EP8 = Rank("Flash EP8", FLASH, 1, 8)
FLASH_BASE_TP8 = Rank("Flash-Base TP8", FLASH, 8, expert_format="fp8")


def _zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """NumPy leaves the pages untouched, where PyTorch would fill them."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def _weight(format: WeightFormat, *shape: int) -> Weight:
    *experts, n, k = shape
    if format == "bf16":
        return Weight(format, _zeros(*shape))
    if format == "fp8":
        blocks = _zeros(*experts, n // dims.FP8_BLOCK, k // dims.FP8_BLOCK, dtype=torch.float32)
        return Weight(format, _zeros(*shape, dtype=torch.uint8), blocks)
    sizes = ((n, k // 2), (n, k // dims.FP4_BLOCK), (n,))
    return Weight(format, *(_zeros(*experts, *size, dtype=torch.uint8) for size in sizes))


def _bytes_of(*weights: Weight) -> list[torch.Tensor]:
    """FP8's scales are a 4,096th of its bytes, and are left out."""
    scales = [w.scales for w in weights if w.format == "fp4" and w.scales is not None]
    return [weight.values for weight in weights] + scales


def _linear(tokens: int, n: int, k: int, groups: int, limit: float | None, _: Gpu) -> Call:
    weight = _weight("fp8", n, k)
    return Call("linear", (_zeros(tokens, groups * k), weight, groups, limit), [weight.values])


def _linears(tokens: int, projections: tuple[Projection, ...]) -> Call:
    weights = [projection.weight for projection in projections]
    x = _zeros(tokens, weights[0].values.shape[1])
    return Call("linears", (x, projections), _bytes_of(*weights))


def _input_projections(rank: Rank, tokens: int, _: Gpu) -> Call:
    """Those of a C4 layer: the low-rank query and KV, two compressors, the indexer's weights."""
    shapes, k = rank.shapes, rank.shapes.hidden_size
    compressors = (
        Projection(_weight("bf16", 4 * head_dim, k), None, torch.float32)
        for head_dim in (dims.HEAD_DIM, dims.INDEX_HEAD_DIM)
    )
    first = Projection(_weight("fp8", shapes.q_lora_rank + dims.HEAD_DIM, k))
    last = Projection(_weight("bf16", shapes.index_n_heads, k), None, torch.float32)
    return _linears(tokens, (first, *compressors, last))


def _gate_and_shared(rank: Rank, tokens: int, _: Gpu) -> Call:
    shapes, k = rank.shapes, rank.shapes.hidden_size
    gate = Projection(_weight("bf16", shapes.n_routed_experts, k), None, torch.float32)
    shared = Projection(_weight("fp8", 2 * rank.expert_width, k), shapes.swiglu_limit)
    return _linears(tokens, (gate, shared))


def _queries(rank: Rank, tokens: int, _: Gpu) -> Call:
    k = rank.shapes.q_lora_rank
    sizes = (rank.num_heads * dims.HEAD_DIM, rank.shapes.index_n_heads * dims.INDEX_HEAD_DIM)
    weights = [_weight("fp8", n, k) for n in sizes]
    x, norms = _zeros(tokens, k + dims.HEAD_DIM), (_zeros(k), _zeros(dims.HEAD_DIM))
    args = (x, norms, 1e-6, tuple(map(Projection, weights)))
    return Call("normed_linears", args, _bytes_of(*weights))


def _expert_weights(rank: Rank) -> ExpertWeights:
    count, size = rank.shapes.n_routed_experts // rank.ep_size, rank.shapes.hidden_size
    w13 = _weight(rank.expert_format, count, 2 * rank.expert_width, size)
    w2 = _weight(rank.expert_format, count, size, rank.expert_width)
    return ExpertWeights(w13, w2, rank.shapes.swiglu_limit, 0, rank.ep_size)


def _choices(rank: Rank, tokens: int) -> torch.Tensor:
    """Even routing, in which this rank has its share."""
    top_k, count = rank.shapes.num_experts_per_tok, rank.shapes.n_routed_experts // rank.ep_size
    pair = torch.arange(tokens * top_k, dtype=torch.int32)
    return (pair % rank.ep_size * count + pair // rank.ep_size % count).view(tokens, top_k)


def _experts(rank: Rank, tokens: int, _: Gpu) -> Call:
    weights = _expert_weights(rank)
    args = (_zeros(tokens, weights.hidden_size), _choices(rank, tokens), weights)
    return Call("experts", args, _bytes_of(weights.w13, weights.w2))


def _route_up(rank: Rank, _: Gpu) -> Call:
    weights, shapes = _expert_weights(rank), rank.shapes
    logits, bias = (_zeros(1, shapes.n_routed_experts, dtype=torch.float32) for _ in range(2))
    gate = Gate(shapes.num_experts_per_tok, shapes.routed_scaling_factor, True, bias[0])
    args = (_zeros(1, shapes.hidden_size), logits, gate, weights)
    return Call("route_up", args, _bytes_of(weights.w13))


def _down_combine(rank: Rank, _: Gpu) -> Call:
    weights, ids, width = _expert_weights(rank), _choices(rank, 1), rank.expert_width
    hidden = _zeros(*ids.shape, width, dtype=torch.float32)
    shared_w2 = _weight("fp8", weights.hidden_size, width)
    args = (Routed(hidden, ids.float(), ids), weights, _zeros(1, width), shared_w2)
    return Call("down_combine", args, _bytes_of(weights.w2, shared_w2))


def _cache(format: CacheFormat, requests: int, rows: int, page_size: int) -> PagedCache:
    width = dims.INDEX_ROW_BYTES if format is CacheFormat.INDEX_KEYS else dims.KV_ROW_BYTES
    table = torch.arange(requests * rows // page_size, dtype=torch.int32).view(requests, -1)
    memory = _zeros(_CACHE_BYTES, dtype=torch.uint8)
    data = memory[: table.numel() * page_size * width].view(-1, page_size, width)
    return PagedCache(data, table, _zeros(requests, dtype=torch.int64), format)


def _spans(requests: int, length: int) -> torch.Tensor:
    spans = _zeros(requests, dims.SPAN_SIZE, dtype=torch.int32)
    spans[:, dims.SPAN_REQUEST] = torch.arange(requests)
    spans[:, dims.SPAN_FIRST], spans[:, dims.SPAN_END] = length - FLASH.sliding_window, length
    return spans


def _attention(rank: Rank, tokens: int, gpu: Gpu) -> Call:
    length, ratio, top_k = _ATTENTION_CONTEXT, dims.INDEX_RATIO, rank.shapes.index_topk
    window = _cache(kv_cache.window_format(gpu.fnuz_window), tokens, length, _WINDOW_PAGE_SIZE)
    compressed = _cache(CacheFormat.KV, tokens, length // ratio, dims.BLOCK_SIZE // ratio)
    indices = torch.arange(top_k, dtype=torch.int32).repeat(tokens, 1) * 2
    queries = Queries(
        _zeros(tokens, rank.num_heads, dims.HEAD_DIM),
        _zeros(rank.num_heads, dtype=torch.float32),
        _zeros(tokens, dtype=torch.int64),
        _zeros(1, dims.ROPE_DIM, dtype=torch.float32),
    )
    batch = Batch(_spans(tokens, length), (Run(0, tokens, length),), FLASH.sliding_window)
    keys = Keys(window, CompressedKeys(compressed, ratio, indices))
    args = (queries, keys, batch, torch.empty_like(queries.q))
    return Call("sparse_mla", args, [window.data, compressed.data])


def _index_logits(tokens: int, _: Gpu) -> Call:
    ratio, heads = dims.INDEX_RATIO, FLASH.index_n_heads
    num_keys = _INDEXER_CONTEXT // ratio
    keys = _cache(CacheFormat.INDEX_KEYS, tokens, num_keys, dims.BLOCK_SIZE // ratio)
    codes = _zeros(tokens, heads, dims.INDEX_HEAD_DIM, dtype=torch.uint8)
    query = IndexQuery(codes, _zeros(tokens, heads, dtype=torch.float32))
    args = (query, keys, _spans(tokens, _INDEXER_CONTEXT), num_keys, 0, FLASH.index_topk)
    return Call("index_logits", args, [keys.data])


def _workload(name: str, make: Callable[..., Call], *args: Any, last: bool = False) -> Workload:
    return Workload(name, functools.partial(make, *args), last)


def _dense(rank: Rank, tokens: int) -> Iterator[Workload]:
    shapes, where = rank.shapes, f"{rank.name}, batch {tokens}"
    size, groups = shapes.hidden_size, shapes.o_groups // rank.tp_size
    group_size = shapes.num_attention_heads // shapes.o_groups * dims.HEAD_DIM
    plain: dict[str, tuple[int, int, int, float | None]] = {
        "wo_a": (groups * shapes.o_lora_rank, group_size, groups, None),
        "wo_b": (size, groups * shapes.o_lora_rank, 1, None),
    }
    if tokens <= 8:
        kind = "thin"
        joined = (_input_projections, rank, tokens)
        yield _workload(f"FP8 linear, thin: joined input projections, {where}", *joined)
        yield _workload(f"BF16 linear, thin: joined input projections, {where}", *joined, last=True)
        shared = (_gate_and_shared, rank, tokens)
        yield _workload(f"FP8 linear, thin: gate and shared expert, {where}", *shared, last=True)
        yield _workload(f"FP8 linear, broad: queries, {where}", _queries, rank, tokens)
    else:
        kind = f"{tokens} tokens"
        plain |= {
            "wqa_wkv": (shapes.q_lora_rank + dims.HEAD_DIM, size, 1, None),
            "wq_b": (rank.num_heads * dims.HEAD_DIM, shapes.q_lora_rank, 1, None),
            "shared expert": (2 * rank.expert_width, size, 1, shapes.swiglu_limit),
        }
    for name, shape in plain.items():
        yield _workload(f"FP8 linear, {kind}: {name}, {where}", _linear, tokens, *shape)


def workloads() -> Iterator[Workload]:
    for rank in (PRO_TP8, FLASH_EP8):
        for tokens in (1, 8, 64):
            yield from _dense(rank, tokens)
    for rank in (PRO_TP8, FLASH_TP4, FLASH_BASE_TP8):
        name = f"{rank.expert_format.upper()} experts, decode: {rank.name}"
        yield _workload(f"{name}, batch 1, up", _route_up, rank)
        yield _workload(f"{name}, batch 1, down", _down_combine, rank)
        for tokens in (8, 64):
            yield _workload(f"{name}, batch {tokens}", _experts, rank, tokens)
    for rows in (12, 64):
        tokens = rows * FLASH.n_routed_experts // FLASH.num_experts_per_tok
        name = f"FP4 experts, {rows} tokens an expert: {FLASH_EP8.name}"
        yield _workload(name, _experts, FLASH_EP8, tokens)
    # In a smaller batch, the keys are split until a program makes only a pass or two.
    for rank in (PRO_TP8, FLASH_EP8, PRO_EP8):
        name = f"Sparse decode, {rank.num_heads} heads: {rank.name}, batch 64"
        yield _workload(name, _attention, rank, 64)
    yield _workload("Index logits: 128K tokens, batch 8", _index_logits, 8)
