"""The most scratch memory that attention and the indexer hold at once."""

from dsv4_kernels import dims
from dsv4_kernels.gpus import MAX_SPLIT_KV_ROWS
from dsv4_kernels.indexer import MAX_LOGITS_BYTES
from dsv4_kernels.ops.index_logits import ROW_ALIGNMENT
from dsv4_kernels.ops.sparse_mla.gathered import gathered_rows

# A partial output is a float32 row, with its m_i and l_i.
_SPLIT_KV_BYTES = MAX_SPLIT_KV_ROWS * 4 * (dims.HEAD_DIM + 2)


def scratch_bytes(num_tokens: int, max_seq_len: int, window: int, top_k: int) -> int:
    """For one step. The logits, prefill's rows and decode's partial outputs never overlap."""
    logits_row = 4 * (max_seq_len // dims.INDEX_RATIO + ROW_ALIGNMENT.value)
    logits = min(MAX_LOGITS_BYTES, num_tokens * logits_row)
    rows = gathered_rows(num_tokens, max_seq_len, window, dims.INDEX_RATIO)
    gathered = 2 * dims.HEAD_DIM * sum(rows)
    topk_indices = 4 * num_tokens * top_k
    return topk_indices + max(2 * logits, gathered, _SPLIT_KV_BYTES)
