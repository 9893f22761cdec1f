"""How the memory instructions of each address space find their bytes."""

from collections.abc import Callable

import numpy as np

from amdsim.errors import Fault
from amdsim.memory import Array, Memory
from amdsim.operands import Reader, register, source
from amdsim.syntax import Line
from amdsim.waves import Waves

Locator = Callable[[Waves], tuple[Memory, Array, Array | None]]
"""Gives the memory, each lane's address in it, and the lanes that count (None for all)."""

OPERANDS = {"s": 2, "ds": 1, "scratch": 2, "global": 2, "buffer": 3}
"""How many operands form an address in each space."""
_CACHE_HINTS = ("glc", "slc", "dlc", "nt", "sc0", "sc1", "scope", "th")


def ignore_cache_hints(line: Line) -> None:
    for hint in _CACHE_HINTS:
        line.flag(hint)


def _offset(text: str) -> Reader:
    read = source(text)
    return lambda w: read(w).astype(np.int64)


def _scalar(operands: list[str], offset: int, size: int) -> Locator:
    base, extra, aligned = source(operands[0], "i64"), source(operands[1]), -min(size, 4)

    def locate(w: Waves) -> tuple[Memory, Array, Array | None]:
        addresses = (base(w) + extra(w) + offset) & aligned
        return w.memory, addresses, None if w.all_running else w.running

    return locate


def _lds(operands: list[str], offset: int, size: int) -> Locator:
    read = source(operands[0])

    def locate(w: Waves) -> tuple[Memory, Array, Array | None]:
        offsets = read(w) + offset
        w.lds.check(offsets, size, w.live)
        return w.lds, w.lds_base + offsets, w.live

    return locate


def _scratch(operands: list[str], offset: int, size: int) -> Locator:
    per_lane, per_wave = source(operands[0]), source(operands[1])

    def locate(w: Waves) -> tuple[Memory, Array, Array | None]:
        if w.scratch is None:
            raise Fault("an access to scratch by a kernel that reserves none")
        offsets = per_lane(w) + per_wave(w) + offset % 2**32
        w.scratch.check(offsets, size, w.live)
        return w.scratch, w.scratch.bases + offsets, w.live

    return locate


def _global(operands: list[str], offset: int, size: int) -> Locator:
    per_lane = source(operands[0], "i64" if operands[1] == "off" else "u32")
    base = source(operands[1], "i64")
    return lambda w: (w.memory, per_lane(w) + (base(w) + offset), w.live)


def _buffer(operands: list[str], offset: int, size: int) -> Locator:
    """Lanes past the descriptor's size read zero and write nothing: Triton's way to mask."""
    per_lane, read_base, per_wave = (
        _offset(operands[0]),
        source(operands[1], "i64"),
        source(operands[2]),
    )
    records = register(operands[1]).first + 2

    def locate(w: Waves) -> tuple[Memory, Array, Array | None]:
        within, base = per_lane(w) + offset, read_base(w)
        if within.shape != w.shape:
            within = np.broadcast_to(within, w.shape)
        if ((base >> 48 != 0) & w.running).any():
            raise Fault("a buffer descriptor with a stride")
        inside = within < w.s[records]
        addresses = within + (base + per_wave(w))
        if inside.all():
            return w.memory, addresses, w.live
        if ((within >> 32 != 0) & w.active).any():
            raise Fault("a buffer offset that wraps")
        return w.memory, addresses, inside & w.active

    return locate


_SPACES = {"s": _scalar, "ds": _lds, "scratch": _scratch, "global": _global, "buffer": _buffer}


def locator(line: Line, space: str, operands: list[str], offset: int, size: int) -> Locator:
    if space == "buffer":  # Without it the first operand is `off`, which reads as 0.
        line.flag("offen")
    return _SPACES[space](operands, offset, size)
