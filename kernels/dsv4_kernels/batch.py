"""What the tokens of one step may see. One table serves every layer and cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

MIN_PREFILL_TOKENS = 64
"""From this many tokens on, a request's queries get launches of their own and share keys."""


class Run(NamedTuple):
    """Neighbouring tokens that one launch serves: one long prefill, or any short requests."""

    start: int
    stop: int
    max_seq_len: int
    """The exact length of `request`, or else a bound on the lengths in the run."""
    request: int | None = None
    """Set for a prefill: the tokens are then the newest ones of this request."""


class Batch(NamedTuple):
    spans: torch.Tensor
    """int32 [tokens, 4]. A token's span has these columns, which are all zero for padding:

    SPAN_REQUEST           its row in the block tables
    SPAN_FIRST, SPAN_END   the positions that bound its window; it also sees the first
                           SPAN_END // compress_ratio compressed rows
    SPAN_OFFSET            how many of its request's tokens come before it in this step
    """
    runs: tuple[Run, ...]
    window: int
    """The most window rows that a token sees."""


def split_runs(
    query_start_loc: Sequence[int], seq_lens: Sequence[int], num_tokens: int
) -> tuple[Run, ...]:
    """Cover the tokens with a run for each long request, and one for each stretch between."""
    runs, covered, max_seq_len = [], 0, 0
    for request, seq_len in enumerate(seq_lens):
        start, stop = query_start_loc[request], query_start_loc[request + 1]
        if stop - start < MIN_PREFILL_TOKENS:
            max_seq_len = max(max_seq_len, seq_len)
            continue
        runs += [Run(covered, start, max_seq_len), Run(start, stop, seq_len, request)]
        covered, max_seq_len = stop, 0
    runs.append(Run(covered, num_tokens, max_seq_len))
    return tuple(run for run in runs if run.start < run.stop)
