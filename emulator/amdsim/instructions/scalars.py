"""Scalar instructions on bits and integers. Most also set SCC."""

import operator

import numpy as np

from amdsim.instructions.integers import (
    BITWISE,
    COMPARISONS,
    bit_field,
    shift_left,
    shift_right,
    wide,
    with_carry,
)
from amdsim.instructions.table import Function, define
from amdsim.memory import Array


def _with_overflow(total: Array) -> tuple[Array, Array]:
    return total, total != total.astype(np.int32)


def _with_nonzero(function: Function) -> Function:
    def flagged(*sources: Array) -> tuple[Array, Array]:
        result = function(*sources).astype(sources[0].dtype, copy=False)
        return result, result != 0

    return flagged


def _packed_field(x: Array, where: Array) -> Array:
    return bit_field(x, where, where >> 16 & 127)


def _define_bits(width: int) -> None:
    b, i = f"b{width}", f"i{width}"
    define(f"s_mov_{b}", f"{b} = {b}", lambda a: a)
    define(f"s_not_{b}", f"{b} scc = {b}", _with_nonzero(operator.invert))
    define(f"s_bcnt1_i32_{b}", f"i32 scc = {b}", _with_nonzero(np.bitwise_count))
    define(f"s_cselect_{b}", f"{b} = {b} {b} scc", lambda a, b, scc: np.where(scc, a, b))
    for name, function in BITWISE.items():
        define(f"s_{name}_{b}", f"{b} scc = {b} {b}", _with_nonzero(function))
    define(f"s_lshl_{b}", f"{b} scc = {b} u32", _with_nonzero(shift_left))
    define(f"s_lshr_{b}", f"{b} scc = {b} u32", _with_nonzero(shift_right))
    define(f"s_ashr_{i}", f"{i} scc = {i} u32", _with_nonzero(shift_right))


def _define_shifted_add(by: int) -> None:
    define(f"s_lshl{by}_add_u32", "u32 scc = u32 u32", lambda a, b: with_carry((wide(a) << by) + b))


for _width in (32, 64):
    _define_bits(_width)
for _by in range(1, 5):
    _define_shifted_add(_by)
for _name, _test in COMPARISONS.items():
    for _kind in ("u32", "i32", "u64"):
        define(f"s_cmp_{_name}_{_kind}", f"scc = {_kind} {_kind}", _test)
    define(f"s_cmpk_{_name}_i32", "scc = i32 i16", _test)
    define(f"s_cmpk_{_name}_u32", "scc = u32 u16", _test)
for _kind in ("u32", "i32"):
    _binary = f"{_kind} scc = {_kind} {_kind}"
    define(f"s_max_{_kind}", _binary, lambda a, b: (np.maximum(a, b), a >= b))
    define(f"s_min_{_kind}", _binary, lambda a, b: (np.minimum(a, b), a < b))
    define(f"s_bfe_{_kind}", f"{_kind} scc = {_kind} u32", _with_nonzero(_packed_field))

define("s_add_u32", "u32 scc = u32 u32", lambda a, b: with_carry(wide(a) + b))
define("s_sub_u32", "u32 scc = u32 u32", lambda a, b: with_carry(wide(a) - b))
define("s_addc_u32", "u32 scc = u32 u32 scc", lambda a, b, c: with_carry(wide(a) + b + c))
define("s_subb_u32", "u32 scc = u32 u32 scc", lambda a, b, c: with_carry(wide(a) - b - c))
define("s_add_i32", "i32 scc = i32 i32", lambda a, b: _with_overflow(wide(a) + b))
define("s_sub_i32", "i32 scc = i32 i32", lambda a, b: _with_overflow(wide(a) - b))
define("s_mul_i32", "i32 = i32 i32", operator.mul)
define("s_abs_i32", "i32 scc = i32", _with_nonzero(abs))
define("s_add_u64", "u64 = u64 u64", operator.add)
define("s_sub_u64", "u64 = u64 u64", operator.sub)
define("s_mul_u64", "u64 = u64 u64", operator.mul)

define("s_movk_i32 s_sext_i32_i16", "i32 = i16", lambda a: a)
define("s_sext_i32_i8", "i32 = i32", lambda a: a.astype(np.int8))
define("s_addk_i32", "i32 scc = i16 old:i32", lambda a, old: _with_overflow(wide(old) + a))
define("s_mulk_i32", "i32 = i16 old:i32", operator.mul)
define("s_pack_ll_b32_b16", "u32 = u32 u32", lambda a, b: a & 0xFFFF | b << 16)
define("s_bitcmp0_b32", "scc = u32 u32", lambda a, b: a >> (b & 31) & 1 == 0)
define("s_bitcmp1_b32", "scc = u32 u32", lambda a, b: a >> (b & 31) & 1 == 1)
define("s_bitset0_b32", "u32 = u32 old:u32", lambda a, old: old & ~(1 << (a & 31)))
define("s_bitset1_b32", "u32 = u32 old:u32", lambda a, old: old | 1 << (a & 31))
