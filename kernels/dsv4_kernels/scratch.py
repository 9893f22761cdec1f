"""The most scratch memory that attention and the indexer hold at once."""

from dsv4_kernels import dims
from dsv4_kernels.batch import MAX_JOINT_CONTEXT, MAX_PREFILLS, MIN_PREFILL_TOKENS, max_logits_bytes
from dsv4_kernels.gpus import MAX_SPLIT_KV_ROWS
from dsv4_kernels.ops.index_logits.reference import ROW_ALIGNMENT, gathered_rows
from dsv4_kernels.ops.sparse_mla.gather import window_rows
from dsv4_kernels.ops.sparse_mla.gathered import MAX_JOINED_TOKENS
from dsv4_kernels.ops.sparse_mla.paged import MAX_ROWS_BY_LENGTH

# A partial output is a float32 row, with its m_i and l_i.
_SPLIT_KV_BYTES = (MAX_SPLIT_KV_ROWS + MAX_ROWS_BY_LENGTH) * 4 * (dims.HEAD_DIM + 2)


def scratch_bytes(num_tokens: int, max_seq_len: int, window: int, top_k: int, ratio: int) -> int:
    """For one step, in a layer whose compressed rows stand for `ratio` tokens.

    The logits, prefill's rows and decode's partial outputs never overlap.
    """
    logits_row = 4 * (max_seq_len // ratio + ROW_ALIGNMENT.value)
    logits = min(max_logits_bytes(ratio), num_tokens * logits_row)
    num_prefills = min(num_tokens // MIN_PREFILL_TOKENS, MAX_PREFILLS)
    row_bytes = 2 * dims.HEAD_DIM
    joint_rows = min(num_prefills * max_seq_len, MAX_JOINT_CONTEXT) // ratio
    # Only a short context has a mask.
    topk_mask = num_tokens * dims.next_power_of_2(top_k) * MAX_JOINED_TOKENS
    compressed = max(row_bytes * (max_seq_len // ratio), row_bytes * joint_rows + topk_mask)
    gathered = row_bytes * window_rows(num_tokens, num_prefills, window) + compressed
    index_keys = dims.INDEX_ROW_BYTES * gathered_rows(max(max_seq_len, joint_rows * ratio), ratio)
    # A rank's share of them, and then all.
    topk_indices = 2 * 4 * num_tokens * top_k
    # Top-k's own scratch is never larger than the logits.
    return topk_indices + max(index_keys + 2 * logits, gathered, _SPLIT_KV_BYTES)
