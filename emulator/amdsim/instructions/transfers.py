"""Loads and stores."""

from typing import NamedTuple

import numpy as np

from amdsim.instructions import addresses
from amdsim.instructions.addresses import Locator
from amdsim.memory import POISON, Array
from amdsim.operands import HALVES, destination, register
from amdsim.syntax import Line
from amdsim.waves import M0, PendingLoad, Step, Waves

_NAME = (
    r"(?P<space>s|ds|buffer|global|scratch)_(?P<verb>load|store)(?P<pair>2|2st64)?_"
    r"(?P<lds>lds_)?(?P<early_half>d16_(?:hi_)?)?"
    r"(?P<sign>[usib]?)(?P<unit>byte|short|dword(?:x\d+)?|\d+)"
    r"(?P<late_half>_d16(?:_hi)?)?(?:_tr_b(?P<transposed>8|16))?"
)
_NOWHERE = 0x7FFFFFFF
"""Triton 3.8 idles a wave in a buffer load into LDS with this address, which the GPU drops."""


class _Form(NamedTuple):
    """What the name of a load or store says about its data."""

    size: int
    """Bytes for each lane and address."""
    signed: bool
    half: int | None
    """The half of a register that it fills or takes."""
    transposed: int
    """For a transposing read, the bytes of one element."""
    counted: bool
    """It counts towards `vmcnt`."""


def _size(unit: str) -> int:
    if unit.startswith("dword"):
        return 4 * int(unit.partition("x")[2] or 1)
    return {"byte": 1, "short": 2}.get(unit) or int(unit) // 8


def _transpose(raw: Array, element_bytes: int) -> Array:
    """Each 16 lanes read rows of a matrix, and receive its columns."""
    items = raw.view(f"u{element_bytes}")
    columns = items.reshape(len(raw), -1, items.shape[-1], 16).swapaxes(2, 3)
    return np.ascontiguousarray(columns).reshape(items.shape).view(np.uint8)


def _load(line: Line, form: _Form, out: str, locators: list[Locator]) -> Step:
    target, size = register(out), form.size
    put = Waves.put_vector if target.file == "v" else Waves.put_scalar
    span, file, narrow = target.span, target.file + "u", f"{'i' if form.signed else 'u'}{size}"
    if form.half is None:
        write = destination(out)
    else:  # With ECC, which CDNA always has, such a load clears the other half.
        write = destination(out, "u16", HALVES[form.half], keep=not line.gpu.cdna)

    def step(w: Waves) -> None:
        if form.counted:
            w.count_access()
        places = [locate(w) for locate in locators]
        parts = [memory.load(at, size, live) for memory, at, live in places]
        raw = parts[0] if len(parts) == 1 else np.concatenate(parts, -1)
        if size < 4:
            write(w, raw.view(narrow)[..., 0])
            return
        if form.transposed:
            raw = _transpose(raw, form.transposed)
        put(w, span, raw.view(np.uint32).transpose(2, 0, 1), file)

    return step


def _store(form: _Form, data: list[str], locators: list[Locator]) -> Step:
    first_byte = 2 if form.half else 0
    wanted = slice(first_byte, first_byte + form.size)
    parts = list(zip(map(register, data), locators, strict=True))

    def step(w: Waves) -> None:
        if form.counted:
            w.count_access()
        for (_, first, count), locate in parts:
            memory, at, live = locate(w)
            memory.store(at, w.words(first, count).view(np.uint8)[..., wanted], live)

    return step


def _load_into_lds(line: Line, space: str, size: int) -> Step:
    """The bytes are poison from the load until the wait that covers it."""
    operands, offset = line.exactly(addresses.OPERANDS[space]), line.number("offset")
    locate = addresses.locator(line, space, operands, offset, size)
    places = offset + np.arange(line.gpu.lanes) * size

    def step(w: Waves) -> None:
        memory, at, live = locate(w)
        offsets, lanes = w.s[M0] + places, w.active.copy()
        if space == "buffer":
            lanes &= w.s[M0] != _NOWHERE
        w.lds.check(offsets, size, lanes)
        to, poison = w.lds_base + offsets, np.full((*w.shape, size // 4), POISON, np.uint32)
        w.lds.store(to, poison.view(np.uint8), lanes)
        w.issued = w.issued + w.running
        w.pending.append(PendingLoad(w.issued, to, memory.load(at, size, live), lanes))

    return step


def wait(outstanding: int) -> Step:
    """`s_waitcnt vmcnt`: all but the latest `outstanding` memory instructions have finished."""

    def step(w: Waves) -> None:
        if not w.pending:
            return
        for number, to, data, lanes in w.pending:
            finished = (number <= w.issued - outstanding) & w.running
            if finished.any():
                w.lds.store(to, data, lanes & finished)
                lanes &= ~finished
        w.pending = [load for load in w.pending if load.lanes.any()]

    return step


def decode(line: Line) -> Step:
    name = line.match(_NAME)
    space, size = name["space"], _size(name["unit"])
    addresses.ignore_cache_hints(line)
    if name["lds"] or line.flag("lds"):
        if size not in (4, 16):  # The other sizes leave gaps between lanes.
            raise line.unknown()
        return _load_into_lds(line, space, size)
    half = name["early_half"] or name["late_half"]
    form = _Form(
        size=size,
        signed=name["sign"] in ("s", "i"),
        half=int("hi" in half) if half else None,
        transposed=int(name["transposed"] or 0) // 8,
        counted=space not in ("s", "ds"),
    )
    if name["pair"]:
        stride = size * (64 if name["pair"] == "2st64" else 1)
        offsets = [line.number("offset0") * stride, line.number("offset1") * stride]
    else:
        offsets = [line.number("offset")]
    loads = name["verb"] == "load"
    operands = line.exactly(addresses.OPERANDS[space] + (1 if loads else len(offsets)))
    if loads or space == "buffer":
        data = [operands.pop(0)]
    else:
        data = [operands.pop(1) for _ in offsets]
    locators = [addresses.locator(line, space, operands, offset, size) for offset in offsets]
    return _load(line, form, data[0], locators) if loads else _store(form, data, locators)
