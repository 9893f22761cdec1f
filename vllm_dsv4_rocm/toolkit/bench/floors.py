"""The least time in which a GPU could run a model's layers."""

import math

from dsv4_kernels.dims import HEAD_DIM, INDEX_HEAD_DIM, INDEX_ROW_BYTES, KV_ROW_BYTES
from vllm_dsv4_rocm.checkpoint import generations, schema
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.toolkit.bench.timing import Ceilings


def _weights(spec: ModelSpec, experts: float) -> tuple[float, float]:
    """The bytes and the values in the layers' weights, counting `experts` in each."""
    size = count = 0.0
    for name, entry in generations.schema(spec, "target").items():
        is_looked_up = entry.dtypes == schema.IDS or ".engram.embed." in name
        if name.startswith("layers.") and not is_looked_up:
            cells = math.prod(entry.shape) * (
                experts / spec.n_routed_experts if ".experts." in name else 1
            )
            size += cells * entry.item_bytes
            count += cells * name.endswith("weight") * (2 if entry.dtypes == schema.FP4 else 1)
    return size, count


def _keys(spec: ModelSpec, context: float) -> tuple[float, float]:
    """The KV rows and index keys that one token reads in all layers."""
    rows = index_keys = 0.0
    for layer in spec.layers:
        compressed = 0 if layer.compress_ratio is None else context / layer.compress_ratio
        scored = compressed
        if layer.candidate_source not in (None, layer.index):
            scored = min(scored, spec.candidate_topk_blocks * spec.candidate_block_size)
        index_keys += scored * layer.has_indexer
        if layer.index_source is not None:
            compressed = min(compressed, spec.index_topk)
        rows += spec.sliding_window + compressed
    return rows, index_keys


def _weight_bytes(spec: ModelSpec, tokens: int) -> float:
    """What a step reads, if its tokens choose their experts at random."""
    unchosen = (1 - spec.num_experts_per_tok / spec.n_routed_experts) ** tokens
    return _weights(spec, spec.n_routed_experts * (1 - unchosen))[0]


def decode(
    spec: ModelSpec, requests: int, context: int, ceilings: Ceilings, drafted: int = 0
) -> float:
    """Microseconds to read one step's weights and keys. A request's drafts share its keys."""
    rows, keys = _keys(spec, context)
    cached = requests * (KV_ROW_BYTES * rows + INDEX_ROW_BYTES * keys)
    return ceilings.roofline(_weight_bytes(spec, requests * (1 + drafted)) + cached, 0)


def head(spec: ModelSpec, ceilings: Ceilings) -> float:
    """Microseconds to read the output head."""
    return ceilings.roofline(2 * spec.vocab_size * spec.hidden_size, 0)


def prefill(
    spec: ModelSpec, requests: int, length: int, ceilings: Ceilings, cached: int = 0
) -> float:
    """Microseconds for the arithmetic of these prompts, or to read their weights once."""
    rows, keys = _keys(spec, cached + length / 2)
    attention = 4 * spec.num_heads * HEAD_DIM * rows + spec.index_n_heads * INDEX_HEAD_DIM * keys
    flop = 2 * _weights(spec, spec.num_experts_per_tok)[1] + attention
    return ceilings.roofline(_weight_bytes(spec, requests * length), requests * length * flop)
