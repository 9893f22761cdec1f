"""The block scales of an FP8 weight, as its kernels read them."""

import triton
import triton.language as tl


@triton.jit
def load_scales(scale_ptr, row, k, K, SIDE: tl.constexpr, BLOCK_K: tl.constexpr):
    """Of weights [..., BLOCK_K] from channel k on: one for each block that a row crosses."""
    scale_ptrs = scale_ptr + (row // SIDE * (K // SIDE) + k // SIDE)
    if SIDE < BLOCK_K:
        scale_ptrs += tl.arange(0, BLOCK_K // SIDE)
    return tl.load(scale_ptrs)


@triton.jit
def spread(scales, w):
    """From `load_scales` to factors of the weights `w`."""
    if scales.shape[-1] > 1:
        column = scales.reshape(scales.numel, 1)
        scales = tl.broadcast_to(column, (scales.numel, w.numel // scales.numel)).reshape(w.shape)
    return scales
