"""Sinkhorn's iteration on 4 x 4 matrices, each in the registers of one lane."""

import triton
import triton.language as tl

from dsv4_kernels.tl_dims import HC_MULT


@triton.jit
def _reciprocal(x):
    # rsqrt is one instruction, where a division is a dozen, and forty of these run end to end.
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _unstack(x):
    """[..., 4] as a tuple of four [...]. Splitting brings them into one lane."""
    even, odd = tl.split(tl.reshape(x, x.shape[:-1] + [2, 2]))  # noqa: RUF005
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _normalize(columns, own, other, eps, ROWS: tl.constexpr):
    """The new divisors of the rows, or of the columns, from their `own` and the `other` kind."""
    divisors = ()
    for i in tl.static_range(HC_MULT):
        # Row or column i sums to s = (total without eps) / own. Dividing it by s + eps multiplies
        # its divisor `own` by s + eps, which gives `total`.
        total = eps * own[i]
        for j in tl.static_range(HC_MULT):
            total += (columns[j][i] if ROWS else columns[i][j]) * _reciprocal(other[j])
        divisors += (total,)
    return divisors


@triton.jit
def store_sinkhorn(out_ptrs, mask, logits, eps, iterations):
    """Store the matrices of logits [tokens, 16] at out_ptrs [tokens], row by row.

    The entries never change: the matrix is entry[i, j] / (row_divisor[i] * column_divisor[j]).
    So a step takes 16 multiply-adds and 4 reciprocals, and passes nothing between lanes.
    """
    matrix = tl.reshape(logits, (logits.shape[0], HC_MULT, HC_MULT))
    matrix = tl.exp(matrix - tl.max(matrix, 2, keep_dims=True))
    whole = _unstack(matrix * _reciprocal(tl.sum(matrix, 2, keep_dims=True)) + eps)
    columns = (_unstack(whole[0]), _unstack(whole[1]), _unstack(whole[2]), _unstack(whole[3]))
    one = tl.full(mask.shape, 1.0, tl.float32)
    row_divisors = (one, one, one, one)
    column_divisors = _normalize(columns, row_divisors, row_divisors, eps, False)
    for _ in range(iterations - 1):
        row_divisors = _normalize(columns, row_divisors, column_divisors, eps, True)
        column_divisors = _normalize(columns, column_divisors, row_divisors, eps, False)
    for i in tl.static_range(HC_MULT):
        for j in tl.static_range(HC_MULT):
            entry = columns[j][i] * _reciprocal(row_divisors[i]) * _reciprocal(column_divisors[j])
            tl.store(out_ptrs + i * HC_MULT + j, entry, mask)
