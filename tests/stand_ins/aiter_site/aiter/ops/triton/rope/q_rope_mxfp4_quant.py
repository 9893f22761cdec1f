"""Rotate and quantise the indexer's queries, and scale their heads' weights."""

from aiter import _gpu, _mx, _rotary


@_gpu.launch
def q_rope_mxfp4_quant(q, positions, cos_sin_cache, weights, weights_scale=1.0):
    if q.ndim != 3 or q.stride(2) != 1 or positions.numel() != len(q):
        raise ValueError(f"queries {q.shape} with strides {q.stride()} at {positions.shape}")
    if weights.shape != q.shape[:2] or weights.stride(1) != 1:
        raise ValueError(f"weights {weights.shape} with strides {weights.stride()}")
    tile = sum(weights.numel() > rows for rows in (1 << 13, 1 << 18))
    _gpu.build("q_rope_mxfp4_quant", *q.shape[1:], "tile", tile)
    packed, exponents = _mx.pack_fp4(_rotary.rotate(q, positions, cos_sin_cache))
    return packed, exponents, weights.float() * weights_scale
