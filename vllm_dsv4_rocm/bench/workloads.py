"""The shapes at which ops are timed, and the least that each must move and compute.

T is tokens, h heads on a rank, g `wo_a` groups on a rank. Shapes are Pro's unless named.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsv4_kernels.cases import Call, Case, attention, dense, plain, staged
from dsv4_kernels.cases.scene import WINDOW

TOP_K = 1024
FLASH, PRO = ("Flash", 4096, 2048, 32), ("Pro", 7168, 3072, 48)
"""Name, width, expert width, and the experts of one rank at EP8."""

_WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "fp4": 17 / 32}


class Workload(NamedTuple):
    group: str
    case: Case
    moved: float
    flop: float = 0
    """In BF16 operations; FP8 ones count half."""
    then: Callable[[dict[str, Callable[..., Any]], Call, Any], object] | None = None
    """Further ops, timed along with the case's, given its call and result."""

    @property
    def name(self) -> str:
        return f"{self.group} {self.case.name}"


def kv_insert(tokens: int, heads: int) -> Workload:
    case = staged(attention.kv_insert, f"T={tokens} h={heads}", [(0, tokens)], heads)
    return Workload("KV insert", case, tokens * (heads * 2048 + 1024 + 584))


def compress(requests: int, new: int, ratio: int) -> Workload:
    tokens, width = requests * new, 2048 if ratio == 4 else 1024
    shapes = [(1000 + i, new) for i in range(23, 23 + requests)]
    case = staged(attention.compress, f"C{ratio} T={tokens}", shapes, ratio, 512)
    return Workload("compressor", case, tokens * width * 8)


def sparse_decode(tokens: int, heads: int, k: int = TOP_K) -> Workload:
    name = f"T={tokens} h={heads}" + ("" if k == TOP_K else f" k={k}")
    case = staged(attention.sparse_mla, name, [(8191, 1)] * tokens, heads, 4, k)
    keys = WINDOW + k
    moved = tokens * (keys * 584 + heads * 2048)
    return Workload("sparse decode", case, moved, tokens * heads * keys * 2048)


def sparse_prefill(tokens: int, heads: int, k: int = TOP_K) -> Workload:
    """The request reaches 16,384 rows, and the time includes gathering them."""
    name = f"T={tokens} h={heads}" + ("" if k == TOP_K else f" k={k}")
    case = staged(attention.sparse_mla, name, [(49152 - tokens, tokens)], heads, 4, k)
    flop = tokens * heads * (WINDOW + k) * 2048
    return Workload("sparse prefill", case, tokens * heads * 2048, flop)


def _then_top_k(ops: dict[str, Callable[..., Any]], call: Call, logits: torch.Tensor) -> None:
    spans = call.args[2]
    ops["top_k"](logits, spans, spans.new_empty(len(spans), TOP_K))


def decode_indexer(tokens: int, keys: int, with_top_k: bool = True) -> Workload:
    """As in a graph captured under the 1M-token limit."""
    name, shapes = f"T={tokens} keys={keys}", [(4 * keys, 1)] * tokens
    case = staged(attention.index_logits, name, shapes, 64, 1 << 18)
    if with_top_k:
        return Workload("decode indexer", case, tokens * keys * 132, then=_then_top_k)
    return Workload("decode logits", case, tokens * keys * 132)


def prefill_logits(tokens: int, keys: int) -> Workload:
    shapes = [(4 * keys - tokens, tokens)]
    case = staged(attention.index_logits, f"T={tokens} keys={keys}", shapes, 64)
    return Workload("prefill logits", case, tokens * keys * 4, tokens * keys * 64 * 128)


def top_k(tokens: int, keys: int) -> Workload:
    case = plain(attention.top_k, f"T={tokens} keys={keys}", [keys] * tokens, TOP_K)
    return Workload("top-k", case, tokens * keys * 4)


def wo_a(tokens: int, groups: int) -> Workload:
    case = plain(dense.linear, f"T={tokens} g={groups}", "fp8", tokens, groups * 1024, 4096, groups)
    size = groups * 1024 * 4096
    return Workload("wo_a", case, size + tokens * groups * 10240, 2 * tokens * size)


def linear(tokens: int, outputs: int, inputs: int, kind: str = "fp8") -> Workload:
    name = f"T={tokens} {outputs}x{inputs} {kind}"
    case = plain(dense.linear, name, kind, tokens, outputs, inputs)
    moved = outputs * inputs * _WEIGHT_BYTES[kind] + 2 * tokens * (outputs + inputs)
    return Workload("linear", case, moved, 2 * tokens * outputs * inputs)


def mhc(tokens: int, width: int = PRO[1]) -> Workload:
    case = plain(dense.mhc_step, f"T={tokens} width={width}", tokens, width)
    return Workload("mHC", case, 24 * 4 * width * 4 + tokens * width * 20)


def route(tokens: int) -> Workload:
    return Workload("routing", plain(dense.route, f"T={tokens}", tokens, 384), tokens * 384 * 4)


def experts(tokens: int, kind: str, model: tuple[str, int, int, int] = FLASH) -> Workload:
    name, width, inner, size = model
    case = plain(dense.experts, f"{name} T={tokens} {kind}", kind, tokens, size, width, inner)
    weights = 3 * width * inner
    moved = min(size, tokens * dense.PICKS) * weights * _WEIGHT_BYTES[kind]
    return Workload("experts", case, moved, 2 * tokens * dense.PICKS * weights)


def batched_experts(rows: int, kind: str, model: tuple[str, int, int, int]) -> Workload:
    """One EP8 rank's buffer for 256 tokens a rank, with `rows` for each expert."""
    name, width, inner, size = model
    dispatch = (torch.float8_e4m3fn, 448) if kind == "fp8" else None
    case = plain(
        dense.batched_experts, f"{name} {rows} rows each, {kind}",
        kind, [rows] * size, 8 * 256, width, inner, dispatch,
    )  # fmt: skip
    weights = size * 3 * width * inner
    return Workload("batched experts", case, weights * _WEIGHT_BYTES[kind], 2 * rows * weights)


SUITE = [
    *(kv_insert(*shape) for shape in ((1, 16), (64, 128), (8192, 16))),
    *(compress(*shape) for shape in ((64, 1, 4), (64, 1, 128), (1, 8192, 4))),
    *(sparse_decode(tokens, 16) for tokens in (1, 8, 64, 448)),
    *(sparse_decode(tokens, 128) for tokens in (8, 64)),
    *(sparse_prefill(4096, heads) for heads in (16, 128)),
    *(
        decode_indexer(*shape)
        for shape in ((1, 8192), (1, 262144), (8, 32768), (64, 8192), (64, 32768))
    ),
    prefill_logits(2048, 8192),
    *(wo_a(tokens, groups) for groups in (2, 16) for tokens in (1, 8, 64, 4096)),
    *(mhc(tokens) for tokens in (1, 64, 4096)),
    route(64),
    *(
        linear(tokens, *shape)
        for shape in ((32768, 1024), (4096, 8192), (7168, 16384))
        for tokens in (1, 8, 4096)
    ),
    *(experts(tokens, kind) for kind in ("fp4", "fp8") for tokens in (1, 8, 64, 4096)),
    *(
        batched_experts(rows, kind, model)
        for model in (FLASH, PRO)
        for kind in ("fp4", "fp8")
        for rows in (2, 16)
    ),
]
