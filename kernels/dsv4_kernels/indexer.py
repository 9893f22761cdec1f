"""The indexer's choice of compressed rows for a whole step, in bounded scratch."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from dsv4_kernels import dims
from dsv4_kernels.batch import MAX_LOGITS_BYTES, Batch, Run
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.registry import Ops


class Peers(NamedTuple):
    """Ranks that hold the same queries and keys, and so can each choose for some of the tokens."""

    rank: int
    size: int
    all_gather: Callable[[torch.Tensor], torch.Tensor]
    """Every rank's rows, one after another."""
    pays: Callable[[Run, int], bool]
    """Whether to share a run, given its tokens for each key. All ranks must agree."""

    def share(self, run: Run, compress_ratio: int, k: int) -> bool:
        return run.max_seq_len // compress_ratio > k and self.pays(run, compress_ratio)

    def own(self, run: Run) -> range:
        """This rank's tokens. The last ranks may have fewer than the others, or none."""
        size = dims.cdiv(run.stop - run.start, self.size)
        start = min(run.start + self.rank * size, run.stop)
        return range(start, min(start + size, run.stop))

    def empty(self, like: torch.Tensor, run: Run, k: int) -> torch.Tensor:
        """Room for the picks of any rank's tokens."""
        return like.new_empty(dims.cdiv(run.stop - run.start, self.size), k)


def _select(
    ops: Ops, query: IndexQuery, keys: PagedCache, spans: torch.Tensor, run: Run, out: torch.Tensor
) -> None:
    """For the first tokens of `run`, as many as `out` has rows."""
    num_keys, k = run.max_seq_len // keys.compress_ratio, out.shape[1]
    gathered = None
    if run.prefills is not None and num_keys > k:
        gathered = ops.gather_index_keys(keys, run.prefills)
    chunk_size = max(1, MAX_LOGITS_BYTES // (4 * max(num_keys, 1)))
    # Kernels take tokens in blocks of a power of two.
    chunk_size = 1 << chunk_size.bit_length() - 1
    for start in range(0, len(out), chunk_size):
        chosen = out[start : start + chunk_size]
        chunk = slice(run.start + start, run.start + start + len(chosen))
        part = IndexQuery(query.codes[chunk], query.weights[chunk])
        if gathered is None:
            logits = ops.index_logits(part, keys, spans[chunk], num_keys, k, run.query_len)
        else:
            logits = ops.prefill_logits(part, gathered, spans[chunk], num_keys, k)
        ops.top_k(logits, spans[chunk], chosen, keys.compress_ratio)
        del logits  # Before the next chunk's are allocated.


def _select_with_peers(
    ops: Ops, query: IndexQuery, keys: PagedCache, batch: Batch, run: Run, k: int, peers: Peers
) -> torch.Tensor:
    picks, own = peers.empty(batch.spans, run, k), peers.own(run)
    if own:
        _select(ops, query, keys, batch.spans, run._replace(start=own.start), picks[: len(own)])
    return peers.all_gather(picks)[: run.stop - run.start]


def select_rows(
    ops: Ops, query: IndexQuery, keys: PagedCache, batch: Batch, k: int, peers: Peers | None = None
) -> torch.Tensor:
    """int32 [tokens, k]: each token's best request-local rows, and then -1."""
    shared = [peers is not None and peers.share(run, keys.compress_ratio, k) for run in batch.runs]
    if peers is not None and shared == [True]:
        return _select_with_peers(ops, query, keys, batch, batch.runs[0], k, peers)
    topk_indices = batch.spans.new_empty(len(batch.spans), k)
    for run, is_shared in zip(batch.runs, shared, strict=True):
        out = topk_indices[run.start : run.stop]
        if peers is not None and is_shared:
            out.copy_(_select_with_peers(ops, query, keys, batch, run, k, peers))
        else:
            _select(ops, query, keys, batch.spans, run, out)
    return topk_indices
