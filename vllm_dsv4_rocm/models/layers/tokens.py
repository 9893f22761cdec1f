"""Which of a step's tokens a rank holds between its sublayers.

An all-reduce moves the bytes of a reduce-scatter and an all-gather. Between those two, a rank needs
only its own tokens, so in a long step it mixes and projects only those:

    whole    y ── all-reduce ─────► mHC, projections ─────────────────► sublayer
    shared   y ── reduce-scatter ─► mHC, projections ── all-gather ───► sublayer
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from vllm.v1.worker.ubatching import dbo_enabled

from dsv4_kernels.dims import cdiv
from vllm_dsv4_rocm.models.layers.linear import Output, finished
from vllm_dsv4_rocm.runtime.collectives import Collectives

_ROW_BYTES = 64
"""Gathered parts start at multiples of this, so Triton runs the binaries of contiguous ones."""


class Tokens:
    """Every rank holds them all."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def own(self, x: torch.Tensor) -> torch.Tensor:
        """From a tensor that every rank has whole."""
        return x

    def reduce(self, y: torch.Tensor) -> torch.Tensor:
        """From each rank's part of a sum for all tokens, the sum for this rank's."""
        return self._collectives.all_reduce(y)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """The inverse of `own`."""
        return x

    def gather_outputs(self, outputs: Sequence[Output]) -> Sequence[Output]:
        return outputs


class SharedTokens(Tokens):
    """Each rank holds an equal stretch. The last may end in rows of zeros."""

    def __init__(self, collectives: Collectives, num_tokens: int) -> None:
        super().__init__(collectives)
        self._num_tokens, self._share = num_tokens, cdiv(num_tokens, collectives.size)

    def _padded(self, x: torch.Tensor, rows: int) -> torch.Tensor:
        return x if len(x) == rows else torch.cat((x, x.new_zeros(rows - len(x), *x.shape[1:])))

    def own(self, x: torch.Tensor) -> torch.Tensor:
        start = self._collectives.rank * self._share
        return self._padded(x[start : start + self._share], self._share)

    def reduce(self, y: torch.Tensor) -> torch.Tensor:
        rows = self._share * self._collectives.size
        return self._collectives.reduce_scatter(self._padded(y, rows))

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        return self._collectives.all_gather(x)[: self._num_tokens]

    def gather_outputs(self, outputs: Sequence[Output]) -> Sequence[Output]:
        """In one collective, side by side. The results' rows are strided."""
        parts = [output() for output in outputs]
        halves = [part.view(torch.bfloat16) for part in parts]
        gaps = [-2 * each.shape[1] % _ROW_BYTES // 2 for each in halves]
        padded = [F.pad(x, (0, gap)) if gap else x for x, gap in zip(halves, gaps, strict=True)]
        wholes = self.gather(torch.cat(padded, 1)).split([each.shape[1] for each in padded], 1)
        return finished(
            tuple(
                whole.view(part.dtype)[:, : part.shape[1]]
                for whole, part in zip(wholes, parts, strict=True)
            )
        )


def of_step(collectives: Collectives, num_tokens: int) -> Tokens:
    # With tensor parallelism alone, overlapped halves take turns only at all-reduces.
    is_shared = num_tokens >= collectives.sharing.min_tokens and not dbo_enabled(
        "all-reduce-overlap"
    )
    return SharedTokens(collectives, num_tokens) if is_shared else Tokens(collectives)
