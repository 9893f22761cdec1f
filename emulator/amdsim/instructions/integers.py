"""Vector instructions on bits and integers."""

import functools
import operator

import numpy as np

from amdsim.instructions.table import Function, define
from amdsim.memory import Array

BITWISE: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
COMPARISONS: dict[str, Function] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def _count(by: Array, x: Array) -> Array:
    """A shift uses only the low bits of its count."""
    return (by & 8 * x.itemsize - 1).astype(x.dtype, copy=False)


def shift_left(x: Array, by: Array) -> Array:
    return x << _count(by, x)


def shift_right(x: Array, by: Array) -> Array:
    return x >> _count(by, x)


def wide(x: Array) -> Array:
    return x.astype(np.int64)


def with_carry(total: Array) -> tuple[Array, Array]:
    """A sum or difference of 32-bit numbers, and its carry or borrow."""
    return total, total >> 32 != 0


def bit_field(x: Array, offset: Array, width: Array) -> Array:
    """It extends the field's sign if `x` is signed."""
    width = wide(width)
    value = wide(x) >> wide(offset & 31) & (1 << width) - 1
    return value - (value << 1 & 1 << width) if x.dtype.kind == "i" else value


def truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    """Bit 4a + 2b + c of `table`, at each bit position."""
    result = np.zeros((1, 1), a.dtype)
    for term in _products(table):
        factors = [x for x, bit in ((a, 4), (b, 2), (c, 1)) if term & bit]
        result = result ^ functools.reduce(operator.and_, factors) if factors else ~result
    return result


@functools.cache
def _products(table: int) -> list[int]:
    """The sets of inputs whose ANDs, joined by XOR, give `table`. Most tables need two or three."""
    return [
        term
        for term in range(8)
        if sum(table >> row & 1 for row in range(8) if row & term == row) % 2
    ]


@functools.cache
def _byte_moves(selector: int) -> list[tuple[int, int, int]] | None:
    """A selector as (source word, left shift, mask) terms, if it only copies and clears bytes."""
    masks: dict[tuple[int, int], int] = {}
    for place, pick in enumerate(selector.to_bytes(4, "little")):
        if pick < 8:
            move = pick // 4, 8 * (place - pick % 4)
            masks[move] = masks.get(move, 0) | 255 << 8 * place
        elif pick != 12:
            return None
    return [(word, shift, mask) for (word, shift), mask in masks.items()]


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    """Each byte of a selector picks a byte (0-7), a half's sign (8-11), zeros (12) or ones."""
    first = int(selectors[0, 0])
    # Compilers pack 16-bit values with this, so a selector that all lanes share has a short way.
    if (moves := _byte_moves(first)) and (selectors == first).all():
        words = low, high
        parts = ((words[i] << by if by > 0 else words[i] >> -by) & mask for i, by, mask in moves)
        return functools.reduce(operator.or_, parts)
    pool, result = high.astype(np.uint64) << 32 | low, np.zeros((1, 1), np.uint64)
    for shift in range(0, 32, 8):
        pick = (selectors >> shift & 255).astype(np.uint64)
        byte = pool >> (pick & 7) * 8 & 255
        if (pick > 7).any():
            sign = (pool >> (pick & 3) * 16 + 15 & 1) * 255
            filled = np.where(pick < 12, sign, (pick > 12) * np.uint64(255))
            byte = np.where(pick < 8, byte, filled)
        result = result | byte << shift
    return result


def _reversed_bits(x: Array) -> Array:
    return functools.reduce(operator.or_, ((x >> i & 1) << 31 - i for i in range(32)))


def _leading_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, 32 - np.frexp(x.astype(np.float64))[1])


def _leading_signs(x: Array) -> Array:
    return _leading_zeros(x ^ x >> 31)


def _trailing_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, wide(np.bitwise_count(~x & x - 1)))


def _u24(x: Array) -> Array:
    return x & 0xFFFFFF


def _i24(x: Array) -> Array:
    return wide(x << 8 >> 8)


def _multiply_add(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The carry is not modelled: LLVM never reads it."""
    return a.astype(c.dtype) * b + c, np.zeros((1, 1), bool)


def _define_bits(width: int) -> None:
    b, i, count = f"b{width}", f"i{width}", f"u{min(width, 32)}"
    define(f"v_mov_{b}", f"{b} = {b}", lambda a: a)
    define(f"v_not_{b}", f"{b} = {b}", operator.invert)
    define(f"v_cndmask_{b}", f"{b} = {b} {b} mask", lambda a, b, mask: np.where(mask, b, a))
    for name, function in BITWISE.items():
        define(f"v_{name}_{b}", f"{b} = {b} {b}", function)
    define(f"v_lshlrev_{b}", f"{b} = {count} {b}", lambda by, x: shift_left(x, by))
    define(f"v_lshrrev_{b}", f"{b} = {count} {b}", lambda by, x: shift_right(x, by))
    define(f"v_ashrrev_{i}", f"{i} = {count} {i}", lambda by, x: shift_right(x, by))


def _define_arithmetic(k: str) -> None:
    binary, ternary = f"{k} = {k} {k}", f"{k} = {k} {k} {k}"
    most, least = np.maximum, np.minimum
    define(f"v_add_{k}", binary, operator.add)
    define(f"v_sub_{k}", binary, operator.sub)
    define(f"v_subrev_{k}", binary, lambda a, b: b - a)
    define(f"v_mul_lo_{k}", binary, operator.mul)
    define(f"v_max_{k}", binary, most)
    define(f"v_min_{k}", binary, least)
    define(f"v_add3_{k}", ternary, lambda a, b, c: a + b + c)
    define(f"v_mad_{k}", ternary, lambda a, b, c: a * b + c)
    define(f"v_max3_{k}", ternary, lambda a, b, c: most(most(a, b), c))
    define(f"v_min3_{k}", ternary, lambda a, b, c: least(least(a, b), c))
    define(f"v_maxmin_{k}", ternary, lambda a, b, c: least(most(a, b), c))
    define(f"v_minmax_{k}", ternary, lambda a, b, c: most(least(a, b), c))
    define(f"v_med3_{k}", ternary, lambda a, b, c: most(least(a, b), least(most(a, b), c)))


for _width in (16, 32, 64):
    _define_bits(_width)
    for _kind in (f"u{_width}", f"i{_width}"):
        for _name, _test in COMPARISONS.items():
            define(f"v_cmp_{_name}_{_kind}", f"mask = {_kind} {_kind}", _test)
for _kind in ("u16", "i16", "u32", "i32"):
    _define_arithmetic(_kind)

_TERNARY = "u32 = u32 u32 u32"
define("v_and_or_b32", _TERNARY, lambda a, b, c: a & b | c)
define("v_or3_b32", _TERNARY, lambda a, b, c: a | b | c)
define("v_xor3_b32", _TERNARY, lambda a, b, c: a ^ b ^ c)
define("v_xad_u32", _TERNARY, lambda a, b, c: (a ^ b) + c)
define("v_bfi_b32", _TERNARY, lambda a, b, c: a & b | ~a & c)
define("v_lshl_or_b32", _TERNARY, lambda a, b, c: a << (b & 31) | c)
define("v_lshl_add_u32", _TERNARY, lambda a, b, c: (a << (b & 31)) + c)
define("v_add_lshl_u32", _TERNARY, lambda a, b, c: (a + b) << (c & 31))
define("v_alignbit_b32", _TERNARY, lambda a, b, c: (a.astype(np.uint64) << 32 | b) >> (c & 31))
define("v_perm_b32", _TERNARY, _permute)
define("v_bfe_u32", _TERNARY, lambda a, b, c: a >> (b & 31) & (1 << (c & 31)) - 1)
define("v_bfe_i32", "i32 = i32 u32 u32", lambda a, b, c: bit_field(a, b, c & 31))
define("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, b, c: (a << (b & 7)) + c)

define("v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", "b32 = b32", lambda a: a)
define("v_bfrev_b32 s_brev_b32", "b32 = b32", _reversed_bits)
define("v_ffbh_u32 v_clz_i32_u32 s_flbit_i32_b32 s_clz_i32_u32", "i32 = u32", _leading_zeros)
define("v_ffbh_i32 v_cls_i32 s_flbit_i32 s_cls_i32", "i32 = i32", _leading_signs)
define("v_ffbl_b32 v_ctz_i32_b32 s_ff1_i32_b32 s_ctz_i32_b32", "i32 = u32", _trailing_zeros)
define("s_ff1_i32_b64 s_ctz_i32_b64", "i32 = u64", _trailing_zeros)
define("v_bcnt_u32_b32", "u32 = u32 u32", lambda a, b: np.bitwise_count(a) + b)

define("v_mul_hi_u32 s_mul_hi_u32", "u32 = u32 u32", lambda a, b: a.astype(np.uint64) * b >> 32)
define("v_mul_hi_i32 s_mul_hi_i32", "i32 = i32 i32", lambda a, b: wide(a) * b >> 32)
define("v_mul_u32_u24", "u32 = u32 u32", lambda a, b: _u24(a) * _u24(b))
define("v_mul_i32_i24", "i32 = i32 i32", lambda a, b: _i24(a) * _i24(b))
define("v_mul_hi_u32_u24", "u32 = u32 u32", lambda a, b: wide(_u24(a)) * _u24(b) >> 32)
define("v_mul_hi_i32_i24", "i32 = i32 i32", lambda a, b: _i24(a) * _i24(b) >> 32)
define("v_mad_u32_u24", _TERNARY, lambda a, b, c: _u24(a) * _u24(b) + c)
define("v_mad_i32_i24", "i32 = i32 i32 i32", lambda a, b, c: _i24(a) * _i24(b) + c)
define("v_mad_u64_u32", "u64 mask = u32 u32 u64", _multiply_add)
define("v_mad_i64_i32", "i64 mask = i32 i32 i64", _multiply_add)

_CARRY_OUT, _CARRY_THROUGH = "u32 mask = u32 u32", "u32 mask = u32 u32 mask"
define("v_add_co_u32", _CARRY_OUT, lambda a, b: with_carry(wide(a) + b))
define("v_sub_co_u32", _CARRY_OUT, lambda a, b: with_carry(wide(a) - b))
define("v_subrev_co_u32", _CARRY_OUT, lambda a, b: with_carry(wide(b) - a))
define("v_addc_co_u32", _CARRY_THROUGH, lambda a, b, c: with_carry(wide(a) + b + c))
define("v_subb_co_u32", _CARRY_THROUGH, lambda a, b, c: with_carry(wide(a) - b - c))
define("v_subbrev_co_u32", _CARRY_THROUGH, lambda a, b, c: with_carry(wide(b) - a - c))
