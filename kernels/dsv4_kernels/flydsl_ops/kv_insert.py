"""The KV insert for gfx942 and gfx950: one wave a row, and eight channels a lane.

So a row is one 16-byte load a lane, a scale's group is eight neighbouring lanes, and the
last eight lanes hold the rotary channels. Nothing passes through LDS.
"""

import functools
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.expr import Float32, Int32, Int64, range_constexpr, rocdl

from dsv4_kernels import cache_layout, quant, rope
from dsv4_kernels.cache_layout import Pages
from dsv4_kernels.device import Target
from dsv4_kernels.kv_insert import check_arguments

_LANES, _EACH = 64, 8
_HEAD, _PLAIN, _ROTARY = cache_layout.HEAD.value, cache_layout.PLAIN.value, rope.ROTARY.value
_DATA, _SCALES = cache_layout.KV_DATA.value, cache_layout.KV_SCALES.value
_PLAIN_LANES, _GROUP_LANES = _PLAIN // _EACH, cache_layout.GROUP.value // _EACH


def _pointer(address, dtype, count):
    alignment = count * dtype.width // 8
    return fx.inttoptr(
        fx.PointerType.get(dtype.ir_type, fx.AddressSpace.Global, alignment), address
    )


def _load(address, dtype, count=1):
    return fx.generic_load(_pointer(address, dtype, count), count=count)


def _store(address, dtype, values):
    fx.generic_store(_pointer(address, dtype, len(values)), fx.Vector.from_elements(values, dtype))


def _across(value, lanes, combine):
    """Reduce over each run of `lanes` neighbours. Every one of them gets the result."""
    for shift in range(lanes.bit_length() - 1):
        value = combine(value, Float32(fx.shuffle_xor(value, 1 << shift, _LANES)))
    return value


def _rotated(x, lane, angles_row):
    """The lane's channels, rounded to BF16. Plain lanes read lane 56's angles and ignore them."""
    turns = lane >= _PLAIN_LANES
    at = angles_row + Int64(turns.select(lane - _PLAIN_LANES, Int32(0))) * 16
    cos, sin = _load(at, Float32, 4), _load(at + 2 * _ROTARY, Float32, 4)
    out = []
    for pair in range(_EACH // 2):
        u, v = x[2 * pair], x[2 * pair + 1]
        out.append(turns.select(fx.fma(u, cos[pair], -(v * sin[pair])), u))
        out.append(turns.select(fx.fma(u, sin[pair], v * cos[pair]), v))
    return [Float32(value).to(fx.BFloat16) for value in out]


def _encoded(x, fnuz):
    """The lane's two words of FP8, in the GPU's own dialect, and its group's UE8M0 byte."""
    x = [value.to(Float32) for value in x]
    peak = functools.reduce(fx.max, map(fx.absf, x), Float32(quant.SMALLEST_PEAK.value))
    peak = _across(peak, _GROUP_LANES, fx.max)
    exponent = ((peak.bitcast(Int32) + quant.CARRY.value) >> 23) - (7 if fnuz else 8)
    gain = ((254 - exponent) << 23).bitcast(Float32)
    words = [Int32(0), Int32(0)]
    for pair in range(_EACH // 2):
        u, v = x[2 * pair] * gain, x[2 * pair + 1] * gain
        packed = rocdl.cvt_pk_fp8_f32(Int32.ir_type, u, v, words[pair // 2], pair % 2)
        words[pair // 2] = Int32(packed)
    return words, exponent


@functools.cache
def _launcher(rows: int, fnuz: bool) -> Any:
    @flyc.kernel(known_block_size=[_LANES, 1, 1])
    def insert_kernel(
        q: Int64, q_stride: Int64, kv: Int64, kv_stride: Int64, positions: Int64, angles: Int64,
        cache: Int64, cache_stride: Int64, slots: Int64, slot_count: Int64, heads: Int32,
        eps: Float32,
    ):  # fmt: skip
        # Addresses and strides count bytes. The last block of each token takes its KV row.
        token, head, lane = Int64(fx.block_idx.x), Int32(fx.block_idx.y), Int32(fx.thread_idx.x)
        angles_row = angles + _load(positions + token * 8, Int64) * (4 * _ROTARY)
        is_query = head < heads
        start = is_query.select(
            q + token * q_stride + Int64(head) * (2 * _HEAD), kv + token * kv_stride
        )
        mine = start + Int64(lane) * (2 * _EACH)
        loaded = _load(mine, fx.BFloat16, _EACH).to(Float32)
        x = [loaded[i] for i in range_constexpr(_EACH)]
        if is_query:
            squares = _across(sum(value * value for value in x), _LANES, lambda a, b: a + b)
            gain = fx.rsqrt(squares * (1 / _HEAD) + eps)
            _store(mine, fx.BFloat16, _rotated([value * gain for value in x], lane, angles_row))
        elif token < slot_count:
            slot = _load(slots + token * 8, Int64)
            row = _rotated(x, lane, angles_row)
            words, exponent = _encoded(row, fnuz)
            if slot >= 0:
                page = cache + slot // rows * cache_stride
                data = page + slot % rows * _DATA
                plain = lane < _PLAIN_LANES
                if plain:
                    _store(data + Int64(lane) * _EACH, Int32, words)
                else:
                    _store(data + _PLAIN + Int64(lane - _PLAIN_LANES) * 16, fx.BFloat16, row)
                if lane % _GROUP_LANES == 0:
                    scale = (
                        page + rows * _DATA + slot % rows * _SCALES + Int64(lane // _GROUP_LANES)
                    )
                    _store(scale, fx.Int8, [plain.select(exponent, Int32(0)).to(fx.Int8)])

    @flyc.jit
    def launch(
        q: Int64, q_stride: Int64, kv: Int64, kv_stride: Int64, positions: Int64, angles: Int64,
        cache: Int64, cache_stride: Int64, slots: Int64, slot_count: Int64, heads: Int32,
        eps: Float32, tokens: Int32, stream: fx.Stream,
    ):  # fmt: skip
        insert_kernel(
            q, q_stride, kv, kv_stride, positions, angles,
            cache, cache_stride, slots, slot_count, heads, eps,
        ).launch(grid=(tokens, heads + 1), block=(_LANES,), stream=stream)  # fmt: skip

    return launch


def _rows(name: str, tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the first row and the bytes between rows."""
    address, stride = tensor.data_ptr(), tensor.stride(0) * tensor.itemsize
    if address % 16 or stride % 16:
        raise ValueError(f"the rows of {name} must lie on 16-byte boundaries")
    return address, stride


def kv_insert(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    positions: torch.Tensor,
    angles: torch.Tensor,
    cache: Pages,
    eps: float,
    *,
    target: Target,
) -> None:
    check_arguments(q, kv, positions, cache)
    if cache.fnuz != target.fnuz_window:
        raise ValueError(f"this kernel writes only the FP8 dialect of {target.name}")
    if not len(kv):
        return
    # The kernel takes bare addresses, so it cannot follow these types.
    positions, slots = positions.long().contiguous(), cache.slots.long().contiguous()
    _launcher(cache.rows, cache.fnuz)(
        *((0, 0) if q is None else _rows("q", q)), *_rows("kv", kv), positions.data_ptr(),
        _rows("angles", angles)[0], *_rows("the cache", cache.data), slots.data_ptr(), len(slots),
        0 if q is None else q.shape[1], eps, len(kv),
        fx.Stream(torch.cuda.current_stream() if kv.is_cuda else None),
    )  # fmt: skip
