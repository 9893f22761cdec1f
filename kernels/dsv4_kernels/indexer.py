"""The indexer's choice of compressed rows for a whole step, in bounded scratch."""

import torch

from dsv4_kernels.batch import MAX_LOGITS_BYTES, Batch
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.registry import Ops


def select_rows(
    ops: Ops, query: IndexQuery, keys: PagedCache, batch: Batch, k: int
) -> torch.Tensor:
    """int32 [tokens, k]: each token's best request-local rows, and then -1."""
    topk_indices = batch.spans.new_empty(len(batch.spans), k)
    for run in batch.runs:
        num_keys = run.max_seq_len // keys.compress_ratio
        chunk_size = max(1, MAX_LOGITS_BYTES // (4 * max(num_keys, 1)))
        for start in range(run.start, run.stop, chunk_size):
            chunk = slice(start, min(start + chunk_size, run.stop))
            part, spans = IndexQuery(query.codes[chunk], query.weights[chunk]), batch.spans[chunk]
            logits = ops.index_logits(part, keys, spans, num_keys, run.num_prefills, k)
            ops.top_k(logits, spans, topk_indices[chunk], keys.compress_ratio)
            del logits  # Before the next chunk's are allocated.
    return topk_indices
