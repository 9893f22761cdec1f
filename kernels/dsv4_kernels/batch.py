"""What the tokens of one step may see. One table serves every layer and cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

MIN_PREFILL_TOKENS = 64
"""From this many tokens on, a request is a prefill, and its queries share keys."""
MAX_LOGITS_BYTES = 128 << 20
"""The most logits that the indexer holds at once, with a key for every four tokens."""
MAX_PREFILLS = 128
"""The most prefills in one run."""
MAX_JOINT_CONTEXT = 1 << 18
"""The most that the lengths of several prefills in one run add up to. It bounds their rows."""


def max_logits_bytes(compress_ratio: int) -> int:
    """Finer keys get more, so that top-k has as many rows to fill the GPU: 128 at a million."""
    return MAX_LOGITS_BYTES * max(1, 4 // compress_ratio)


class Prefills(NamedTuple):
    """The requests of one run, each of which brings its newest tokens."""

    table: torch.Tensor
    """int32 [requests, 5], with these columns:

    PREFILL_REQUEST               its row in the block tables
    PREFILL_START, PREFILL_STOP   its tokens, counted from the start of the run
    PREFILL_SEQ_LEN               its exact length, with those tokens
    PREFILL_CONTEXT               the sum of the lengths before it
    """
    max_query_len: int
    context: int
    """The sum of all the lengths."""


class Run(NamedTuple):
    """Neighbouring tokens that the same launches serve: prefills, or any short requests."""

    start: int
    stop: int
    max_seq_len: int
    """A bound on the lengths in the run."""
    prefills: Prefills | None = None
    query_len: int = 1
    """The tokens that a short request usually has, with its drafts. It steers only the speed."""

    @property
    def num_prefills(self) -> int:
        return 0 if self.prefills is None else self.prefills.table.shape[0]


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


class Request(NamedTuple):
    row: int
    """In the block tables."""
    start: int
    stop: int
    seq_len: int


def prefill_run(requests: Sequence[Request], device: torch.device) -> Run:
    """The run of some neighbouring prefills. Its table is copied with no wait for the GPU."""
    first, rows, context = requests[0].start, [], 0
    for request in requests:
        rows.append(
            (request.row, request.start - first, request.stop - first, request.seq_len, context)
        )
        context += request.seq_len
    table = torch.tensor(rows, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    max_query_len = max(request.stop - request.start for request in requests)
    prefills = Prefills(table.to(device, non_blocking=True), max_query_len, context)
    return Run(first, requests[-1].stop, max(request.seq_len for request in requests), prefills)


def _groups(prefills: Sequence[Request]) -> list[list[Request]]:
    """Join neighbours for as long as their logits and rows fit the scratch."""
    groups: list[list[Request]] = []
    context = longest = 0
    for request in prefills:
        context, longest = context + request.seq_len, max(longest, request.seq_len)
        group = groups[-1] if groups else [request]
        # A float32 for every four tokens of context.
        logits_bytes = (request.stop - group[0].start) * longest
        fits = context <= MAX_JOINT_CONTEXT and logits_bytes <= MAX_LOGITS_BYTES
        if groups and fits and len(group) < MAX_PREFILLS:
            group.append(request)
        else:
            groups.append([request])
            context = longest = request.seq_len
    return groups


def split_runs(
    query_start_loc: Sequence[int],
    seq_lens: Sequence[int],
    num_tokens: int,
    device: torch.device,
    decode_query_len: int = 1,
) -> tuple[Run, ...]:
    """Cover the tokens with runs of prefills, and a run for each stretch between.

    A request of up to `decode_query_len` tokens may be verifying drafts. The host then knows only
    a bound on its length, and not always its tokens. It is never a prefill, whose table is exact.

    vLLM sorts a step's requests by their tokens, so there are usually at most two runs.
    """
    min_tokens = max(MIN_PREFILL_TOKENS, decode_query_len + 1)
    requests = [
        Request(row, query_start_loc[row], query_start_loc[row + 1], seq_len)
        for row, seq_len in enumerate(seq_lens)
    ]
    padding = Request(0, query_start_loc[len(seq_lens)], num_tokens, 0)
    runs = []
    for are_prefills, neighbours in itertools.groupby(
        [*requests, padding],
        lambda each: each is not padding and each.stop - each.start >= min_tokens,
    ):
        stretch = list(neighbours)
        if are_prefills:
            runs += [prefill_run(group, device) for group in _groups(stretch)]
        elif stretch[0].start < stretch[-1].stop:
            longest = max(request.seq_len for request in stretch)
            runs.append(Run(stretch[0].start, stretch[-1].stop, longest, None, decode_query_len))
    return tuple(runs)
