"""Instructions that compute two values at once, or mix 16-bit and 32-bit floats."""

import numpy as np

from amdsim.instructions.arithmetic import look_up
from amdsim.instructions.floats import fma
from amdsim.memory import Array
from amdsim.operands import (
    HALVES,
    TYPES,
    WHOLE,
    Reader,
    destination,
    find_register,
    register,
    source,
)
from amdsim.syntax import Line
from amdsim.waves import Step, Waves


def _half(text: str, kind: str, upper: int, negated: int) -> Reader:
    """A reader of half an operand: half a register, or one of a pair."""
    if kind.endswith("16"):
        read = source(text, kind, HALVES[upper])
    elif found := find_register(text):
        read = source(f"{found.file}{found.first + upper}", kind)
    else:
        read = source("0" if upper else text, kind)
    return (lambda w: -read(w)) if negated else read


def decode(line: Line) -> Step:
    name = line.name.replace("_pk", "")
    operation, kind = look_up(line, name), name[-3:]
    moves = name == "v_mov_b32"
    out, *sources = line.exactly(3 if moves else 1 + len(operation.sources))
    picks = line.numbers("op_sel", (0, 0, 0)), line.numbers("op_sel_hi", (1, 1, 1))
    signs = line.numbers("neg_lo", (0, 0, 0)), line.numbers("neg_hi", (0, 0, 0))
    if moves:  # Each half of the result has a source of its own.
        sides = [[_half(sources[side], kind, picks[0][side], 0)] for side in range(2)]
    else:
        sides = [
            [_half(text, kind, picks[side][i], signs[side][i]) for i, text in enumerate(sources)]
            for side in range(2)
        ]
    index, dtype, unsigned = register(out).first, TYPES[kind], TYPES[f"u{kind[1:]}"]

    def compute(w: Waves, readers: list[Reader]) -> Array:
        return operation.function(*[read(w) for read in readers]).astype(dtype).view(unsigned)

    def step(w: Waves) -> None:
        low, high = compute(w, sides[0]), compute(w, sides[1])
        if dtype.itemsize == 2:
            w.put_vector(index, high.astype(np.uint32) << 16 | low)
        else:
            w.put_vector(index, low)
            w.put_vector(index + 1, high)

    return step


def decode_mixed(line: Line) -> Step:
    place, kind = line.match(r"v_fma_mix(lo|hi|)_(f16|f32)").groups()
    out, *sources = line.exactly(4)
    halves, narrow = line.numbers("op_sel", (0, 0, 0)), line.numbers("op_sel_hi", (0, 0, 0))
    a, b, c = (
        source(text, "f16", HALVES[half]) if is_narrow else source(text, "f32")
        for text, half, is_narrow in zip(sources, halves, narrow, strict=True)
    )
    write = destination(out, kind, HALVES[place == "hi"] if place else WHOLE, keep=True)
    return lambda w: write(w, fma(a(w), b(w), c(w)).astype(np.float32))
