"""Turn the text of an operand into a function that reads or writes it.

A kind is a letter and a width, as in instruction names ("f32", "u16", "b64"), or `MASK`.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from amdsim.errors import Unsupported
from amdsim.memory import Array
from amdsim.waves import AGPRS, EXEC, M0, TTMP, VCC, Waves

Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]

MASK = "mask"
"""One bit a lane in scalar registers, read and written as bool [waves, lanes]."""
TYPES = {
    f"{letter}{width}": np.dtype(f"{'u' if letter == 'b' else letter}{width // 8}")
    for letter in "buif"
    for width in (16, 32, 64)
}


class Register(NamedTuple):
    file: str
    """Either "v" or "s"."""
    first: int
    length: int

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.length)


class Field(NamedTuple):
    """Some bits of a register."""

    shift: int
    width: int


WHOLE = Field(0, 32)
HALVES = Field(0, 16), Field(16, 16)
_FIELDS = {"DWORD": WHOLE, "WORD_0": HALVES[0], "WORD_1": HALVES[1]} | {
    f"BYTE_{i}": Field(8 * i, 8) for i in range(4)
}
_NAMED = {
    "vcc": Register("s", VCC, 2),
    "vcc_lo": Register("s", VCC, 1),
    "vcc_hi": Register("s", VCC + 1, 1),
    "m0": Register("s", M0, 1),
    "exec": Register("s", EXEC, 2),
    "exec_lo": Register("s", EXEC, 1),
    "exec_hi": Register("s", EXEC + 1, 1),
}
_BANKS = {"v": ("v", 0), "a": ("v", AGPRS), "s": ("s", 0), "ttmp": ("s", TTMP)}


def field(selector: str) -> Field:
    """What an SDWA selector names."""
    if selector not in _FIELDS:
        raise Unsupported(f"the selector {selector}")
    return _FIELDS[selector]


@functools.cache
def find_register(text: str) -> Register | None:
    found = re.fullmatch(r"(v|a|s|ttmp)\[?(\d+)(?::(\d+))?\]?(?:\.[lh])?", text)
    if not found:
        return _NAMED.get(text)
    (file, start), first = _BANKS[found[1]], int(found[2])
    return Register(file, start + first, int(found[3] or first) - first + 1)


def register(text: str) -> Register:
    if found := find_register(text):
        return found
    raise Unsupported(f"the operand {text}")


def _literal(text: str, kind: str) -> int:
    """The bits of a constant, for an operand of `kind`."""
    size = TYPES[kind].itemsize
    if text in ("null", "off"):
        return 0
    if re.fullmatch(r"-?\d+\.\d+", text):
        return int(np.array(float(text), f"f{size}").view(f"u{size}"))
    if not re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", text):
        raise Unsupported(f"the operand {text}")
    value = int(text, 0) % 2 ** max(32, 8 * size)
    # A literal has 32 bits, which are the high ones of a double.
    return value << 32 if kind == "f64" and text.startswith("0x") and value < 2**32 else value


def _plain(text: str, kind: str) -> Reader:
    """A reader of a whole register, a pair or a constant, for a kind of 32 or 64 bits."""
    dtype, found = TYPES[kind], find_register(text)
    if not found:
        value = np.full((1, 1), _literal(text, kind), f"u{dtype.itemsize}").view(dtype)
        return lambda w: value
    index = found.first
    if dtype.itemsize == 4:
        typed = found.file + dtype.kind
        return lambda w: w.files[typed][index]
    unsigned = found.file + "u"

    def read_pair(w: Waves) -> Array:
        file = w.files[unsigned]
        return (file[index + 1].astype(np.uint64) << 32 | file[index]).view(dtype)

    return read_pair


def _part(text: str, kind: str, part: Field, signed: bool) -> Reader:
    """A reader of one field of an operand, extended or cut to `kind`."""
    dtype = TYPES[kind]
    narrow = np.dtype(f"{'i' if signed else 'u'}{part.width // 8}")
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def extract(words: Array) -> Array:
        shifted = words >> part.shift if part.shift else words
        return shifted.astype(narrow).astype(unsigned, copy=False).view(dtype)

    if find_register(text):
        read = _plain(text, "u32")
        return lambda w: extract(read(w))
    value = extract(np.full((1, 1), _literal(text, kind), np.uint32))
    return lambda w: value


def _mask(text: str) -> Reader:
    if found := find_register(text):
        return lambda w: w.mask(found.first)
    value = _literal(text, "b64")
    lanes = np.array([[value >> lane & 1 for lane in range(64)]], bool)
    return lambda w: lanes[:, : w.shape[1]]


def _as_float(function: Callable[[Array], Array], read: Reader, kind: str) -> Reader:
    """The modifiers of sign treat any operand as a float."""
    dtype = TYPES[kind]
    floating = np.dtype(f"f{dtype.itemsize}")
    return lambda w: function(read(w).view(floating)).view(dtype)


@functools.cache
def source(text: str, kind: str = "u32", part: Field = WHOLE) -> Reader:
    """A reader of an operand with its modifiers. It may give a view of the register."""
    if kind == MASK:
        return _mask(text)
    if found := re.fullmatch(r"-([vsa|].*)|neg\((.*)\)", text):
        return _as_float(np.negative, source(found[1] or found[2], kind, part), kind)
    if found := re.fullmatch(r"\|(.*)\|", text):
        return _as_float(np.abs, source(found[1], kind, part), kind)
    signed = text.startswith("sext(")
    if signed:
        text = text.removeprefix("sext(").removesuffix(")")
    if text.endswith(".h"):
        part = HALVES[1]
    if part == WHOLE and TYPES[kind].itemsize > 2:
        return _plain(text, kind)
    return _part(text, kind, part, signed)


def _mask_writer(index: int) -> Writer:
    def write(w: Waves, values: Array) -> None:
        words = np.packbits(values & w.exec, 1, bitorder="little").view(np.uint32)
        w.put_scalar(slice(index, index + words.shape[1]), words.T[..., None])

    return write


@functools.cache
def destination(text: str, kind: str = "u32", part: Field = WHOLE, keep: bool = False) -> Writer:
    """A writer of values as `kind` into `part` of a register, whose rest it keeps or clears."""
    if text == "null":
        return lambda w, values: None
    file, index, _ = register(text)
    if kind == MASK:
        return _mask_writer(index)
    if text.endswith(".h"):
        part = HALVES[1]
    dtype, put = TYPES[kind], Waves.put_vector if file == "v" else Waves.put_scalar
    typed, raw, unsigned = file + dtype.kind, file + "u", np.dtype(f"u{dtype.itemsize}")
    inside = (1 << part.width) - 1 << part.shift

    def write_word(w: Waves, values: Array) -> None:
        put(w, index, values, typed)

    def write_pair(w: Waves, values: Array) -> None:
        pairs = values.astype(dtype, copy=False).view(unsigned)
        put(w, index + 1, pairs >> 32, raw)
        put(w, index, pairs, raw)

    def write_part(w: Waves, values: Array) -> None:
        bits = values.astype(dtype, copy=False).view(unsigned)
        words = bits.astype(np.uint32, copy=False) << part.shift & inside
        if keep:
            words = words | w.files[raw][index] & (0xFFFFFFFF ^ inside)
        put(w, index, words, raw)

    if dtype.itemsize == 8:
        return write_pair
    return write_word if dtype.itemsize == 4 and part == WHOLE else write_part
