"""The KV insert in FlyDSL, for gfx942 and gfx950: one wave a row, and eight channels a lane.

So a row is one 16-byte load a lane, a scale's group is eight neighbouring lanes, and the
last eight lanes hold the rotary channels. Nothing passes through LDS.
"""

import functools
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.expr import Float32, Int32, Int64, range_constexpr, rocdl

from dsv4_kernels import dims, quant
from dsv4_kernels.dims import HEAD_DIM, KV_DATA_BYTES, KV_SCALE_BYTES, NOPE_DIM, ROPE_DIM
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.kv_insert import check_arguments

_LANES, _PER_LANE = 64, 8
_NOPE_LANES, _GROUP_LANES = NOPE_DIM // _PER_LANE, dims.KV_GROUP // _PER_LANE


def _pointer(address, dtype, count):
    alignment = count * dtype.width // 8
    return fx.inttoptr(
        fx.PointerType.get(dtype.ir_type, fx.AddressSpace.Global, alignment), address
    )


def _load(address, dtype, count=1):
    return fx.generic_load(_pointer(address, dtype, count), count=count)


def _store(address, dtype, values):
    fx.generic_store(_pointer(address, dtype, len(values)), fx.Vector.from_elements(values, dtype))


def _all_reduce(value, lanes, combine):
    """Reduce over each run of `lanes` neighbours. Every one of them gets the result."""
    for shift in range(lanes.bit_length() - 1):
        value = combine(value, Float32(fx.shuffle_xor(value, 1 << shift, _LANES)))
    return value


def _rotated(x, lane, cos_sin_row):
    """The lane's channels, rounded to BF16. Lanes under 56 read that lane's angles in vain."""
    rotates = lane >= _NOPE_LANES
    at = cos_sin_row + Int64(rotates.select(lane - _NOPE_LANES, Int32(0))) * 16
    cos, sin = _load(at, Float32, 4), _load(at + 2 * ROPE_DIM, Float32, 4)
    out = []
    for pair in range(_PER_LANE // 2):
        u, v = x[2 * pair], x[2 * pair + 1]
        out.append(rotates.select(fx.fma(u, cos[pair], -(v * sin[pair])), u))
        out.append(rotates.select(fx.fma(u, sin[pair], v * cos[pair]), v))
    return [Float32(value).to(fx.BFloat16) for value in out]


def _quantized(x, fnuz):
    """The lane's two words of FP8, in the GPU's own format, and its group's UE8M0 byte."""
    x = [value.to(Float32) for value in x]
    amax = functools.reduce(fx.max, map(fx.absf, x), Float32(quant.MIN_AMAX.value))
    amax = _all_reduce(amax, _GROUP_LANES, fx.max)
    exponent = ((amax.bitcast(Int32) + quant.ROUND_UP_TO_448.value) >> 23) - (7 if fnuz else 8)
    inverse_scale = ((254 - exponent) << 23).bitcast(Float32)
    words = [Int32(0), Int32(0)]
    for pair in range(_PER_LANE // 2):
        u, v = x[2 * pair] * inverse_scale, x[2 * pair + 1] * inverse_scale
        packed = rocdl.cvt_pk_fp8_f32(Int32.ir_type, u, v, words[pair // 2], pair % 2)
        words[pair // 2] = Int32(packed)
    return words, exponent


def _scaled(x: list[Any], eps: Any, is_normed: bool) -> list[Any]:
    """A lane's part of a query. The choice falls as the kernel is traced."""
    if not is_normed:
        return x
    squares = _all_reduce(sum(value * value for value in x), _LANES, lambda a, b: a + b)
    rstd = fx.rsqrt(squares * (1 / HEAD_DIM) + eps)
    return [value * rstd for value in x]


@functools.cache
def _launcher(page_size: int, fnuz: bool, norms_queries: bool) -> Any:
    @flyc.kernel(known_block_size=[_LANES, 1, 1])
    def insert_kernel(
        q: Int64,
        q_stride: Int64,
        kv: Int64,
        kv_stride: Int64,
        positions: Int64,
        cos_sin: Int64,
        cache: Int64,
        cache_stride: Int64,
        slot_mapping: Int64,
        num_slots: Int64,
        num_heads: Int32,
        eps: Float32,
    ):
        """q [tokens, heads, 512] and kv [tokens, 512], as addresses and strides in bytes.

        Grid: (tokens, heads + 1). The last block of each token takes its KV row.
        """
        token, head, lane = Int64(fx.block_idx.x), Int32(fx.block_idx.y), Int32(fx.thread_idx.x)
        cos_sin_row = cos_sin + _load(positions + token * 8, Int64) * (4 * ROPE_DIM)
        is_query = head < num_heads
        start = is_query.select(
            q + token * q_stride + Int64(head) * (2 * HEAD_DIM), kv + token * kv_stride
        )
        mine = start + Int64(lane) * (2 * _PER_LANE)
        loaded = _load(mine, fx.BFloat16, _PER_LANE).to(Float32)
        x = [loaded[i] for i in range_constexpr(_PER_LANE)]
        if is_query:
            _store(mine, fx.BFloat16, _rotated(_scaled(x, eps, norms_queries), lane, cos_sin_row))
        elif token < num_slots:
            slot = _load(slot_mapping + token * 8, Int64)
            row = _rotated(x, lane, cos_sin_row)
            words, exponent = _quantized(row, fnuz)
            if slot >= 0:
                page = cache + slot // page_size * cache_stride
                data = page + slot % page_size * KV_DATA_BYTES
                is_nope = lane < _NOPE_LANES
                if is_nope:
                    _store(data + Int64(lane) * _PER_LANE, Int32, words)
                else:
                    _store(data + NOPE_DIM + Int64(lane - _NOPE_LANES) * 16, fx.BFloat16, row)
                if lane % _GROUP_LANES == 0:
                    scales = page + page_size * KV_DATA_BYTES + slot % page_size * KV_SCALE_BYTES
                    scale = is_nope.select(exponent, Int32(0)).to(fx.Int8)
                    _store(scales + Int64(lane // _GROUP_LANES), fx.Int8, [scale])

    @flyc.jit
    def launch(
        q: Int64,
        q_stride: Int64,
        kv: Int64,
        kv_stride: Int64,
        positions: Int64,
        cos_sin: Int64,
        cache: Int64,
        cache_stride: Int64,
        slot_mapping: Int64,
        num_slots: Int64,
        num_heads: Int32,
        eps: Float32,
        num_tokens: Int32,
        stream: fx.Stream,
    ):
        insert_kernel(
            q=q,
            q_stride=q_stride,
            kv=kv,
            kv_stride=kv_stride,
            positions=positions,
            cos_sin=cos_sin,
            cache=cache,
            cache_stride=cache_stride,
            slot_mapping=slot_mapping,
            num_slots=num_slots,
            num_heads=num_heads,
            eps=eps,
        ).launch(grid=(num_tokens, num_heads + 1), block=(_LANES,), stream=stream)

    return launch


def _address_and_stride(name: str, tensor: torch.Tensor | None) -> tuple[int, int]:
    """The address of the first row and the bytes between rows."""
    if tensor is None:
        return 0, 0
    address, stride = tensor.data_ptr(), tensor.stride(0) * tensor.itemsize
    if address % 16 or stride % 16:
        raise ValueError(f"the rows of {name} must lie on 16-byte boundaries")
    return address, stride


def kv_insert_flydsl(
    gpu: Gpu,
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: PagedCache,
    eps: float | None,
) -> None:
    """q [tokens, heads, 512] and kv [tokens, 512], with rows on 16-byte boundaries. One launch."""
    check_arguments(q, kv, positions, cache)
    if cache.fnuz != gpu.fnuz_window:
        raise ValueError(f"this kernel writes only the FP8 format of {gpu.name}")
    if not len(kv):
        return
    # The kernel takes bare addresses, so it cannot follow these types.
    positions, slot_mapping = positions.long().contiguous(), cache.slot_mapping.long().contiguous()
    q_address, q_stride = _address_and_stride("q", q)
    kv_address, kv_stride = _address_and_stride("kv", kv)
    cos_sin_address, _ = _address_and_stride("cos_sin_cache", cos_sin_cache)
    cache_address, cache_stride = _address_and_stride("the cache", cache.data)
    _launcher(cache.page_size, cache.fnuz, eps is not None)(
        q=q_address,
        q_stride=q_stride,
        kv=kv_address,
        kv_stride=kv_stride,
        positions=positions.data_ptr(),
        cos_sin=cos_sin_address,
        cache=cache_address,
        cache_stride=cache_stride,
        slot_mapping=slot_mapping.data_ptr(),
        num_slots=len(slot_mapping),
        num_heads=0 if q is None else q.shape[1],
        eps=eps or 0.0,
        num_tokens=len(kv),
        stream=fx.Stream(torch.cuda.current_stream() if kv.is_cuda else None),
    )
