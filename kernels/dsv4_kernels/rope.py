"""RoPE on a row's last 64 channels, in adjacent pairs (the GPT-J style).

A row of vLLM's `cos_sin_cache` is 32 cosines and then 32 sines, in float32.
"""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims
from dsv4_kernels.tl_dims import ROPE_DIM


def rotate(
    x: torch.Tensor, positions: torch.Tensor, cos_sin_cache: torch.Tensor, inverse: bool = False
) -> torch.Tensor:
    """Rotate [tokens, ..., channels]. The result is float32."""
    x = x.float()
    cos_sin = cos_sin_cache[positions].view(len(x), *[1] * (x.ndim - 2), dims.ROPE_DIM)
    cos, sin = cos_sin.chunk(2, -1)
    sin = -sin if inverse else sin
    nope, pairs = x.split((x.shape[-1] - dims.ROPE_DIM, dims.ROPE_DIM), -1)
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    rotated = torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1)
    return torch.cat((nope, rotated.flatten(-2)), -1)


@triton.jit
def rotate_tile(x, cos_sin_ptr, position, INVERSE: tl.constexpr = False):
    """`rotate` for a float32 [rows, channels] tile at one position."""
    NUM_ROWS: tl.constexpr = x.shape[0]
    DIM: tl.constexpr = x.shape[1]
    # A pair's number is negative for the channels that do not rotate.
    pair = tl.arange(0, DIM // 2)[None, :] - (DIM - ROPE_DIM) // 2
    cos_ptrs = cos_sin_ptr + position.to(tl.int64) * ROPE_DIM + pair
    cos = tl.load(cos_ptrs, pair >= 0, 1.0)
    sin = tl.load(cos_ptrs + ROPE_DIM // 2, pair >= 0, 0.0)
    if INVERSE:
        sin = -sin
    even, odd = tl.split(tl.reshape(x, (NUM_ROWS, DIM // 2, 2)))
    # The channels that do not rotate are selected. Multiplying would turn their -0 into 0, which
    # is another FP8 byte.
    new_even = tl.where(pair >= 0, tl.fma(even, cos, -(odd * sin)), even)
    new_odd = tl.where(pair >= 0, tl.fma(even, sin, odd * cos), odd)
    return tl.reshape(tl.join(new_even, new_odd), (NUM_ROWS, DIM))
