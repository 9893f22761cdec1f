"""The memory that one rank needs for a model's weights and caches."""

import math
import re

from dsv4_kernels import dims
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec

_SHARDED = re.compile(r"^(embed|head)\.|\.attn\.(wq_b|wo_a|wo_b)\.|\.shared_experts\.")


def weight_bytes(spec: ModelSpec, tp_size: int, dp_size: int = 1) -> int:
    """Without a draft. Routed experts are spread over all ranks."""
    total = 0
    for name, entry in schema.target(spec).items():
        ranks = tp_size if _SHARDED.search(name) else 1
        ranks = tp_size * dp_size if ".experts." in name else ranks
        total += math.prod(entry.shape) * entry.item_bytes // ranks
    return total


def _page_bytes(rows: int, row_bytes: int) -> int:
    """vLLM pads a page to a whole number of KV rows' data."""
    return dims.cdiv(rows * row_bytes, dims.KV_DATA_BYTES) * dims.KV_DATA_BYTES


def _block_bytes(layer: LayerSpec) -> int:
    """What a layer keeps for a block of tokens."""
    if layer.compress_ratio is None:
        return 0
    rows = dims.BLOCK_SIZE // layer.compress_ratio
    index_keys = _page_bytes(rows, dims.INDEX_ROW_BYTES) if layer.has_indexer else 0
    return _page_bytes(rows, dims.KV_ROW_BYTES) + index_keys


def cache_bytes(spec: ModelSpec, num_tokens: int) -> int:
    """The part of the caches that grows with the context. Every rank holds all of it."""
    return dims.cdiv(num_tokens, dims.BLOCK_SIZE) * sum(map(_block_bytes, spec.layers))
