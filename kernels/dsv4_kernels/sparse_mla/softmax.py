"""The running softmax that the attention kernels share. Scores are in base 2."""

import math

import triton
import triton.language as tl

from dsv4_kernels.cache_layout import HEAD

LOG2_E = tl.constexpr(math.log2(math.e))
SCALE = tl.constexpr(HEAD.value**-0.5 * LOG2_E.value)
# Finite, so that a row with no keys never computes infinity minus infinity.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def advance(scores, remaining, picked, peak, total):
    """Take in [heads, keys] scores: their shares, the fade of all before, the new state.

    Only the first `remaining` keys count, and of those only the `picked` ones, if given.
    """
    # A branch also hides the second product from Triton, which would otherwise make
    # every group of four warps compute all of the first.
    if remaining < scores.shape[1]:
        scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < remaining, scores, -float("inf"))
    if picked is not None:
        scores = tl.where(picked[None, :], scores, -float("inf"))
    scores *= SCALE
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp2(peak - higher)
    shares = tl.exp2(scores - higher[:, None])
    return shares.to(tl.bfloat16), fade[:, None], higher, total * fade + tl.sum(shares, 1)


@triton.jit
def final_gain(peak, total, sinks):
    """What turns the running sum into the output, once the sink joins the denominator."""
    return tl.where(total > 0, 1 / (total + tl.exp2(sinks * LOG2_E - peak)), 0.0)
