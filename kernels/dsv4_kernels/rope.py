"""Rotary embedding of a row's last 64 channels, in adjacent pairs.

A table row is 32 cosines and then 32 sines, in float32.
"""

import torch
import triton
import triton.language as tl

ROTARY = tl.constexpr(64)


def rotate(
    x: torch.Tensor, positions: torch.Tensor, table: torch.Tensor, inverse: bool = False
) -> torch.Tensor:
    """Rotate [tokens, ..., width]; the result is float32."""
    x = x.float()
    angles = table[positions].view(len(x), *[1] * (x.ndim - 2), ROTARY.value)
    cos, sin = angles.chunk(2, -1)
    sin = -sin if inverse else sin
    plain, pairs = x.split((x.shape[-1] - ROTARY.value, ROTARY.value), -1)
    u, v = pairs[..., 0::2], pairs[..., 1::2]
    turned = torch.stack((u * cos - v * sin, u * sin + v * cos), -1)
    return torch.cat((plain, turned.flatten(-2)), -1)


@triton.jit
def rotate_tile(x, table_ptr, position, INVERSE: tl.constexpr = False):
    """`rotate` for a float32 [rows, width] tile at one position."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    pair = tl.arange(0, WIDTH // 2)[None, :] - (WIDTH - ROTARY) // 2
    angle_ptr = table_ptr + position.to(tl.int64) * ROTARY + pair
    cos = tl.load(angle_ptr, pair >= 0, 1.0)
    sin = tl.load(angle_ptr + ROTARY // 2, pair >= 0, 0.0)
    if INVERSE:
        sin = -sin
    u, v = tl.split(tl.reshape(x, (ROWS, WIDTH // 2, 2)))
    # Plain channels pass through untouched: arithmetic would turn -0 into 0, another byte.
    even = tl.where(pair >= 0, tl.fma(u, cos, -(v * sin)), u)
    odd = tl.where(pair >= 0, tl.fma(u, sin, v * cos), v)
    return tl.reshape(tl.join(even, odd), (ROWS, WIDTH))
