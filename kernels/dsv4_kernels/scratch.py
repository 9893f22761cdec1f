"""The most scratch memory that attention and the indexer hold at once."""

from dsv4_kernels.cache_layout import HEAD
from dsv4_kernels.index_logits import RATIO
from dsv4_kernels.indexer import LOGITS_BYTES
from dsv4_kernels.sparse_mla.gathered import gathered_rows

# Split decode keeps 64 rows of float32 for each compute unit, of which MI300X has 304.
_PARTS_BYTES = 40 << 20


def scratch_bytes(tokens: int, context: int, window: int, top_k: int) -> int:
    """For a step of `tokens` in requests up to `context` long. The three uses never overlap."""
    logits = min(LOGITS_BYTES, 4 * tokens * (context // RATIO.value + 16))
    gathered = 2 * HEAD.value * sum(gathered_rows(tokens, context, window, RATIO.value))
    return 4 * tokens * top_k + max(2 * logits, gathered, _PARTS_BYTES)
