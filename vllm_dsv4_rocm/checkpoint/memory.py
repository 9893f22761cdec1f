"""The memory that one rank needs for a model's weights and caches."""

import math
import re

from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec

_SHARDED = re.compile(r"^(embed|head)\.|\.attn\.(wq_b|wo_a|wo_b)\.|\.shared_experts\.")
# The padded page that each kind of layer keeps for 256 tokens.
_PAGE_BYTES = {1: 0, 4: 37440 + 8640, 128: 1728}


def weight_bytes(spec: ModelSpec, tensor_ranks: int, data_ranks: int = 1) -> int:
    """Without a draft. Routed experts are spread over all ranks."""
    total = 0
    for name, entry in schema.target(spec).items():
        ranks = tensor_ranks if _SHARDED.search(name) else 1
        ranks = tensor_ranks * data_ranks if ".experts." in name else ranks
        total += math.prod(entry.shape) * entry.item_bytes // ranks
    return total


def cache_bytes(spec: ModelSpec, tokens: int) -> int:
    """The part of the caches that grows with the context. Every rank holds all of it."""
    return -(-tokens // 256) * sum(_PAGE_BYTES[ratio] for ratio in spec.ratios)
