"""The indexer's top-k: exact, with one program a row and no sort.

A row that fits in registers is cut by searching for a floor that k values reach. A longer
one is first thinned: the k-th largest of its strided maxima is a floor that few values clear.
Ties and infinities fall to a slower bisection that cannot fail.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.batch import END, SPAN
from dsv4_kernels.device import Target
from dsv4_kernels.index_logits import RATIO, ROW_STEP

_LOWEST = tl.constexpr(-(2**63))
_MARKS = tl.constexpr(30)
_GUESSES = tl.constexpr(24)
_SMALLEST_BLOCK = 4096


def top_k_reference(logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor) -> None:
    """Fill int32 `out` [tokens, k] with each token's best columns, and then -1.

    The lower column wins a tie, and NaN counts as minus infinity. The order of the columns
    is left to the implementation, but is the same for the same logits.
    """
    width = logits.shape[1]
    seen = spans[:, END.value, None] // RATIO.value
    ignored = (torch.arange(width, device=out.device) >= seen) | logits.isnan()
    order = logits.masked_fill(ignored, -torch.inf).sort(dim=1, descending=True, stable=True)
    best = order.indices[:, : out.shape[1]].sort(1).values
    out.fill_(-1)
    out[:, : best.shape[1]] = torch.where(best < seen, best, -1)


@triton.jit
def _keys(x, column):
    """Distinct integers, in the order of preference."""
    bits = tl.where(x == x, x, -float("inf")).to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (rank.to(tl.int64) << 32) | (0x7FFFFFFF - column).to(tl.int64)


@triton.jit
def _load(row_ptr, column, stop):
    # Rows are padded, so the mask can keep to whole vectors.
    x = tl.load(row_ptr + column, column < tl.cdiv(stop, ROW_STEP) * ROW_STEP, 0.0)
    return tl.where(column < stop, x, -float("inf"))


@triton.jit
def _guess(x, size, k, enough):
    """Interpolate towards a floor that k to `enough` of `size` values reach. Say if it does."""
    finite = tl.abs(x) < float("inf")
    low = tl.min(tl.where(finite, x, float("inf")))
    high = tl.max(tl.where(finite, x, -float("inf")))
    at_low, at_high = size.to(tl.float32), tl.full((), 1.0, tl.float32)
    guesses = tl.full((), _GUESSES, tl.int32)
    while guesses > 0:
        # Keeping off the ends stops a lopsided distribution from stalling the search.
        share = tl.minimum(tl.maximum((at_low - (k + enough) / 2) / (at_low - at_high), 0.2), 0.8)
        trial = low + (high - low) * share
        count = tl.sum((x >= trial).to(tl.int32))
        low, at_low = tl.where(count >= k, trial, low), tl.where(count >= k, count, at_low)
        high, at_high = tl.where(count >= k, high, trial), tl.where(count >= k, at_high, count)
        guesses = tl.where((count >= k) & (count <= enough), -1, guesses - 1)
    return low, guesses < 0


@triton.jit
def _cut(keys, row_ptr, stop, k):
    """A floor that exactly k reach, among `keys` and the row's later columns before `stop`."""
    BLOCK: tl.constexpr = keys.shape[0]
    floor = tl.full((), _LOWEST, tl.int64)
    bit = tl.full((), 63, tl.int64)
    while bit >= 0:
        trial = floor ^ (tl.full((), 1, tl.int64) << bit)
        count = tl.sum((keys >= trial).to(tl.int32))
        if stop is not None:
            for done in range(BLOCK, stop, BLOCK):
                column = done + tl.arange(0, BLOCK)
                count += tl.sum((_keys(_load(row_ptr, column, stop), column) >= trial).to(tl.int32))
        floor = tl.where(count >= k, trial, floor)
        bit = tl.where(count == k, -1, bit - 1)
    return floor


@triton.jit
def _collect(row_ptr, out_ptr, stop, floor, room, BLOCK: tl.constexpr):
    """List up to `room` columns whose logit, or else whose key, reaches `floor`. Count them all."""
    lane = tl.arange(0, BLOCK)
    total = 0
    for first in range(0, stop, _MARKS * BLOCK):
        # A prefix sum is dear, so each lane first marks its finds in the bits of an integer.
        marks = tl.zeros((BLOCK,), tl.int32)
        found = tl.zeros((BLOCK,), tl.int32)
        for step in tl.range(tl.minimum(_MARKS, tl.cdiv(stop - first, BLOCK)), num_stages=3):
            column = first + step * BLOCK + lane
            x = _load(row_ptr, column, stop)
            if floor.dtype == tl.int64:
                kept = _keys(x, column) >= floor
            else:
                kept = x >= floor
            marks |= tl.where(kept, 1 << step, 0)
            found += kept.to(tl.int32)
        place = total + tl.cumsum(found, 0) - found
        for i in range(tl.max(found)):
            lowest = marks & -marks
            marked = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            fits = (lowest != 0) & (place + i < room)
            tl.store(out_ptr + place + i, first + marked * BLOCK + lane, fits)
            marks ^= lowest
        total += tl.sum(found)
    return total


@triton.jit
def _thin(row_ptr, spare_ptr, seen, k, BLOCK: tl.constexpr):
    """List up to BLOCK columns that may be among the best, and count all such columns."""
    lane = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    for done in tl.range(0, seen, BLOCK, num_stages=3):
        x = _load(row_ptr, done + lane, seen)
        maxima = tl.where(x > maxima, x, maxima)
    floor, _ = _guess(maxima, tl.full((), BLOCK, tl.int32), k, k + k // 2)
    # What lies past the row reads as minus infinity, and must stay out.
    floor = tl.where(floor > -float("inf"), floor, float("inf"))
    count = _collect(row_ptr, spare_ptr, seen, floor, BLOCK, BLOCK)
    tl.debug_barrier()
    return count


@triton.jit(do_not_specialize_on_alignment=["out_ptr"])
def _top_k_kernel(
    logits_ptr, row_stride, width, spans_ptr, out_ptr, spare_ptr,
    K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * row_stride
    out_ptr += token * K
    seen = tl.minimum(tl.load(spans_ptr + token * SPAN + END) // RATIO, width)
    lane = tl.arange(0, BLOCK)
    if seen <= K:
        tl.store(out_ptr + lane, tl.where(lane < seen, lane, -1), lane < K)
        return

    if seen <= BLOCK:
        x, column, count = _load(row_ptr, lane, seen), lane, seen
    else:
        spare_ptr += token * BLOCK
        count = _thin(row_ptr, spare_ptr, seen, K, BLOCK)
        column = tl.load(spare_ptr + lane, lane < count, 0)
        x = tl.load(row_ptr + column, lane < count, -float("inf"))
    if (count >= K) & (count <= BLOCK):
        floor, exact = _guess(x, count, K, K)
        if exact:
            taken = (x >= floor).to(tl.int32)
        else:
            keys = _keys(x, column)
            taken = (keys >= _cut(keys, None, None, K)).to(tl.int32)
        tl.store(out_ptr + tl.cumsum(taken, 0) - 1, column, taken == 1)
    else:
        # Thinning failed, so every step of the bisection reads the whole row.
        key = _cut(_keys(_load(row_ptr, lane, seen), lane), row_ptr, seen, K)
        _collect(row_ptr, out_ptr, seen, key, K, BLOCK)


def top_k(logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor, *, target: Target) -> None:
    """logits: float32 [tokens, width], rows may be strided. out: int32 [tokens, k].

    Grid: (tokens,). Matches `top_k_reference`.
    """
    checks.shaped("logits", logits, torch.float32, len(out), None)
    checks.dense_rows(logits=logits)
    checks.dense(spans=spans, out=out)
    (tokens, k), width = out.shape, logits.shape[1]
    if width % ROW_STEP.value:
        raise ValueError(f"rows of logits come in multiples of {ROW_STEP.value}, not {width}")
    block = max(_SMALLEST_BLOCK, 4 * triton.next_power_of_2(k))
    spare = out.new_empty(tokens if width > block else 1, block)
    _top_k_kernel[(tokens,)](
        logits, row_stride=logits.stride(0), width=width, spans_ptr=spans, out_ptr=out,
        spare_ptr=spare, K=k, BLOCK=block, **target.tile("top_k", tokens),
    )  # fmt: skip
