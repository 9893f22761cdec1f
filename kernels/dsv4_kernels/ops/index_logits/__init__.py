"""The indexer's logits: a score for every compressed row that a token may see.

index_logits         decode, straight from the pages, with the work split by length
gather_index_keys    a prefill's keys side by side, once for all of its tokens
prefill_logits       those keys against a block of tokens at a time
"""

from dsv4_kernels.ops.index_logits.gather import gather_index_keys_triton
from dsv4_kernels.ops.index_logits.gathered import prefill_logits_triton
from dsv4_kernels.ops.index_logits.paged import index_logits_triton
from dsv4_kernels.ops.index_logits.reference import (
    ROW_ALIGNMENT,
    GatheredKeys,
    gather_index_keys_reference,
    index_logits_reference,
    padded_width,
    prefill_logits_reference,
)

__all__ = [
    "ROW_ALIGNMENT",
    "GatheredKeys",
    "gather_index_keys_reference",
    "gather_index_keys_triton",
    "index_logits_reference",
    "index_logits_triton",
    "padded_width",
    "prefill_logits_reference",
    "prefill_logits_triton",
]
