"""The online softmax that the attention kernels share, as in FlashAttention and in base 2.

m_i is each head's largest score so far, and l_i its sum of exp2(score - m_i).
"""

import math

import triton
import triton.language as tl

from dsv4_kernels import dims

LOG2_E = tl.constexpr(math.log2(math.e))
QK_SCALE = tl.constexpr(dims.HEAD_DIM**-0.5 * LOG2_E.value)
INITIAL_M = tl.constexpr(-1e30)
"""It is finite, so that a head with no keys never computes infinity minus infinity."""


@triton.jit
def update(scores, num_left, is_valid, m_i, l_i):
    """From scores [heads, keys] to p, the factor alpha for the sums so far, m_i and l_i.

    Only the first `num_left` keys count, and of those only the valid ones, if a mask is given.
    """
    # The branch also hides the second dot from Triton 3.6 and 3.8, which would otherwise make
    # every group of four warps compute all of the first. Keep it until `bench` says otherwise.
    if num_left < scores.shape[1]:
        scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < num_left, scores, -float("inf"))
    if is_valid is not None:
        scores = tl.where(is_valid[None, :], scores, -float("inf"))
    scores *= QK_SCALE
    m_new = tl.maximum(m_i, tl.max(scores, 1))
    alpha = tl.exp2(m_i - m_new)
    p = tl.exp2(scores - m_new[:, None])
    return p.to(tl.bfloat16), alpha[:, None], m_new, l_i * alpha + tl.sum(p, 1)


@triton.jit
def output_scale(m_i, l_i, sinks):
    """One over the denominator, which the sink joins. It is 0 for a head that saw no key."""
    return tl.where(l_i > 0, 1 / (l_i + tl.exp2(sinks * LOG2_E - m_i)), 0.0)
