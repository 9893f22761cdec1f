"""What the tokens of one step may see. One table serves every layer and cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels.device import Target

# The columns of a span. FIRST and END bound the token's window, as positions; a token sees
# END // ratio compressed rows. OFFSET counts its request's earlier tokens in this step.
# Padding tokens have all four at zero.
REQUEST, FIRST, END, OFFSET = (tl.constexpr(column) for column in range(4))
SPAN = tl.constexpr(4)

LONG_RUN = 64
"""From this many tokens on, a request's queries get launches of their own and share keys."""

_BLOCK = 1024


class Run(NamedTuple):
    """Neighbouring tokens that one launch serves."""

    start: int
    stop: int
    context: int
    """The sequence length of `request`, or else a bound on the lengths in the run."""
    request: int | None = None
    """Set when the tokens are the newest ones of a single request."""


class Batch(NamedTuple):
    spans: torch.Tensor
    """int32 [tokens, 4]."""
    runs: tuple[Run, ...]
    window: int
    """The most window rows that a token sees."""


def split_runs(starts: Sequence[int], lengths: Sequence[int], tokens: int) -> tuple[Run, ...]:
    """Cover `tokens` with a run for each long request and one for each stretch between."""
    runs, done, context = [], 0, 0
    for request, length in enumerate(lengths):
        start, stop = starts[request], starts[request + 1]
        if stop - start < LONG_RUN:
            context = max(context, length)
            continue
        runs += [Run(done, start, context), Run(start, stop, length, request)]
        done, context = stop, 0
    runs.append(Run(done, tokens, context))
    return tuple(run for run in runs if run.start < run.stop)


def fill_spans_reference(
    spans: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    floors: torch.Tensor,
    window: int,
    causal: bool,
) -> None:
    """Describe each token from its request's first token, length and earliest cached position.

    Without `causal`, all of a request's tokens see one another and a full window before them.
    A token with a negative slot is padding.
    """
    token = torch.arange(len(spans), device=spans.device, dtype=starts.dtype)
    request = torch.searchsorted(starts[1:], token, right=True).clamp(max=len(lengths) - 1)
    offset = token - starts[request]
    past = lengths[request] - (starts[request + 1] - starts[request])
    end = past + offset + 1 if causal else lengths[request]
    first = torch.maximum((end if causal else past) - window, floors[request])
    live = (token < starts[len(lengths)]) & (slots[: len(spans)] >= 0)
    spans.copy_(torch.stack((request, first, end, offset), 1) * live[:, None])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots_ptr"])
def _spans_kernel(
    spans_ptr, starts_ptr, lengths_ptr, slots_ptr, floors_ptr, tokens, window,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    # One more program clears the padding after the last request.
    real = request < tl.num_programs(0) - 1
    start = tl.load(starts_ptr + request)
    stop = tl.minimum(tl.load(starts_ptr + request + 1, real, tokens), tokens)
    length = tl.load(lengths_ptr + request, real, 0)
    floor = tl.load(floors_ptr + request, real, 0)
    past = length - (stop - start)
    column = tl.arange(0, SPAN)[None, :]
    for done in range(0, stop - start, BLOCK):
        offset = done + tl.arange(0, BLOCK)[:, None]
        inside = start + offset < stop
        live = tl.load(slots_ptr + start + offset, inside & real, -1) >= 0
        end = past + offset + 1 if CAUSAL else length
        first = tl.maximum((end if CAUSAL else past) - window, floor)
        span = tl.where(column == END, end, offset)
        span = tl.where(column == REQUEST, request, tl.where(column == FIRST, first, span))
        tl.store(spans_ptr + (start + offset) * SPAN + column, tl.where(live, span, 0), inside)


def fill_spans(
    spans: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    floors: torch.Tensor,
    window: int,
    causal: bool,
    *,
    target: Target,
) -> None:
    _spans_kernel[(len(lengths) + 1,)](
        spans, starts, lengths, slots, floors, len(spans), window, causal, _BLOCK
    )
