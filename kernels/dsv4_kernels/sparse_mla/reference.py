"""The arguments of sparse MLA, and the definition of its result."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from dsv4_kernels import cache_layout, rope
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.cache_layout import HEAD, Pages

_VALUES = 1 << 24


class Queries(NamedTuple):
    q: torch.Tensor
    """BF16 [tokens, heads, 512], normalised and rotated."""
    sinks: torch.Tensor
    """float32 [heads]: a score with no value."""
    positions: torch.Tensor
    angles: torch.Tensor


class Keys(NamedTuple):
    window: Pages
    compressed: Pages | None = None
    ratio: int = 1
    picks: torch.Tensor | None = None
    """int32 [tokens, k] compressed rows, with any -1 last. None means every row seen."""

    def most_compressed(self, run: Run) -> int:
        """A bound on the compressed rows that one token of `run` attends to."""
        if self.compressed is None:
            return 0
        rows = run.context // self.ratio
        return rows if self.picks is None else min(rows, self.picks.shape[1])


def _visible(keys: Keys, batch: Batch, run: Run, some: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows [tokens, n, 512] that some tokens might see, and which of them they do."""
    request, first, end, _ = batch.spans[some, :, None].long().unbind(1)
    rows = first + torch.arange(batch.window, device=end.device)
    values, live = [_read(keys.window, request, rows)], [rows < end]
    if keys.compressed is not None:
        count = keys.most_compressed(run)
        if keys.picks is None:
            rows = torch.arange(count, device=end.device).expand(len(end), -1)
        else:
            rows = keys.picks[some, :count].long()
        values.append(_read(keys.compressed, request, rows))
        live.append((rows >= 0) & (rows < end // keys.ratio))
    return torch.cat(values, 1), torch.cat(live, 1)


def _read(cache: Pages, requests: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    slots = cache.slots_of(requests, rows)
    if not slots.is_cpu:
        return cache_layout.read_rows(cache, slots)
    # Neighbouring tokens share most rows, and a CPU can list them without a wait.
    distinct, places = slots.unique(return_inverse=True)
    return cache_layout.read_rows(cache, distinct)[places]


def terms(
    queries: Queries, keys: Keys, batch: Batch
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Some tokens at a time, with the shares and the values whose product is their attention."""
    for run in batch.runs:
        step = max(1, _VALUES // (HEAD.value * (batch.window + keys.most_compressed(run))))
        for start in range(run.start, run.stop, step):
            some = slice(start, min(start + step, run.stop))
            values, live = _visible(keys, batch, run, some)
            values.masked_fill_(~live[:, :, None], 0)
            scores = queries.q[some].float() @ values.mT * HEAD.value**-0.5
            scores = scores.masked_fill(~live[:, None], -torch.inf)
            sinks = queries.sinks.clamp(min=-1e30).expand(len(scores), -1)
            shares = torch.cat((scores, sinks[:, :, None]), 2).softmax(2)[:, :, :-1]
            yield some, shares, values


def sparse_mla_reference(queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor) -> None:
    """Fill the rows of `out` that the batch's runs cover. A token that sees nothing gets 0."""
    for some, shares, values in terms(queries, keys, batch):
        out[some] = rope.rotate(
            shares @ values, queries.positions[some], queries.angles, inverse=True
        )
