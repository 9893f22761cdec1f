"""Floating-point instructions, vector and scalar."""

import operator

import numpy as np

from amdsim.formats import pack_bf16, pack_f16
from amdsim.instructions.integers import COMPARISONS
from amdsim.instructions.table import Function, define
from amdsim.memory import Array

_ORDERED: dict[str, Function] = {
    **{name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_APPROXIMATED: dict[str, Function] = {
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "exp": np.exp2,
    "log": np.log2,
}
_ROUNDINGS = {"trunc": np.trunc, "rndne": np.rint, "floor": np.floor, "ceil": np.ceil}


def fma(a: Array, b: Array, c: Array) -> Array:
    """A double holds the product of two float32 exactly."""
    return a.astype(np.float64) * b + c


def _median(a: Array, b: Array, c: Array) -> Array:
    least = np.fmin(a, b)
    middle = np.fmax(least, np.fmin(np.fmax(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), np.fmin(least, c), middle)


def _in_class(x: Array, classes: Array) -> Array:
    """The bits of `classes`: signalling NaN, quiet NaN, then eight from -inf up to +inf."""
    size, limits = abs(x), np.finfo(x.dtype)
    rank = (size > 0).astype(np.uint32) + (size >= limits.tiny) + (size == np.inf)
    quiet = x.view(f"u{x.itemsize}") >> limits.nmant - 1 & 1
    bit = np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


def _negated(test: Function) -> Function:
    return lambda a, b: ~test(a, b)


def _flushing(function: Function) -> Function:
    """The transcendental unit knows no subnormals, whatever the mode."""

    def flush(x: Array) -> Array:
        return np.where(abs(x) < 2.0**-126, x * 0, x)

    return lambda x: flush(function(flush(x).astype(np.float64)))


def _saturating(dtype: type[np.integer]) -> Function:
    limits = np.iinfo(dtype)
    return lambda x: np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def _byte(place: int) -> Function:
    return lambda a: a >> 8 * place & 255


def _define_comparisons(f: str) -> None:
    for name, test in _ORDERED.items():
        opposite = "u" if name == "o" else f"n{name}"
        for each, function in ((name, test), (opposite, _negated(test))):
            define(f"v_cmp_{each}_{f}", f"mask = {f} {f}", function)
            define(f"s_cmp_{each}_{f}", f"scc = {f} {f}", function)
    define(f"v_cmp_class_{f}", f"mask = {f} u32", _in_class)


def _define_arithmetic(f: str) -> None:
    binary, ternary = f"{f} = {f} {f}", f"{f} = {f} {f} {f}"
    define(f"v_add_{f} s_add_{f}", binary, operator.add)
    define(f"v_sub_{f} s_sub_{f}", binary, operator.sub)
    define(f"v_subrev_{f}", binary, lambda a, b: b - a)
    define(f"v_mul_{f} s_mul_{f}", binary, operator.mul)
    define(f"v_fma_{f} v_fmamk_{f} v_fmaak_{f} s_fmamk_{f} s_fmaak_{f}", ternary, fma)
    define(f"v_fmac_{f} s_fmac_{f}", f"{binary} old:{f}", fma)
    define(f"v_ldexp_{f}", f"{f} = {f} {'i16' if f == 'f16' else 'i32'}", np.ldexp)
    for name, rounding in _ROUNDINGS.items():
        define(f"v_{name}_{f} s_{name}_{f}", f"{f} = {f}", rounding)
    # "max" and "min" pass over a NaN, and "maximum" and "minimum" return it.
    define(f"v_max_{f} s_max_{f}", binary, np.fmax)
    define(f"v_min_{f} s_min_{f}", binary, np.fmin)
    define(f"v_max3_{f}", ternary, lambda a, b, c: np.fmax(np.fmax(a, b), c))
    define(f"v_min3_{f}", ternary, lambda a, b, c: np.fmin(np.fmin(a, b), c))
    define(f"v_maxmin_{f}", ternary, lambda a, b, c: np.fmin(np.fmax(a, b), c))
    define(f"v_minmax_{f}", ternary, lambda a, b, c: np.fmax(np.fmin(a, b), c))
    define(f"v_med3_{f}", ternary, _median)
    define(f"v_maximum3_{f}", ternary, lambda a, b, c: np.maximum(np.maximum(a, b), c))
    define(f"v_minimum3_{f}", ternary, lambda a, b, c: np.minimum(np.minimum(a, b), c))


def _define_division(f: str) -> None:
    """The sequence is correctly rounded, so its last step can stand for all of it."""
    sources = f"{f} {f} {f}"
    define(f"v_div_scale_{f}", f"{f} mask = {sources}", lambda a, b, c: (a, np.zeros((1, 1), bool)))
    define(f"v_div_fmas_{f}", f"{f} = {sources}", fma)
    define(f"v_div_fixup_{f}", f"{f} = {sources}", lambda a, b, c: c / b)


def _define_cast(to: str, given: str, function: Function = lambda a: a) -> None:
    define(f"v_cvt_{to}_{given} s_cvt_{to}_{given}", f"{to} = {given}", function)


for _kind in ("f16", "f32", "f64"):
    _define_comparisons(_kind)
    _define_arithmetic(_kind)
for _kind in ("f32", "f64"):
    _define_division(_kind)
    _define_cast(_kind, "u32")
    _define_cast(_kind, "i32")
    _define_cast("u32", _kind, _saturating(np.uint32))
    _define_cast("i32", _kind, _saturating(np.int32))
    define(f"v_frexp_mant_{_kind}", f"{_kind} = {_kind}", lambda a: np.frexp(a)[0])
    define(f"v_frexp_exp_i32_{_kind}", f"i32 = {_kind}", lambda a: np.frexp(a)[1])
for _kind in ("f16", "f64"):
    _define_cast(_kind, "f32")
    _define_cast("f32", _kind)
for _name, _function in _APPROXIMATED.items():
    define(f"v_{_name}_f32 v_s_{_name}_f32", "f32 = f32", _flushing(_function))
for _place in range(4):
    define(f"v_cvt_f32_ubyte{_place}", "f32 = u32", _byte(_place))

define("v_rcp_f64", "f64 = f64", np.reciprocal)
define("v_cvt_pk_bf16_f32", "u32 = f32 f32", pack_bf16)
define("v_cvt_pk_f16_f32", "u32 = f32 f32", pack_f16)
define("v_pack_b32_f16", "u32 = f16 f16", pack_f16)
# gfx90a's older multiply-add rounds twice. LLVM uses it to divide 64-bit integers.
define("v_mad_f32 v_madmk_f32 v_madak_f32", "f32 = f32 f32 f32", lambda a, b, c: a * b + c)
define("v_mac_f32", "f32 = f32 f32 old:f32", lambda a, b, c: a * b + c)
