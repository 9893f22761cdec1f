"""Conversions to and from FP8 and FP4, two values at a time."""

import numpy as np

from amdsim import formats
from amdsim.memory import Array
from amdsim.operands import HALVES, Reader, destination, field, register, source
from amdsim.syntax import Line
from amdsim.waves import Step, Waves

_POWERS = np.append(np.exp2(np.arange(255) - 127.0), np.nan)


def _scale(text: str) -> Reader:
    """Only the exponent of a scale counts."""
    read = source(text)
    return lambda w: _POWERS[read(w) >> 23 & 255]


def decode_to_fp8(line: Line) -> Step:
    """What happens on overflow depends on the mode register, which is not modelled.

    Triton sets the mode that saturates before a scaled cast. The plain cast gets the default,
    NaN, which hides nothing.
    """
    scaled = bool(line.match(r"v_cvt_(scalef32_)?pk_fp8_f32")[1])
    out, first, second, *rest = line.exactly(4 if scaled else 3)
    read_first, read_second = source(first, "f32"), source(second, "f32")
    read_scale = _scale(rest[0]) if scaled else source("1.0", "f32")
    write = destination(out, "u16", HALVES[line.numbers("op_sel", (0,))[-1]], keep=True)
    fp8 = formats.native_fp8(line.gpu)

    def step(w: Waves) -> None:
        scale = read_scale(w)
        low, high = (fp8.encode(read(w) / scale, scaled) for read in (read_first, read_second))
        write(w, low | high << 8)

    return step


def decode_from_fp8(line: Line) -> Step:
    """The two bytes of one half of a register, in the GPU's own FP8."""
    out, packed = line.exactly(2)
    read = source(packed, "u32", field(line.word("src0_sel", "DWORD")))
    index, values = register(out).first, formats.native_fp8(line.gpu).values

    def step(w: Waves) -> None:
        codes = read(w)
        for i, x in enumerate([values[codes & 255], values[codes >> 8 & 255]]):
            w.put_vector(index + i, x, "vf")

    return step


def decode_widening(line: Line) -> Step:
    wanted, given = line.match(r"v_cvt_scalef32_pk_(f32|f16|bf16)_(fp8|fp4)").groups()
    out, packed, scale = line.exactly(3)
    values, width = (formats.OCP.values, 8) if given == "fp8" else (formats.FP4, 4)
    picks = line.numbers("op_sel", (0, 0))
    first_bit = 2 * width * (picks[0] + 2 * picks[1])
    index, read, read_scale = register(out).first, source(packed), _scale(scale)
    pack = formats.pack_f16 if wanted == "f16" else formats.pack_bf16

    def widened(w: Waves) -> list[Array]:
        codes, scale = read(w), read_scale(w)
        return [
            (values[codes >> shift & len(values) - 1] * scale).astype(np.float32)
            for shift in (first_bit, first_bit + width)
        ]

    def to_pair(w: Waves) -> None:
        for i, x in enumerate(widened(w)):
            w.put_vector(index + i, x, "vf")

    def to_halves(w: Waves) -> None:
        w.put_vector(index, pack(*widened(w)))

    return to_pair if wanted == "f32" else to_halves
