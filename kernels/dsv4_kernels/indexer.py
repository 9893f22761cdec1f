"""The indexer's choice of compressed rows for a whole step, in bounded scratch."""

from collections.abc import Callable

import torch

from dsv4_kernels.batch import Batch
from dsv4_kernels.cache_layout import Pages
from dsv4_kernels.index_logits import RATIO
from dsv4_kernels.index_query import IndexQuery

LOGITS_BYTES = 128 << 20
"""The most logits held at once. Top-k's scratch is never larger than they are."""


def choose_rows(
    query: IndexQuery,
    keys: Pages,
    batch: Batch,
    k: int,
    index_logits: Callable[..., torch.Tensor],
    top_k: Callable[..., None],
) -> torch.Tensor:
    """int32 [tokens, k]: each token's best request-local rows, and then -1."""
    picks = batch.spans.new_empty(len(batch.spans), k)
    for run in batch.runs:
        width = run.context // RATIO.value
        step = max(1, LOGITS_BYTES // (4 * max(width, 1)))
        for start in range(run.start, run.stop, step):
            some = slice(start, min(start + step, run.stop))
            part = IndexQuery(query.codes[some], query.weights[some])
            logits = index_logits(part, keys, batch.spans[some], width, run.request is not None)
            top_k(logits, batch.spans[some], picks[some])
            del logits
    return picks
