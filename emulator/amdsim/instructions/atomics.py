"""Atomic updates of global memory and LDS. Lanes that share an address take turns in order."""

import operator

import numpy as np

from amdsim.instructions import addresses
from amdsim.instructions.addresses import Locator
from amdsim.instructions.table import Function
from amdsim.operands import TYPES, register
from amdsim.syntax import Line
from amdsim.waves import Step, Waves

# From the old value and the instruction's data to the new value.
_UPDATES: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "max": np.fmax,
    "min": np.fmin,
    "swap": lambda old, new: new,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
}
_VERBS = "|".join(_UPDATES)
_KINDS = "[buif](?:32|64)"


def _atomic(update: Function, kind: str, data: str, out: str | None, locate: Locator) -> Step:
    """`out`, if there is one, receives the old values."""
    dtype, (_, first, count) = TYPES[kind], register(data)
    start = None if out is None else register(out).first

    def step(w: Waves) -> None:
        memory, at, live = locate(w)
        given = w.words(first, count).view(dtype).reshape(at.size, -1)
        at, old = at.ravel(), np.zeros(at.size, dtype)
        waiting = np.arange(at.size) if live is None else np.flatnonzero(live)
        while waiting.size:
            _, turns = np.unique(at[waiting], return_index=True)
            lanes, waiting = waiting[turns], np.delete(waiting, turns)
            old[lanes] = memory.load(at[lanes], dtype.itemsize).view(dtype)[:, 0]
            memory.store(at[lanes], update(old[lanes], *given[lanes].T)[:, None].view(np.uint8))
        if start is not None:
            words = old.view(np.uint32).reshape(*w.shape, -1).transpose(2, 0, 1)
            w.put_vector(slice(start, start + len(words)), words)

    return step


def decode_global(line: Line) -> Step:
    pattern = rf"(buffer|global)_atomic_([su]?)({_VERBS})(?:_(x2|{_KINDS}))?"
    space, sign, verb, kind = line.match(pattern).groups()
    if kind in (None, "x2"):  # CDNA's spelling.
        kind = ("i" if sign == "s" else "u") + ("64" if kind else "32")
    returns = line.flag("glc") or line.flag("sc0") or "RETURN" in line.word("th")
    addresses.ignore_cache_hints(line)
    if space == "buffer":
        data, *operands = line.exactly(4)
        out = data if returns else None
    else:
        operands = line.exactly(4 if returns else 3)
        out = operands.pop(0) if returns else None
        data = operands.pop(1)
    locate = addresses.locator(line, space, operands, line.number("offset"), TYPES[kind].itemsize)
    update = _atomic(_UPDATES[verb], kind, data, out, locate)

    def step(w: Waves) -> None:
        w.count_access()
        update(w)

    return step


def decode_lds(line: Line) -> Step:
    verb, returns, kind = line.match(rf"ds_(add|sub|and|or|xor|max|min)(_rtn)?_({_KINDS})").groups()
    *out, address, data = line.exactly(3 if returns else 2)
    locate = addresses.locator(line, "ds", [address], line.number("offset"), TYPES[kind].itemsize)
    return _atomic(_UPDATES[verb], kind, data, out[0] if out else None, locate)
