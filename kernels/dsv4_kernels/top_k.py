"""The indexer's top-k: exact, with one program a row and no sort.

A row that fits in registers is cut by bisecting on its values' bits. A longer one is first
thinned: the k-th largest of its strided maxima is a floor that few values clear.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.batch import END, SPAN
from dsv4_kernels.device import Target
from dsv4_kernels.index_logits import RATIO, ROW_STEP

_LOWEST = tl.constexpr(-(2**31))
_SMALLEST_BLOCK = 4096


def top_k_reference(logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor) -> None:
    """Fill int32 `out` [tokens, k] with each token's best columns, ascending and then -1.

    The lower column wins a tie, and NaN counts as minus infinity.
    """
    width = logits.shape[1]
    seen = spans[:, END.value, None] // RATIO.value
    ignored = (torch.arange(width, device=out.device) >= seen) | logits.isnan()
    order = logits.masked_fill(ignored, -torch.inf).sort(dim=1, descending=True, stable=True)
    best = order.indices[:, : out.shape[1]].sort(1).values
    out.fill_(-1)
    out[:, : best.shape[1]] = torch.where(best < seen, best, -1)


@triton.jit
def _rank(x, live):
    """Integers in the order of the logits. What is not live ranks under everything."""
    bits = tl.where(x == x, x, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(live, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _LOWEST)


@triton.jit
def _ranks(row_ptr, column, stop):
    # Rows are padded, so the mask can keep to whole vectors.
    x = tl.load(row_ptr + column, column < tl.cdiv(stop, ROW_STEP) * ROW_STEP, 0.0)
    return _rank(x, column < stop)


@triton.jit
def _count(ranks, row_ptr, stop, floor):
    """How many reach `floor`, among `ranks` and the row's later columns before `stop`."""
    BLOCK: tl.constexpr = ranks.shape[0]
    count = tl.sum((ranks >= floor).to(tl.int32))
    for done in range(BLOCK, stop, BLOCK):
        column = done + tl.arange(0, BLOCK)
        count += tl.sum((_ranks(row_ptr, column, stop) >= floor).to(tl.int32))
    return count


@triton.jit
def _cut(ranks, row_ptr, stop, k, enough):
    """A floor that k to `enough` values reach, or else the highest that k reach; and its count."""
    floor = tl.full((), _LOWEST, tl.int32)
    count = tl.full((), 2**31 - 1, tl.int32)
    bit = tl.full((), 31, tl.int32)
    while (bit >= 0) & (count > enough):
        trial = floor ^ (1 << bit)
        reached = _count(ranks, row_ptr, stop, trial)
        floor = tl.where(reached >= k, trial, floor)
        count = tl.where(reached >= k, reached, count)
        bit -= 1
    return floor, count


@triton.jit
def _emit(out_ptr, columns, ranks, floor, ties, written):
    """Append the columns above `floor`, and the first `ties` on it."""
    level = (ranks == floor).to(tl.int32)
    taken = ranks > floor
    if tl.sum(level) > ties:
        taken |= (level == 1) & (tl.cumsum(level, 0) <= ties)
    else:
        taken |= level == 1
    tl.store(out_ptr + written + tl.cumsum(taken.to(tl.int32), 0) - 1, columns, taken)
    return ties - tl.sum(level), written + tl.sum(taken.to(tl.int32))


@triton.jit
def _thin(row_ptr, spare_ptr, seen, k, BLOCK: tl.constexpr):
    """List up to BLOCK columns that may be among the best, and count all such columns."""
    lane = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), _LOWEST, tl.int32)
    for done in tl.range(0, seen, BLOCK, num_stages=3):
        maxima = tl.maximum(maxima, _ranks(row_ptr, done + lane, seen))
    floor, _ = _cut(maxima, row_ptr, 0, k, k + k // 2)
    count = 0
    for done in tl.range(0, seen, BLOCK, num_stages=3):
        kept = _ranks(row_ptr, done + lane, seen) >= floor
        place = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(spare_ptr + place, done + lane, kept & (place < BLOCK))
        count += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit(do_not_specialize_on_alignment=["out_ptr"])
def _top_k_kernel(
    logits_ptr, width, spans_ptr, out_ptr, spare_ptr, K: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * width
    out_ptr += token * K
    seen = tl.minimum(tl.load(spans_ptr + token * SPAN + END) // RATIO, width)
    columns = tl.arange(0, BLOCK)
    if seen <= K:
        tl.store(out_ptr + columns, tl.where(columns < seen, columns, -1), columns < K)
        return

    ranks = _ranks(row_ptr, columns, seen)
    stop = seen
    if seen > BLOCK:
        spare_ptr += token * tl.minimum(width, BLOCK)
        count = _thin(row_ptr, spare_ptr, seen, K, BLOCK)
        # Mass ties can defeat the floor. Each pass below then reads the whole row.
        if count <= BLOCK:
            live = columns < count
            columns = tl.load(spare_ptr + columns, live, 0)
            ranks = _rank(tl.load(row_ptr + columns), live)
            stop = tl.zeros_like(seen)
    floor, count = _cut(ranks, row_ptr, stop, K, K)
    ties = count
    if count > K:
        ties = K - _count(ranks, row_ptr, stop, floor + 1)
    ties, written = _emit(out_ptr, columns, ranks, floor, ties, 0)
    for done in range(BLOCK, stop, BLOCK):
        later = done + tl.arange(0, BLOCK)
        later_ranks = _ranks(row_ptr, later, stop)
        ties, written = _emit(out_ptr, later, later_ranks, floor, ties, written)


def top_k(logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor, *, target: Target) -> None:
    checks.shaped("logits", logits, torch.float32, len(out), None)
    checks.dense(logits=logits, spans=spans, out=out)
    (tokens, k), width = out.shape, logits.shape[1]
    if width % ROW_STEP.value:
        raise ValueError(f"rows of logits come in multiples of {ROW_STEP.value}, not {width}")
    block = max(_SMALLEST_BLOCK, 4 * triton.next_power_of_2(k))
    spare = out.new_empty(tokens, min(width, block))
    _top_k_kernel[(tokens,)](logits, width, spans, out, spare, k, block, num_warps=8)
