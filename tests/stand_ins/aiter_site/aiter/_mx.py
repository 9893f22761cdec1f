"""Microscaling formats: 32 values share a power of two, stored as a biased exponent byte."""

import torch

GROUP = 32
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _scaled(x, largest):
    """Groups of `x` over the least power of two that brings them within `largest`, and its log."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    exponents = (groups.abs().amax(-1, keepdim=True) / largest).log2().ceil().clamp(-126, 127)
    return groups / exponents.exp2(), exponents


def pack_fp8(x):
    scaled, exponents = _scaled(x, 448)
    return scaled.flatten(-2).to(torch.float8_e4m3fn), (exponents[..., 0] + 127).to(torch.uint8)


def unpack_fp8(codes, exponents):
    return codes.float() * (exponents.float() - 127).exp2().repeat_interleave(GROUP, -1)


def round_to_fp8(x):
    return unpack_fp8(*pack_fp8(x))


def pack_fp4(x):
    """Two E2M1 codes a byte, the first in the low half, and the exponent bytes."""
    scaled, exponents = _scaled(x, _E2M1[-1])
    scaled, grid = scaled.flatten(-2), torch.tensor(_E2M1, dtype=torch.float32)
    middles = (grid[1:] + grid[:-1]) / 2
    down, up = (torch.bucketize(scaled.abs(), middles, right=right) for right in (False, True))
    # The two differ only on a tie, which goes to the even code.
    codes = torch.where(down % 2 == 0, down, up) + 8 * scaled.signbit()
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    return packed.to(torch.uint8), (exponents[..., 0] + 127).to(torch.uint8)


def unpack_fp4(packed, exponents):
    grid = torch.tensor(_E2M1, dtype=torch.float32)
    codes = torch.stack((packed % 16, packed // 16), -1).flatten(-2).long()
    scales = torch.where(exponents == 255, torch.nan, (exponents.float() - 127).exp2())
    return torch.cat((grid, -grid))[codes] * scales.repeat_interleave(GROUP, -1)
