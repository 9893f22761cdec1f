"""Instructions that move values between lanes, or depend on a lane's number."""

import re
from collections.abc import Callable

import numpy as np

from amdsim.errors import Unsupported
from amdsim.memory import Array
from amdsim.operands import Reader, register, source
from amdsim.syntax import Line
from amdsim.waves import Step, Waves


def _fetch(x: Array, origin: Array) -> Array:
    """Each lane's value from lane `origin` of its wave."""
    return x[np.arange(len(x))[:, None], origin % x.shape[1]]


def _operands(line: Line, sources: int) -> tuple[int, list[Reader]]:
    out, *rest = line.exactly(1 + sources)
    return register(out).first, [source(text) for text in rest]


def _read_first_lane(line: Line, lane: Array) -> Step:
    index, (read,) = _operands(line, 1)
    return lambda w: w.put_scalar(index, _fetch(read(w), w.exec.argmax(1)[:, None]))


def _read_lane(line: Line, lane: Array) -> Step:
    index, (read, which) = _operands(line, 2)
    return lambda w: w.put_scalar(index, _fetch(read(w), which(w)))


def _write_lane(line: Line, lane: Array) -> Step:
    index, (read, which) = _operands(line, 2)
    return lambda w: np.copyto(w.v[index], read(w), where=(lane == which(w)) & w.running)


def _count_lower_lanes(line: Line, lane: Array) -> Step:
    index, (mask, start) = _operands(line, 2)
    skipped = 32 if "_hi_" in line.name else 0
    lower = (1 << (lane - skipped).clip(0, 32)) - 1
    return lambda w: w.put_vector(index, np.bitwise_count(mask(w) & lower) + start(w))


def _backward_permute(line: Line, lane: Array) -> Step:
    """Idle lanes supply zero."""
    (index, (address, read)), offset = _operands(line, 2), line.number("offset")
    return lambda w: w.put_vector(index, _fetch(read(w) * w.exec, (address(w) + offset) >> 2))


def _forward_permute(line: Line, lane: Array) -> Step:
    """A lane that nothing is sent to gets zero. Of several senders, the highest wins."""
    (index, (address, read)), offset = _operands(line, 2), line.number("offset")

    def step(w: Waves) -> None:
        waves, senders = np.nonzero(w.exec)
        receivers = ((address(w) + offset) >> 2) % len(lane)
        received = np.zeros(w.shape, np.uint32)
        received[waves, receivers[waves, senders]] = read(w)[waves, senders]
        w.put_vector(index, received)

    return step


def _swizzle(line: Line, lane: Array) -> Step:
    (index, (read,)), pattern = _operands(line, 1), line.word("offset")
    found = re.fullmatch(r"swizzle\((SWAP|REVERSE),(\d+)\)", pattern)
    if not found:
        raise Unsupported(f"the modifier offset:{pattern}")
    origin = lane ^ (int(found[2]) if found[1] == "SWAP" else int(found[2]) - 1)
    return lambda w: w.put_vector(index, (read(w) * w.exec)[:, origin])


def _permute_rows(line: Line, lane: Array) -> Step:
    """Sixteen nibbles pick lanes from the same row of 16, or with "x" from the other."""
    index, (read, first_picks, last_picks) = _operands(line, 3)
    row = lane & 16 ^ (16 if "x16" in line.name else 0)
    reads_idle_lanes = line.numbers("op_sel", (0, 0))[0]

    def step(w: Waves) -> None:
        if not reads_idle_lanes and (~w.exec & w.running).any():
            raise Unsupported(f"{line.mnemonic} with idle lanes")
        picks = np.where(lane & 8, last_picks(w), first_picks(w)) >> lane % 8 * 4 & 15
        w.put_vector(index, _fetch(read(w), row | picks))

    return step


def _swap_rows(line: Line, lane: Array) -> Step:
    """The odd rows of the first register change places with the even rows of the second."""
    width = 16 if "16_swap" in line.name else 32
    one, other = (register(text).first for text in line.exactly(2))
    odd, across = lane & width != 0, lane ^ width

    def step(w: Waves) -> None:
        first, second = w.v[one], w.v[other]
        swapped = np.where(odd, second[:, across], first), np.where(odd, second, first[:, across])
        w.put_vector(one, swapped[0])
        w.put_vector(other, swapped[1])

    return step


_DECODERS: dict[str, Callable[[Line, Array], Step]] = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_mbcnt_lo_u32_b32": _count_lower_lanes,
    "v_mbcnt_hi_u32_b32": _count_lower_lanes,
    "ds_bpermute_b32": _backward_permute,
    "ds_permute_b32": _forward_permute,
    "ds_swizzle_b32": _swizzle,
    "v_permlane16_b32": _permute_rows,
    "v_permlanex16_b32": _permute_rows,
    "v_permlane16_swap_b32": _swap_rows,
    "v_permlane32_swap_b32": _swap_rows,
}


def decode(line: Line) -> Step:
    if line.name not in _DECODERS:
        raise line.unknown()
    return _DECODERS[line.name](line, np.arange(line.gpu.lanes))
