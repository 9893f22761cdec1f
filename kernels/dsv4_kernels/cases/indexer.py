"""Cases of the indexer's query, logits and top-k."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from dsv4_kernels import dims, quant
from dsv4_kernels.batch import Prefills, Request, prefill_run
from dsv4_kernels.cases.case import (
    EXACT,
    FLOAT32,
    FP8,
    FP8_FLIPS,
    FP8_SUMS,
    Case,
    Inputs,
    Observed,
    Served,
    tensor_case,
)
from dsv4_kernels.cases.random_batch import (
    DECODE,
    FEW,
    FRESH,
    NOTHING,
    PREFILLS,
    V41_LAYOUT,
    RandomBatch,
    batch_case,
    layout_of,
    spread,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_logits import GatheredKeys, gather_index_keys_reference
from dsv4_kernels.ops.index_query import IndexQuery, index_query_reference
from dsv4_kernels.ops.top_k import block_size
from dsv4_kernels.released import INDEX_RATIO


def index_query(step: RandomBatch, num_heads: int) -> Inputs:
    q = step.rng.heavy_tailed(step.num_tokens, num_heads, dims.INDEX_HEAD_DIM)
    weights = step.rng.normal(step.num_tokens, num_heads)

    def observe(query: IndexQuery) -> dict[str, Observed]:
        return {
            "codes": Observed(query.codes, EXACT, FP8_FLIPS),
            "negative zeros": Observed((query.codes == 0x80).sum(), EXACT),
            "weighted q": Observed(quant.decode_fp8(query.codes) * query.weights[..., None], FP8),
            "weights": Observed(query.weights, FLOAT32),
        }

    return Inputs((q, weights, step.positions, step.cos_sin_cache), observe)


def _observing_logits(step: RandomBatch, ratio: int, k: int) -> Callable[..., dict[str, Observed]]:
    spans, num_keys = step.batch.spans, max(step.seq_lens) // ratio

    def observe(logits: torch.Tensor) -> dict[str, Observed]:
        num_visible = spans[:, dims.SPAN_END, None] // ratio
        defined = (torch.arange(num_keys, device=spans.device) < num_visible) & (num_visible > k)
        return {"logits": Observed(torch.where(defined, logits[:, :num_keys], 0), FP8_SUMS)}

    return observe


def index_logits(
    step: RandomBatch,
    num_heads: int,
    graph_keys: int = 0,
    k: int = 0,
    ratio: int = INDEX_RATIO,
    query_len: int = 1,
) -> Inputs:
    """`graph_keys` is the width that a graph would ask for, if the batch needs less."""
    query = index_query_reference(*index_query(step, num_heads).args)
    keys, num_keys = step.compressed(ratio, index_keys=True), max(step.seq_lens) // ratio
    args = (query, keys, step.batch.spans, max(num_keys, graph_keys), k, query_len)
    return Inputs(args, _observing_logits(step, ratio, k))


def gather_index_keys(step: RandomBatch, ratio: int = INDEX_RATIO) -> Inputs:
    """Every request counts as a prefill."""
    starts = step.query_start_loc
    requests = [Request(i, starts[i], starts[i + 1], n) for i, n in enumerate(step.seq_lens)]
    origins = itertools.accumulate(step.seq_lens, initial=0)
    rows = [
        slice(origin // ratio, origin // ratio + length // ratio)
        for origin, length in zip(origins, step.seq_lens, strict=False)
    ]

    def observe(keys: GatheredKeys) -> dict[str, Observed]:
        parts = {"codes": keys.codes, "scales": keys.scales}
        return {name: Observed(torch.cat([x[i] for i in rows]), EXACT) for name, x in parts.items()}

    prefills = prefill_run(requests, step.rng.device).prefills
    return Inputs((step.compressed(ratio, index_keys=True), prefills), observe)


def prefill_logits(
    step: RandomBatch, num_heads: int, k: int = 0, ratio: int = INDEX_RATIO
) -> Inputs:
    query = index_query_reference(*index_query(step, num_heads).args)
    keys = gather_index_keys_reference(*gather_index_keys(step, ratio).args)
    args = (query, keys, step.batch.spans, max(step.seq_lens) // ratio, k)
    return Inputs(args, _observing_logits(step, ratio, k))


def top_k(
    rng: Rng, num_keys: list[int], k: int, kind: str = "normal", ratio: int = INDEX_RATIO
) -> Inputs:
    """One row for each of `num_keys`. What lies past a row's end is plus infinity."""
    logits = rng.floats(len(num_keys), max(num_keys, default=0) // 16 * 16 + 32)
    if kind == "equal":
        logits = logits * 0  # Zeros of both signs.
    elif kind == "near ties":
        logits = 1 + (logits * 2).round() * 2**-23
    elif kind == "not finite":
        for start, value in enumerate((torch.nan, -torch.inf, -torch.nan)):
            logits[:, start::4] = value
        logits[:, 3::400] = torch.inf
    elif kind == "all NaN":
        logits[:, 7:] = torch.nan
    elif kind == "negative":
        logits -= 9
    elif kind == "sampled":
        logits[:, torch.arange(logits.shape[1]) % 128 < 16] += 10
    elif kind == "periodic":
        # The best share a few lanes, which defeats the filter by strided maxima.
        logits[:, torch.arange(logits.shape[1]) % 4096 < k // 2] += 10
    spans = rng.tensor([(0, 0, ratio * (count + 1) - 1, 0) for count in num_keys]).view(
        -1, dims.SPAN_SIZE
    )
    for row, count in zip(logits, num_keys, strict=True):
        row[count:] = torch.inf
    out = rng.integers(-9, 0, len(num_keys), k)

    def observe(_: None) -> dict[str, Observed]:
        return {"indices": Observed(out.sort().values, EXACT), "padding": Observed(out < 0, EXACT)}

    return Inputs((logits, spans, out, ratio), observe)


_TILED = V41_LAYOUT._replace(tiled_keys=True)
_DRAFTED = [(1300, 7), (2, 7), (253, 7), (0, 0), (600, 3)]
_SKEWED = [(9, 40)] * 6 + [(70, 15), (5000, 3), (90, 2)]
"""More tokens than a program sums at a time, with a request across that bound."""

CASES = [
    batch_case(index_query, "64 heads", FEW, 64, quick=True),
    batch_case(index_query, "odd heads", DECODE, 5),
    batch_case(index_query, "empty", NOTHING, 64),
    batch_case(index_logits, "decode", DECODE, 64, padding=1, quick=True),
    batch_case(index_logits, "long context", [(9001, 1)], 64, 4000),
    batch_case(index_logits, "drafts", _DRAFTED, 64, padding=2, query_len=7, quick=True),
    batch_case(index_logits, "one long request of many", _SKEWED, 16, k=20, query_len=2),
    batch_case(index_logits, "odd heads", FRESH, 5),
    batch_case(index_logits, "a key for each token", FEW, 16, ratio=1),
    batch_case(index_logits, "tiled", _DRAFTED, 32, ratio=2, query_len=6, layout=_TILED),
    batch_case(index_logits, "past 4 GiB", FEW, 64, past_4_gib=True),
    batch_case(index_logits, "empty", NOTHING, 64),
    batch_case(gather_index_keys, "several prefills", [*PREFILLS, (1000, 67)], quick=True),
    batch_case(gather_index_keys, "a key for each token", FRESH, 1),
    batch_case(gather_index_keys, "tiled", PREFILLS, 1, layout=_TILED),
    batch_case(gather_index_keys, "past 4 GiB", PREFILLS, past_4_gib=True),
    batch_case(gather_index_keys, "empty", [(0, 0)]),
    batch_case(prefill_logits, "one prefill", [(1000, 67)], 64, quick=True),
    batch_case(prefill_logits, "several prefills", PREFILLS, 16, padding=1, k=20),
    batch_case(prefill_logits, "odd heads", FRESH, 5),
    batch_case(prefill_logits, "empty", NOTHING, 64),
    tensor_case(top_k, "around k", [0, 1, 511, 512, 513, 4096], 512, quick=True),
    tensor_case(top_k, "long rows", [4097, 20000, 130000], 1024),
    tensor_case(top_k, "candidate blocks", [2047, 2049, 20000], 2048, ratio=1),
    tensor_case(top_k, "odd k", [7, 300], 24),
    tensor_case(top_k, "a key for each token", [23, 25, 300], 24, ratio=1),
    tensor_case(top_k, "short rows", [512, 513, 2048, 2049, 4060], 512, "near ties"),
    *(
        tensor_case(top_k, kind, [1500, 9000], 512, kind, quick=kind in ("near ties", "negative"))
        for kind in ("equal", "near ties", "not finite", "all NaN", "negative")
    ),
    tensor_case(top_k, "the best all in the sample", [20000], 1024, "sampled"),
    tensor_case(top_k, "periodic", [40000], 1024, "periodic"),
    tensor_case(top_k, "empty", [], 512),
]


def _served_index_query(q: torch.Tensor, *_: Any) -> Case:
    return batch_case(index_query, f"{q.shape[1]} heads", spread(len(q)), q.shape[1])


def _served_index_logits(query: IndexQuery, keys: PagedCache, *rest: Any) -> Case:
    (num_tokens, num_heads), query_len = query.weights.shape, rest[-1]
    name, ratio = "decode" if query_len == 1 else "drafted", keys.compress_ratio
    return batch_case(
        index_logits,
        name,
        spread(num_tokens),
        num_heads,
        0,
        0,
        ratio,
        query_len,
        layout=layout_of(compressed=keys),
    )


def _served_gather_index_keys(keys: PagedCache, _: Prefills) -> Case:
    return batch_case(
        gather_index_keys,
        "prefill",
        PREFILLS,
        keys.compress_ratio,
        layout=layout_of(compressed=keys),
    )


def _served_prefill_logits(query: IndexQuery, keys: GatheredKeys, *_: Any) -> Case:
    (num_tokens, num_heads), ratio = query.weights.shape, keys.compress_ratio
    return batch_case(prefill_logits, "prefill", [(512, num_tokens)], num_heads, ratio=ratio)


def _served_top_k(logits: torch.Tensor, _: torch.Tensor, out: torch.Tensor, ratio: int) -> Case:
    num_tokens, k = out.shape
    # Rows on either side of k, and as long as this kernel takes: over a block, or just under.
    block = block_size(k)
    longest = 2 * block + 6 * k if logits.shape[1] > block else block - 33
    num_keys = [(longest, k + 1, k - 1, 3 * k)[token % 4] for token in range(num_tokens)]
    return tensor_case(top_k, f"k of {k}", num_keys, k, ratio=ratio)


SERVED: Served = {
    "index_query": _served_index_query,
    "index_logits": _served_index_logits,
    "gather_index_keys": _served_gather_index_keys,
    "prefill_logits": _served_prefill_logits,
    "top_k": _served_top_k,
}
