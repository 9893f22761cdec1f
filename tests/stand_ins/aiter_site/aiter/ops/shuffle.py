"""The orders in which gfx950's expert kernels read weights and their exponents.

Both go by pairs of 16-row bands. With `gate_up`, a pair is a band of the gate and the matching
band of the up projection.
"""

import torch

from aiter import _gpu

_BAND, _ONE = 16, 127


def _bands(rows, columns, gate_up):
    """Each element's index in the plain matrix, as [pairs, 2, 16, columns]."""
    index = torch.arange(rows * columns)
    if gate_up:
        return index.view(2, -1, _BAND, columns).transpose(0, 1)
    return index.view(-1, 2, _BAND, columns)


def weight_order(rows, width, gate_up):
    """A band holds 16 bytes of each of its rows in turn."""
    _gpu.require(width % 64 == 0, f"rows of {width} bytes do not fill the matrix unit's lanes")
    return _bands(rows, width, gate_up).unflatten(3, (-1, 16)).transpose(2, 3).flatten()


def scale_order(rows, groups, gate_up):
    """Of every 8 exponents, numbers i and i + 4 of the same row in both bands share a word."""
    pair, band, row, eight, half, lane = range(6)
    split = _bands(rows, groups, gate_up).unflatten(3, (-1, 2, 4))
    return split.permute(pair, eight, lane, row, half, band).flatten()


def padded_groups(groups):
    return groups + -groups % 8


def shuffle_weight(x, layout=(16, 16), use_int4=False, is_guinterleave=False, gate_up=False):
    modelled = is_guinterleave and layout == (16, 16) and not use_int4
    _gpu.require(modelled, "the stand-in has only the interleaved layout")
    _gpu.dense(torch.float4_e2m1fn_x2, x=x)
    order = weight_order(*x.shape[1:], gate_up)
    return x.view(torch.uint8).flatten(1)[:, order].view(x.shape).view(x.dtype)


def shuffle_scale(src, experts_cnt=None, is_guinterleave=False, gate_up=False):
    _gpu.require(is_guinterleave, "the stand-in has only the interleaved layout")
    rows, groups = src.shape
    columns = padded_groups(groups)
    padded = torch.nn.functional.pad(src.view(torch.uint8), (0, columns - groups), value=_ONE)
    order = scale_order(rows // experts_cnt, columns, gate_up)
    return padded.view(experts_cnt, -1)[:, order].view(rows, columns).view(src.dtype)
