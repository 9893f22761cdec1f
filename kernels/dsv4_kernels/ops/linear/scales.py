"""The block scales of an FP8 weight, as its kernels read them."""

import triton
import triton.language as tl


@triton.jit
def load_scales(
    scale_ptr, row, k, K, SIDE: tl.constexpr, BLOCK_K: tl.constexpr, AS_BF16: tl.constexpr = False
):
    """Of weights [..., BLOCK_K] from channel k on: one for each block that a row crosses.

    Small blocks' scales are powers of two, so their upper halves hold them whole. AMD's loops read
    them AS_BF16: for gfx950, Triton 3.8 would copy float32 straight to LDS, and fail to compile
    a tile with fewer scales than lanes.
    """
    offs = row // SIDE * (K // SIDE) + k // SIDE
    if SIDE < BLOCK_K:
        offs += tl.arange(0, BLOCK_K // SIDE)
        if AS_BF16:
            scale_ptr, offs = scale_ptr.to(tl.pointer_type(tl.bfloat16)), 2 * offs + 1
    return tl.load(scale_ptr + offs).to(tl.float32)


@triton.jit
def spread(scales, w):
    """From `load_scales` to factors of the weights `w`."""
    if scales.shape[-1] > 1:
        column = scales.reshape(scales.numel, 1)
        scales = tl.broadcast_to(column, (scales.numel, w.numel // scales.numel)).reshape(w.shape)
    return scales
