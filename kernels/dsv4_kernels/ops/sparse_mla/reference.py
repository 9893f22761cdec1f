"""The arguments of sparse MLA, and the definition of its result."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from dsv4_kernels import dims, kv_cache, rope
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.kv_cache import PagedCache

_REFERENCE_VALUES = 1 << 24
"""The reference works on this many at a time."""


class Queries(NamedTuple):
    q: torch.Tensor
    """BF16 [tokens, heads, 512], normalised and rotated."""
    sinks: torch.Tensor
    """float32 [heads]: a score with no value."""
    positions: torch.Tensor
    cos_sin_cache: torch.Tensor


class CompressedKeys(NamedTuple):
    cache: PagedCache
    topk_indices: torch.Tensor | None = None
    """int32 [tokens, k]: the indexer's distinct rows, with any -1 last.

    A token that sees at most k rows lists them all. None means every visible row.
    """


class Keys(NamedTuple):
    window: PagedCache
    compressed: CompressedKeys | None = None

    @property
    def compress_ratio(self) -> int | None:
        return None if self.compressed is None else self.compressed.cache.compress_ratio

    @property
    def topk_indices(self) -> torch.Tensor | None:
        return None if self.compressed is None else self.compressed.topk_indices

    @property
    def top_k(self) -> int:
        """The indices for each token, or 0 with no indexer."""
        return 0 if self.topk_indices is None else self.topk_indices.shape[1]

    def max_compressed(self, run: Run) -> int:
        """A bound on the compressed rows that one token of `run` attends to."""
        if self.compressed is None:
            return 0
        rows = run.max_seq_len // self.compressed.cache.compress_ratio
        return rows if self.topk_indices is None else min(rows, self.top_k)


def _candidates(
    keys: Keys, batch: Batch, run: Run, chunk: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows [tokens, n, 512] that a chunk of tokens might see, and which of them they do."""
    request, first, end, _ = batch.spans[chunk, :, None].long().unbind(1)
    rows = first + torch.arange(batch.window, device=end.device)
    values, visible = [_read(keys.window, request, rows)], [rows < end]
    if keys.compressed is not None:
        count = keys.max_compressed(run)
        if keys.topk_indices is None:
            rows = torch.arange(count, device=end.device).expand(len(end), -1)
        else:
            rows = keys.topk_indices[chunk, :count].long()
        values.append(_read(keys.compressed.cache, request, rows))
        visible.append((rows >= 0) & (rows < end // keys.compressed.cache.compress_ratio))
    return torch.cat(values, 1), torch.cat(visible, 1)


def _read(cache: PagedCache, requests: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    slots = cache.slots_of(requests, rows)
    if not slots.is_cpu:
        return kv_cache.read_rows(cache, slots)
    # Neighbouring tokens share most rows, and a CPU can list them without a wait.
    distinct, places = slots.unique(return_inverse=True)
    return kv_cache.read_rows(cache, distinct)[places]


def probabilities_and_values(
    queries: Queries, keys: Keys, batch: Batch
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """A chunk of tokens at a time, with the p and v whose product is their attention."""
    for run in batch.runs:
        values_per_token = dims.HEAD_DIM * (batch.window + keys.max_compressed(run))
        chunk_size = max(1, _REFERENCE_VALUES // values_per_token)
        for start in range(run.start, run.stop, chunk_size):
            chunk = slice(start, min(start + chunk_size, run.stop))
            values, visible = _candidates(keys, batch, run, chunk)
            values.masked_fill_(~visible[:, :, None], 0)
            scores = queries.q[chunk].float() @ values.mT * dims.HEAD_DIM**-0.5
            scores = scores.masked_fill(~visible[:, None], -torch.inf)
            sinks = queries.sinks.clamp(-1e30, 1e30).expand(len(scores), -1)
            p = torch.cat((scores, sinks[:, :, None]), 2).softmax(2)[:, :, :-1]
            yield chunk, p, values


def sparse_mla_reference(queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor) -> None:
    """Fill the rows of `out` that the batch's runs cover. A token that sees nothing gets 0."""
    for chunk, p, values in probabilities_and_values(queries, keys, batch):
        positions = queries.positions[chunk]
        out[chunk] = rope.rotate(p @ values, positions, queries.cos_sin_cache, inverse=True)
