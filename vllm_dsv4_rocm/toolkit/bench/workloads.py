"""The shapes at which ops are timed, and the least that each must move and compute.

T is tokens, h heads on a rank, g `wo_a` groups on a rank. Shapes are Pro's unless named.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsv4_kernels.cases import (
    Case,
    Inputs,
    attention,
    batch_case,
    dense,
    indexer,
    mhc,
    moe,
    tensor_case,
)
from dsv4_kernels.cases.random_batch import WINDOW, Requests
from dsv4_kernels.dims import (
    HC_MULT,
    HEAD_DIM,
    INDEX_HEAD_DIM,
    INDEX_ROW_BYTES,
    KV_ROW_BYTES,
    state_dim,
)
from dsv4_kernels.gpus import GPUS_PER_NODE
from dsv4_kernels.registry import Ops
from dsv4_kernels.released import FLASH, PRO, Shapes

TOP_K = PRO.index_topk
_NAMES = {FLASH: "Flash", PRO: "Pro"}
_Q_BYTES = 2 * 2 * HEAD_DIM
"""For each head, a BF16 row is read and one is written."""
_FLOP_PER_KEY = 2 * 2 * HEAD_DIM
"""For each head, a multiply-add in each of two GEMMs."""
_WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "fp4": 17 / 32}


class Workload(NamedTuple):
    group: str
    case: Case
    moved: float
    flop: float = 0
    """In BF16 operations; FP8 ones count half."""
    then: Callable[[Ops, Inputs, Any], object] | None = None
    """Further ops, timed along with the case's, given its inputs and result."""

    @property
    def name(self) -> str:
        return f"{self.group} {self.case.name}"


def kv_insert(tokens: int, heads: int) -> Workload:
    case = batch_case(attention.kv_insert, f"T={tokens} h={heads}", [(0, tokens)], heads)
    return Workload("KV insert", case, tokens * (heads * _Q_BYTES + 2 * HEAD_DIM + KV_ROW_BYTES))


def compress(requests: int, new: int, kind: attention.CompressorKind) -> Workload:
    tokens, width = requests * new, 2 * state_dim(HEAD_DIM, kind.overlap)
    shapes = [(1000 + i, new) for i in range(23, 23 + requests)]
    case = batch_case(attention.compress, f"C{kind.ratio} T={tokens}", shapes, kind)
    return Workload("compressor", case, tokens * width * 8)


def _sparse_mla(requests: Requests, heads: int, k: int) -> Case:
    name = f"T={sum(new for _, new in requests)} h={heads}" + ("" if k == TOP_K else f" k={k}")
    return batch_case(attention.sparse_mla, name, requests, heads, 4, k, gain=attention.TIMED_GAIN)


def sparse_decode(tokens: int, heads: int, k: int = TOP_K) -> Workload:
    case = _sparse_mla([(8191, 1)] * tokens, heads, k)
    keys = WINDOW + k
    moved = tokens * (keys * KV_ROW_BYTES + heads * _Q_BYTES)
    return Workload("sparse decode", case, moved, tokens * heads * keys * _FLOP_PER_KEY)


def sparse_prefill(tokens: int, heads: int, k: int = TOP_K) -> Workload:
    """The request reaches 16,384 rows, and the time includes gathering them."""
    case = _sparse_mla([(49152 - tokens, tokens)], heads, k)
    flop = tokens * heads * (WINDOW + k) * _FLOP_PER_KEY
    return Workload("sparse prefill", case, tokens * heads * _Q_BYTES, flop)


def _then_top_k(ops: Ops, inputs: Inputs, logits: torch.Tensor) -> None:
    keys, spans = inputs.args[1:3]
    ops.top_k(logits, spans, spans.new_empty(len(spans), TOP_K), keys.compress_ratio)


def decode_indexer(tokens: int, keys: int, with_top_k: bool = True) -> Workload:
    """As in a graph captured under the 1M-token limit."""
    name, shapes = f"T={tokens} keys={keys}", [(4 * keys, 1)] * tokens
    case = batch_case(indexer.index_logits, name, shapes, PRO.index_n_heads, 1 << 18)
    if with_top_k:
        return Workload("decode indexer", case, tokens * keys * INDEX_ROW_BYTES, then=_then_top_k)
    return Workload("decode logits", case, tokens * keys * INDEX_ROW_BYTES)


def prefill_logits(tokens: int, keys: int) -> Workload:
    shapes = [(4 * keys - tokens, tokens)]
    case = batch_case(indexer.prefill_logits, f"T={tokens} keys={keys}", shapes, PRO.index_n_heads)
    return Workload(
        "prefill logits",
        case,
        tokens * keys * 4,
        tokens * keys * PRO.index_n_heads * INDEX_HEAD_DIM,
    )


def top_k(tokens: int, keys: int) -> Workload:
    case = tensor_case(indexer.top_k, f"T={tokens} keys={keys}", [keys] * tokens, TOP_K)
    return Workload("top-k", case, tokens * keys * 4)


def wo_a(tokens: int, groups: int) -> Workload:
    case = tensor_case(
        dense.linear, f"T={tokens} g={groups}", "fp8", tokens, groups * 1024, 4096, groups
    )
    size = groups * 1024 * 4096
    return Workload("wo_a", case, size + tokens * groups * 10240, 2 * tokens * size)


def linear(tokens: int, outputs: int, inputs: int, kind: str = "fp8") -> Workload:
    name = f"T={tokens} {outputs}x{inputs} {kind}"
    case = tensor_case(dense.linear, name, kind, tokens, outputs, inputs)
    moved = outputs * inputs * _WEIGHT_BYTES[kind] + 2 * tokens * (outputs + inputs)
    return Workload("linear", case, moved, 2 * tokens * outputs * inputs)


def mhc_step(tokens: int, width: int = PRO.hidden_size) -> Workload:
    case = tensor_case(mhc.mhc_step, f"T={tokens} width={width}", tokens, width)
    return Workload("mHC", case, 24 * HC_MULT * width * 4 + tokens * width * 20)


def route(tokens: int) -> Workload:
    case = tensor_case(moe.route, f"T={tokens}", tokens, PRO.n_routed_experts)
    return Workload("routing", case, tokens * PRO.n_routed_experts * 4)


def _one_rank(model: Shapes) -> tuple[str, int, int, int]:
    """Its name, hidden size, intermediate size, and the experts of one rank at EP8."""
    return (
        _NAMES[model],
        model.hidden_size,
        model.moe_intermediate_size,
        model.n_routed_experts // GPUS_PER_NODE,
    )


def _experts(
    tokens: int, kind: str, name: str, width: int, intermediate_size: int, size: int
) -> Workload:
    case = tensor_case(
        moe.experts, f"{name} T={tokens} {kind}", kind, tokens, size, width, intermediate_size
    )
    weights = 3 * width * intermediate_size
    moved = min(size, tokens * moe.TOP_K) * weights * _WEIGHT_BYTES[kind]
    return Workload("experts", case, moved, 2 * tokens * moe.TOP_K * weights)


def experts(tokens: int, kind: str, model: Shapes = FLASH) -> Workload:
    """A few whole experts, as one rank holds at EP8."""
    return _experts(tokens, kind, *_one_rank(model))


def narrow_experts(tokens: int, kind: str = "fp4", model: Shapes = PRO, tp: int = 8) -> Workload:
    """A slice of every expert, as one rank holds under tensor parallelism."""
    sizes = (model.hidden_size, model.moe_intermediate_size // tp, model.n_routed_experts)
    return _experts(tokens, kind, f"{_NAMES[model]} TP{tp}", *sizes)


def batched_experts(rows: int, kind: str, model: Shapes) -> Workload:
    """One EP8 rank's buffer for 256 tokens a rank, with `rows` for each expert."""
    name, width, intermediate_size, size = _one_rank(model)
    dispatch = (torch.float8_e4m3fn, 448) if kind == "fp8" else None
    case = tensor_case(
        moe.batched_experts,
        f"{name} {rows} rows each, {kind}",
        kind,
        [rows] * size,
        8 * 256,
        width,
        intermediate_size,
        dispatch=dispatch,
    )
    weights = size * 3 * width * intermediate_size
    return Workload("batched experts", case, weights * _WEIGHT_BYTES[kind], 2 * rows * weights)


SUITE = [
    *(kv_insert(*shape) for shape in ((1, 16), (64, 128), (8192, 16))),
    *(
        compress(*shape)
        for shape in ((64, 1, attention.C4), (64, 1, attention.C128), (1, 8192, attention.C4))
    ),
    *(sparse_decode(tokens, 16) for tokens in (1, 8, 64, 448)),
    *(sparse_decode(tokens, 128) for tokens in (8, 64)),
    *(sparse_prefill(4096, heads) for heads in (16, 128)),
    *(
        decode_indexer(*shape)
        for shape in ((1, 8192), (1, 262144), (8, 32768), (64, 8192), (64, 32768))
    ),
    prefill_logits(2048, 8192),
    *(wo_a(tokens, groups) for groups in (2, 16) for tokens in (1, 8, 64, 4096)),
    *(mhc_step(tokens) for tokens in (1, 64, 256, 4096, 8192)),
    route(64),
    *(
        linear(tokens, *shape)
        for shape in ((32768, 1024), (4096, 8192), (7168, 16384))
        for tokens in (1, 8, 4096)
    ),
    *(experts(tokens, kind) for kind in ("fp4", "fp8") for tokens in (1, 8, 64, 4096)),
    *(narrow_experts(tokens) for tokens in (1, 8, 64, 256, 8192)),
    *(
        batched_experts(rows, kind, model)
        for model in (FLASH, PRO)
        for kind in ("fp4", "fp8")
        for rows in (2, 16)
    ),
]
