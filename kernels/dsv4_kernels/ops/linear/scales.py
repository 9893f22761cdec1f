"""The block scales of an FP8 weight, as its kernels read them."""

import triton
import triton.language as tl


@triton.jit
def load_scales(scale_ptr, row, k, K, SIDE: tl.constexpr, BLOCK_K: tl.constexpr):
    """Of weights [..., BLOCK_K] from channel k on: one for each row, or for each weight."""
    scale_ptrs = scale_ptr + (row // SIDE * (K // SIDE) + k // SIDE)
    if SIDE >= BLOCK_K:
        scales = tl.load(scale_ptrs)
    else:
        few = tl.load(scale_ptrs + tl.arange(0, BLOCK_K // SIDE))
        many = tl.broadcast_to(few.reshape(few.numel, 1), (few.numel, SIDE))
        scales = many.reshape((scale_ptrs + tl.arange(0, BLOCK_K)).shape)
    return scales
