"""The indexer's top-k: exact, with one program a row and no sort.

It looks for a threshold that exactly k logits reach, in three stages that docs/kernels.md explains:

1. Filter a row that does not fit in registers down to a few candidates.
2. Search among those by interpolation, which usually takes a few counts.
3. After ties or infinities, bisect on distinct integer ranks, which cannot fail.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.index_logits import ROW_ALIGNMENT
from dsv4_kernels.tl_dims import SPAN_END, SPAN_SIZE

_MIN_RANK = constant(-(2**63))
_MARK_BITS = constant(30)
"""The bits of an int32 that a lane marks its finds in. They keep clear of the sign."""
_MIN_STEP, _MAX_STEP = constant(0.2), constant(0.8)
"""Where in its interval a guess may lie. So each guess removes at least a fifth of it."""
_MAX_GUESSES = constant(24)
"""A cap on wasted work, not on accuracy: stage 3 takes over, and needs at most 64 counts."""
_SPARSITY, _STRETCH = constant(8), constant(16)
"""A long row is first sampled: 64 bytes of every 512. If that misleads, all of it is read."""
_MIN_BLOCK = 4096
"""With at least 4k strided maxima, few values but those that set them reach the k-th largest."""
_MAX_PREFETCHED = constant(_MIN_BLOCK)
"""A larger block has as many loads in flight with no prefetch, and on gfx942 spills with one."""


def top_k_reference(
    logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor, compress_ratio: int
) -> None:
    """Fill int32 `out` [tokens, k] with each token's best columns, and then -1.

    A column stands for `compress_ratio` tokens. The lower one wins a tie, and NaN counts as minus
    infinity. Their order is left to the implementation, but is the same for the same logits.
    """
    num_keys = spans[:, dims.SPAN_END, None] // compress_ratio
    ignored = (torch.arange(logits.shape[1], device=out.device) >= num_keys) | logits.isnan()
    order = logits.masked_fill(ignored, -torch.inf).sort(dim=1, descending=True, stable=True)
    best = order.indices[:, : out.shape[1]].sort(1).values
    out.fill_(-1)
    out[:, : best.shape[1]] = torch.where(best < num_keys, best, -1)


@triton.jit
def _ranks(x, column):
    """Distinct int64s, in the order of preference.

    bits 63..32   the logit as a signed integer: its magnitude bits, negated if it is negative
    bits 31..0    2**31 - 1 - column, so that the lower column wins a tie
    """
    bits = tl.where(x == x, x, -float("inf")).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - column).to(tl.int64)


@triton.jit
def _load(row_ptr, column, num_keys):
    """The logits at `column`, and minus infinity past the row's end."""
    # Rows are padded, so the mask can keep to whole vectors.
    x = tl.load(row_ptr + column, column < tl.cdiv(num_keys, ROW_ALIGNMENT) * ROW_ALIGNMENT, 0.0)
    return tl.where(column < num_keys, x, -float("inf"))


@triton.jit
def _interpolate(x, size, k, max_count):
    """Stage 2. A threshold that k or more of `size` values reach, and whether `max_count` holds."""
    finite = tl.abs(x) < float("inf")
    low = tl.min(tl.where(finite, x, float("inf")))
    high = tl.max(tl.where(finite, x, -float("inf")))
    # How many values reach each end.
    at_low, at_high = size.to(tl.float32), tl.full((), 1.0, tl.float32)
    guesses = tl.full((), _MAX_GUESSES, tl.int32)
    while guesses > 0:
        step = (at_low - (k + max_count) / 2) / (at_low - at_high)
        step = tl.minimum(tl.maximum(step, _MIN_STEP), _MAX_STEP)
        guess = low + (high - low) * step
        count = tl.sum((x >= guess).to(tl.int32))
        low, at_low = tl.where(count >= k, guess, low), tl.where(count >= k, count, at_low)
        high, at_high = tl.where(count >= k, high, guess), tl.where(count >= k, at_high, count)
        guesses = tl.where((count >= k) & (count <= max_count), -1, guesses - 1)
    return low, guesses < 0


@triton.jit
def _bisect(ranks, row_ptr, num_keys, k):
    """Stage 3. The rank that exactly k reach, found a bit at a time from the top.

    It counts `ranks`, and with a `row_ptr` also the row's later columns.
    """
    BLOCK: tl.constexpr = ranks.shape[0]
    threshold = tl.full((), _MIN_RANK, tl.int64)
    bit = tl.full((), 63, tl.int64)
    while bit >= 0:
        guess = threshold ^ (tl.full((), 1, tl.int64) << bit)
        count = tl.sum((ranks >= guess).to(tl.int32))
        if row_ptr is not None:
            for block_start in range(BLOCK, num_keys, BLOCK):
                column = block_start + tl.arange(0, BLOCK)
                later = _ranks(_load(row_ptr, column, num_keys), column)
                count += tl.sum((later >= guess).to(tl.int32))
        threshold = tl.where(count >= k, guess, threshold)
        bit = tl.where(count == k, -1, bit - 1)
    return threshold


@triton.jit
def _store_columns(row_ptr, out_ptr, num_keys, threshold, capacity, BLOCK: tl.constexpr):
    """Store up to `capacity` columns that reach `threshold`, a logit or a rank. Count them all."""
    STAGES: tl.constexpr = 3 if BLOCK <= _MAX_PREFETCHED else 1
    lane = tl.arange(0, BLOCK)
    total = 0
    for first in range(0, num_keys, _MARK_BITS * BLOCK):
        # A prefix sum is dear, so one serves 30 blocks: a lane first sets a bit for each find.
        marks = tl.zeros((BLOCK,), tl.int32)
        found = tl.zeros((BLOCK,), tl.int32)
        num_blocks = tl.minimum(_MARK_BITS, tl.cdiv(num_keys - first, BLOCK))
        for block in tl.range(num_blocks, num_stages=STAGES):
            column = first + block * BLOCK + lane
            x = _load(row_ptr, column, num_keys)
            if threshold.dtype == tl.int64:
                kept = _ranks(x, column) >= threshold
            else:
                kept = x >= threshold
            marks |= tl.where(kept, 1 << block, 0)
            found += kept.to(tl.int32)
        place = total + tl.cumsum(found, 0) - found
        for i in range(tl.max(found)):
            lowest_bit = marks & -marks
            # Its index is its exponent as a float32.
            marked = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            fits = (lowest_bit != 0) & (place + i < capacity)
            tl.store(out_ptr + place + i, first + marked * BLOCK + lane, fits)
            marks ^= lowest_bit
        total += tl.sum(found)
    return total


@triton.jit
def _store_candidates(row_ptr, candidates_ptr, num_keys, k, sparsity, BLOCK: tl.constexpr):
    """Stage 1. Store up to BLOCK columns that may be among the best, and count all such columns.

    The threshold comes from one of every `sparsity` stretches of the row.
    """
    STAGES: tl.constexpr = 3 if BLOCK <= _MAX_PREFETCHED else 1
    lane = tl.arange(0, BLOCK)
    sample = lane // _STRETCH * _STRETCH * sparsity + lane % _STRETCH
    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    for block_start in tl.range(0, num_keys, BLOCK * sparsity, num_stages=STAGES):
        x = _load(row_ptr, block_start + sample, num_keys)
        maxima = tl.where(x > maxima, x, maxima)
    # A sample aims at about twice k in the whole row, which leaves room to miss on either side.
    least = tl.where(sparsity == 1, k, tl.cdiv(3 * k // 2, sparsity))
    size = tl.minimum(num_keys // sparsity, BLOCK)
    threshold, _ = _interpolate(maxima, size, least, least + least // 2)
    # What lies past the row reads as minus infinity, and must stay out.
    threshold = tl.where(threshold > -float("inf"), threshold, float("inf"))
    count = _store_columns(row_ptr, candidates_ptr, num_keys, threshold, BLOCK, BLOCK)
    tl.debug_barrier()  # Other lanes read these stores next.
    return count


@triton.jit
def _store_candidates_by_rank(row_ptr, candidates_ptr, num_keys, k, BLOCK: tl.constexpr):
    """Stage 1 again, for a row with many ties. Ranks have none, but cost more to compare."""
    lane = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), _MIN_RANK, tl.int64)
    for block_start in range(0, num_keys, BLOCK):
        column = block_start + lane
        maxima = tl.maximum(maxima, _ranks(_load(row_ptr, column, num_keys), column))
    threshold = _bisect(maxima, None, None, k)
    count = _store_columns(row_ptr, candidates_ptr, num_keys, threshold, BLOCK, BLOCK)
    tl.debug_barrier()  # Other lanes read these stores next.
    return count


@triton.jit
def _store_best(x, column, count, out_ptr, K: tl.constexpr):
    """Stages 2 and 3 for `count` logits in registers."""
    threshold, is_exact = _interpolate(x, count, K, K)
    if is_exact:
        taken = (x >= threshold).to(tl.int32)
    else:
        ranks = _ranks(x, column)
        taken = (ranks >= _bisect(ranks, None, None, K)).to(tl.int32)
    tl.store(out_ptr + tl.cumsum(taken, 0) - 1, column, taken == 1)


@triton.jit(do_not_specialize_on_alignment=["out_ptr"])
def _top_k_kernel(
    logits_ptr,
    logits_stride,
    width,
    spans_ptr,
    out_ptr,
    candidates_ptr,
    RATIO: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """logits [tokens, width] to out [tokens, K], by way of candidates [tokens, BLOCK].

    Grid: (tokens,). The module's docstring gives the method. If every row fits a block, there are
    no candidates, and the kernel needs far fewer registers.
    """
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * logits_stride
    out_ptr += token * K
    num_keys = tl.minimum(tl.load(spans_ptr + token * SPAN_SIZE + SPAN_END) // RATIO, width)
    lane = tl.arange(0, BLOCK)
    if num_keys <= K:
        tl.store(out_ptr + lane, tl.where(lane < num_keys, lane, -1), lane < K)
        return

    if candidates_ptr is None:
        if num_keys <= BLOCK // 2:
            half = tl.arange(0, BLOCK // 2)
            _store_best(_load(row_ptr, half, num_keys), half, num_keys, out_ptr, K)
        else:
            _store_best(_load(row_ptr, lane, num_keys), lane, num_keys, out_ptr, K)
    else:
        if num_keys <= BLOCK:
            x, column, count = _load(row_ptr, lane, num_keys), lane, num_keys
        else:
            candidates_ptr += token * BLOCK
            count, sparsity = 0, tl.where(num_keys >= 2 * BLOCK, _SPARSITY, 1)
            while (sparsity > 0) & ((count < K) | (count > BLOCK)):
                count = _store_candidates(row_ptr, candidates_ptr, num_keys, K, sparsity, BLOCK)
                # If it kept all or none, the row is ties, and reading all of it would not help.
                sparsity = tl.where((count == 0) | (count == num_keys), 0, sparsity // _SPARSITY)
            if (count < K) | (count > BLOCK):
                count = _store_candidates_by_rank(row_ptr, candidates_ptr, num_keys, K, BLOCK)
            # A spare lane's column lies past the row, so that it loses every tie.
            column = tl.load(candidates_ptr + lane, lane < count, num_keys)
            x = tl.load(row_ptr + column, lane < count, -float("inf"))
        if count <= BLOCK:
            _store_best(x, column, count, out_ptr, K)
        else:
            # Even that filter kept too many, so every step of the bisection reads the row.
            rank = _bisect(_ranks(_load(row_ptr, lane, num_keys), lane), row_ptr, num_keys, K)
            _store_columns(row_ptr, out_ptr, num_keys, rank, K, BLOCK)


def block_size(k: int) -> int:
    """The logits that a program holds at once."""
    return max(_MIN_BLOCK, 4 * dims.next_power_of_2(k))


def top_k_triton(
    gpu: Gpu, logits: torch.Tensor, spans: torch.Tensor, out: torch.Tensor, compress_ratio: int
) -> None:
    """float32 logits [tokens, width], whose rows may be strided, to int32 out [tokens, k]."""
    checks.shaped("logits", logits, torch.float32, len(out), None)
    checks.contiguous_rows(logits=logits)
    checks.contiguous(spans=spans, out=out)
    (num_tokens, k), width = out.shape, logits.shape[1]
    if width % ROW_ALIGNMENT.value:
        raise ValueError(f"rows of logits come in multiples of {ROW_ALIGNMENT.value}, not {width}")
    block, candidates, table = block_size(k), None, gpu.tiles.short_top_k
    if width > block:
        candidates, table = out.new_empty(num_tokens, block), gpu.tiles.top_k
    _top_k_kernel[(num_tokens,)](
        logits_ptr=logits,
        logits_stride=logits.stride(0),
        width=width,
        spans_ptr=spans,
        out_ptr=out,
        candidates_ptr=candidates,
        RATIO=compress_ratio,
        K=k,
        BLOCK=block,
        **gpu.launch_options(tiles.pick(table, num_tokens)),
    )
