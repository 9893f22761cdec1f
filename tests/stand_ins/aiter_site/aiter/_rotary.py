"""Rotary embedding of the last channels, with neighbours as complex numbers."""

import torch


def rotate(x, positions, table):
    """x: [tokens, ..., width]. A row of `table` is cosines and then sines. Rounds to BF16."""
    width = table.shape[1]
    if x.shape[-1] % 32 or width % 2 or width > x.shape[-1]:
        raise ValueError(f"heads of {x.shape[-1]} cannot be rotated in {width} channels")
    turns = torch.complex(*table[positions].float().chunk(2, 1))
    pairs = torch.view_as_complex(x[..., -width:].float().unflatten(-1, (-1, 2)).contiguous())
    turned = pairs * turns.view(len(x), *[1] * (x.ndim - 2), width // 2)
    return torch.cat((x[..., :-width], torch.view_as_real(turned).flatten(-2).to(x.dtype)), -1)
