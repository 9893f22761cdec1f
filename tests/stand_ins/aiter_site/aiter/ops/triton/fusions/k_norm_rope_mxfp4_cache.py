"""Normalise, rotate and quantise the indexer's keys into their pages."""

import torch

from aiter import _gpu, _mx, _pages, _rotary


@_gpu.launch
def k_norm_rope_mxfp4_cache(
    k,
    positions,
    cos_sin_cache,
    norm_weight,
    norm_eps,
    kv_cache,
    slot_mapping,
    compress_ratio=1,
    shuffle=None,
):
    if k.ndim != 2 or k.dtype != torch.bfloat16 or k.stride(1) != 1:
        raise ValueError(f"keys of {k.dtype} {k.shape}, with strides {k.stride()}")
    if any(vector.ndim != 1 or not vector.is_contiguous() for vector in (positions, slot_mapping)):
        raise ValueError("positions and slots are not dense vectors")
    if len(slot_mapping) > min(len(k), len(positions)) or kv_cache.dtype != torch.uint8:
        raise ValueError("more slots than tokens, or a cache that is not bytes")
    head = k.shape[1]
    pages, size = _pages.flat(kv_cache, head)
    _gpu.build("k_norm_rope_mxfp4_cache", head, compress_ratio, shuffle and tuple(shuffle))

    last = positions[: len(slot_mapping)] % compress_ratio == compress_ratio - 1
    tokens = (last & (slot_mapping >= 0)).nonzero()[:, 0]
    slots = slot_mapping[tokens]
    _gpu.require((slots < len(pages) * size).all(), "a slot lies outside the cache")
    keys = torch.rms_norm(k[tokens].float(), (head,), norm_weight.float(), norm_eps).bfloat16()
    keys = _rotary.rotate(keys, positions[tokens] + 1 - compress_ratio, cos_sin_cache)
    for at, part in zip(_pages.places(size, head, shuffle), _mx.pack_fp4(keys), strict=True):
        pages[slots[:, None] // size, at[slots % size]] = part
