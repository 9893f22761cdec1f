"""The indexer's choice of compressed rows for a whole step, in bounded scratch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dsv4_kernels import dims
from dsv4_kernels.batch import Batch, Run, max_logits_bytes
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.candidates import Candidates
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


class _Choosing(NamedTuple):
    """What one indexer chooses from."""

    query: IndexQuery
    keys: PagedCache
    spans: torch.Tensor
    keep: Candidates | None
    among: Candidates | None

    def of_tokens(self, chunk: slice) -> "_Choosing":
        keep, among = (
            each and each._replace(blocks=each.blocks[chunk]) for each in (self.keep, self.among)
        )
        query = IndexQuery(self.query.codes[chunk], self.query.weights[chunk])
        return _Choosing(query, self.keys, self.spans[chunk], keep, among)


def _chunks(
    whole: _Choosing, start: int, out: torch.Tensor, num_logits: int
) -> Iterator[tuple[_Choosing, torch.Tensor]]:
    """The tokens from `start` on that `out` has rows for, in parts whose logits fit the scratch."""
    size = max(1, max_logits_bytes(whole.keys.compress_ratio) // (4 * max(num_logits, 1)))
    # Kernels take tokens in blocks of a power of two.
    size = 1 << size.bit_length() - 1
    for first in range(0, len(out), size):
        picks = out[first : first + size]
        yield whole.of_tokens(slice(start + first, start + first + len(picks))), picks


def _select_among_candidates(ops: Ops, part: _Choosing, picks: torch.Tensor) -> None:
    assert part.among is not None
    ratio, k = part.keys.compress_ratio, picks.shape[1]
    logits = ops.candidate_logits(part.query, part.keys, part.spans, part.among, k)
    ops.top_k(logits, part.spans, picks, ratio)
    ops.candidate_rows(picks, part.spans, part.among, ratio)


def _select(ops: Ops, whole: _Choosing, run: Run, out: torch.Tensor) -> None:
    """For the first tokens of `run`, as many as `out` has rows."""
    keys, ratio, k = whole.keys, whole.keys.compress_ratio, out.shape[1]
    num_keys, gathered = run.max_seq_len // ratio, None
    if whole.among and num_keys > whole.among.num_rows:
        for part, picks in _chunks(whole, run.start, out, whole.among.num_rows):
            _select_among_candidates(ops, part, picks)
        return
    if run.prefills is not None and num_keys > k:
        gathered = ops.gather_index_keys(keys, run.prefills)
    for (query, _, spans, keep, _), picks in _chunks(whole, run.start, out, num_keys):
        if gathered is None:
            logits = ops.index_logits(query, keys, spans, num_keys, k, run.query_len)
        else:
            logits = ops.prefill_logits(query, gathered, spans, num_keys, k)
        ops.top_k(logits, spans, picks, ratio)
        if keep and num_keys > keep.num_rows:
            ops.top_k(*ops.block_maxima(logits, spans, ratio, keep.block_size), keep.blocks, 1)
        del logits  # Before the next chunk's are allocated.


def _select_with_peers(ops: Ops, whole: _Choosing, run: Run, k: int, peers: Peers) -> torch.Tensor:
    picks, own = peers.empty(whole.spans, run, k), peers.own(run)
    if own:
        _select(ops, whole, run._replace(start=own.start), picks[: len(own)])
    return peers.all_gather(picks)[: run.stop - run.start]


def select_rows(
    ops: Ops,
    query: IndexQuery,
    keys: PagedCache,
    batch: Batch,
    k: int,
    peers: Peers | None = None,
    keep: Candidates | None = None,
    among: Candidates | None = None,
) -> torch.Tensor:
    """int32 [tokens, k]: each token's best request-local rows, and then -1.

    It also writes its best blocks to `keep`, which a later call on the same keys and batch may
    choose `among`. They are never gathered: a rank chooses for the same tokens in both calls.
    """
    whole = _Choosing(query, keys, batch.spans, keep, among)
    shared = [peers is not None and peers.share(run, keys.compress_ratio, k) for run in batch.runs]
    if peers is not None and shared == [True]:
        return _select_with_peers(ops, whole, batch.runs[0], k, peers)
    topk_indices = batch.spans.new_empty(len(batch.spans), k)
    for run, is_shared in zip(batch.runs, shared, strict=True):
        out = topk_indices[run.start : run.stop]
        if peers is not None and is_shared:
            out.copy_(_select_with_peers(ops, whole, run, k, peers))
        else:
            _select(ops, whole, run, out)
    return topk_indices
