"""Cases of the op that writes all of a layer's caches, made from those of its parts."""

import torch

from dsv4_kernels.cases import attention, indexer
from dsv4_kernels.cases.attention import C4, C128, INDEX_KEYS, CompressorKind
from dsv4_kernels.cases.case import Case, Inputs, Observed, Served
from dsv4_kernels.cases.random_batch import (
    DECODE,
    FEW,
    FRESH,
    NOTHING,
    RandomBatch,
    batch_case,
    spread,
)
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.write_caches import Compression, Indexing, Insertion


def _compression(inputs: Inputs) -> Compression:
    kv_score, weights, _, _, state, cache = inputs.args
    return Compression(kv_score, weights, state, cache)


def write_caches(
    step: RandomBatch,
    num_heads: int,
    rows: CompressorKind,
    index_heads: int = 0,
    keys: CompressorKind = INDEX_KEYS,
    missing_slots: int = 0,
) -> Inputs:
    parts = {"window": attention.kv_insert(step, num_heads, missing_slots)}
    parts["rows"], indexing = attention.compress(step, rows), None
    if index_heads:
        parts["keys"] = attention.compress(step, keys)
        parts["query"] = indexer.index_query(step, index_heads)
        indexing = Indexing(_compression(parts["keys"]), *parts["query"].args[:2])
    q, kv, positions, cos_sin_cache, cache, eps = parts["window"].args

    def observe(query: IndexQuery | None) -> dict[str, Observed]:
        observed = {part: inputs.observe(query) for part, inputs in parts.items()}
        return {f"{part}: {name}": x for part in parts for name, x in observed[part].items()}

    writes = Insertion(q, kv, cache, eps), _compression(parts["rows"]), indexing
    return Inputs((*writes, step.batch.spans, positions, cos_sin_cache), observe)


CASES = [
    batch_case(write_caches, "C4", DECODE + FRESH, 6, C4, 24, padding=2, quick=True),
    batch_case(write_caches, "C128", DECODE, 16, C128, padding=1),
    batch_case(write_caches, "C128, fewer slots than queries", FEW, 4, C128, missing_slots=2),
    batch_case(write_caches, "past 4 GiB", FEW, 4, C4, 16, past_4_gib=True),
    batch_case(write_caches, "empty", NOTHING, 4, C4, 16),
]


def _served_write_caches(
    window: Insertion, rows: Compression, indexing: Indexing | None, *_: torch.Tensor
) -> Case:
    (num_tokens, num_heads, _dim), kind = (
        window.q.shape,
        attention.kind_of(rows.weights, rows.cache),
    )
    name, requests = f"C{kind.ratio}, {num_heads} heads", spread(num_tokens)
    if indexing is None:
        return batch_case(write_caches, name, requests, num_heads, kind)
    keys = attention.kind_of(indexing.keys.weights, indexing.keys.cache)
    return batch_case(write_caches, name, requests, num_heads, kind, indexing.q.shape[1], keys)


SERVED: Served = {"write_caches": _served_write_caches}
