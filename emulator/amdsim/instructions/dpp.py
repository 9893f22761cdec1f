"""DPP modifiers, with which an instruction takes its first source from another lane."""

import numpy as np

from amdsim.memory import Array
from amdsim.operands import Reader, Writer
from amdsim.syntax import Line
from amdsim.waves import Waves


def _pattern(line: Line) -> tuple[Array, Array]:
    """The lane that each lane reads, and whether there is one. A row has 16 lanes."""
    lane = np.arange(line.gpu.lanes)
    row, place, always = lane & ~15, lane & 15, lane >= 0
    if quad := line.numbers("quad_perm", ()):
        return lane & ~3 | np.array(quad)[lane & 3], always
    if by := line.number("row_shr"):
        return lane - by, place >= by
    if by := line.number("row_shl"):
        return lane + by, place + by < 16
    if by := line.number("row_ror"):
        return row | (place - by) & 15, always
    if by := line.number("wave_shr"):
        return lane - by, lane >= by
    if by := line.number("wave_shl"):
        return lane + by, lane + by < len(lane)
    if last := line.number("row_bcast"):
        return row - 1 if last == 15 else np.full_like(lane, 31), lane > last
    if "row_share" in line.modifiers:
        return row | line.number("row_share"), always
    if line.flag("row_half_mirror"):
        return lane ^ 7, always
    if line.flag("row_mirror"):
        return lane ^ 15, always
    return lane ^ line.number("row_xmask"), always


def wrap(line: Line, read: Reader, write: Writer, old: Reader | None) -> tuple[Reader, Writer]:
    """Reroute a source, and guard the destination. `old` reads that, unless it is a lane mask."""
    origin, exists = _pattern(line)
    origin, lane = origin % line.gpu.lanes, np.arange(line.gpu.lanes)
    reads_zeros, reads_idle_lanes = line.flag("bound_ctrl"), line.number("fi")
    rows, banks = line.number("row_mask"), line.number("bank_mask", 15)
    enabled = (rows >> lane // 16) & (banks >> lane % 16 // 4) & 1 == 1

    def usable(w: Waves) -> Array:
        return exists if reads_idle_lanes or w.live is None else exists & w.exec[:, origin]

    def read_across(w: Waves) -> Array:
        return np.where(usable(w), read(w)[:, origin], 0)

    def write_enabled(w: Waves, values: Array) -> None:
        lanes = enabled if reads_zeros else enabled & usable(w)
        if old is None:
            write(w, values & lanes)
        else:
            before = old(w)
            write(w, np.where(lanes, values.astype(before.dtype, copy=False), before))

    return read_across, write_enabled
