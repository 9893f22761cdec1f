"""Start a kernel's waves as the hardware does, and run them from barrier to barrier."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from amdsim.errors import Fault
from amdsim.memory import Array, Memory, Private, Span
from amdsim.program import Block, Program
from amdsim.waves import EXEC, TTMP, VCC, Spaces, Waves

Order = Literal["together", "forward", "backward"]
"""How a workgroup's waves take turns.

"together" runs them in lockstep, which is quickest and hides a missing barrier. With the other
two, each wave runs as far as the next barrier before its neighbour moves.
"""

# More waves in one array share NumPy's overhead, until their registers outgrow the CPU's cache.
MOST_WAVES = 256
# A wide scalar load of the last argument reads past the segment's end.
_KERNARG_PADDING = 64
# The user registers that precede the kernarg pointer, if the descriptor asks for them.
_LEADING_SGPRS = {"private_segment_buffer": 4, "dispatch_ptr": 2, "queue_ptr": 2}


class Dispatch(NamedTuple):
    grid: tuple[int, int, int]
    """In workgroups."""
    waves: int
    """In each workgroup."""
    lds_bytes: int
    """Beyond what the kernel's descriptor reserves."""


def _taken(w: Waves, branch: str) -> Array:
    condition = branch.removeprefix("s_cbranch_")
    if condition.startswith("scc"):
        return w.scc[:, 0] if condition == "scc1" else ~w.scc[:, 0]
    nonzero = w.mask(VCC if condition.startswith("vcc") else EXEC).any(1)
    return np.asarray(nonzero == condition.endswith("nz"))


def _run_block(w: Waves, block: Block) -> None:
    for step, text in block.steps:
        try:
            step(w)
        except Fault as fault:
            raise Fault(f"{fault}: {text}") from None


def _run_to_barrier(w: Waves, program: Program) -> int:
    """Run until every wave waits or has ended, and count the instructions."""
    ready, executed = ~w.ended, 0
    while (places := w.block[ready]).size:
        # The earliest block goes first, so that waves which parted meet again.
        at = int(places.min())
        running, block = ready & (w.block == at), program.blocks[at]
        w.select(running)
        _run_block(w, block)
        executed += len(block.lines) * int(np.count_nonzero(running))
        w.block[running] = program.labels[block.label] if block.ending == "s_branch" else at + 1
        if block.ending.startswith("s_cbranch"):
            w.block[running & _taken(w, block.ending)] = program.labels[block.label]
        elif block.ending == "s_endpgm":
            w.ended |= running
            ready &= ~running
        elif block.ending.startswith("s_barrier"):
            ready &= ~running
    return executed


def _identify(w: Waves, program: Program, group_ids: Sequence[Array], members: Array) -> None:
    """Tell each lane its thread, and each wave its workgroup (x, y, z)."""
    lanes, settings = program.gpu.lanes, program.settings
    w.v[0] = members[:, None] * lanes + np.arange(lanes)
    x, y, z = (ids[:, None] for ids in group_ids)
    if program.gpu.architecture.startswith("gfx12"):
        w.s[TTMP + 9], w.s[TTMP + 7], w.s[TTMP + 8] = x, z << 16 | y, members[:, None] << 25
        return
    index = settings["user_sgpr_count"]
    for axis, ids in (("x", x), ("y", y), ("z", z)):
        if settings[f"system_sgpr_workgroup_id_{axis}"]:
            w.s[index] = ids
            index += 1


def _start(
    program: Program, dispatch: Dispatch, groups: Array, teams: Array, memory: Memory, kernarg: int
) -> list[Waves]:
    """For each row of `teams`, the waves with those numbers in all of `groups`."""
    settings, lanes, size = program.settings, program.gpu.lanes, teams.shape[1]
    count, scratch_bytes = len(groups) * size, settings["private_segment_fixed_size"]
    lds_bytes = settings["group_segment_fixed_size"] + dispatch.lds_bytes
    if lds_bytes > program.gpu.lds_bytes:
        raise Fault(f"{lds_bytes} bytes of LDS, of {program.gpu.lds_bytes}")
    lds = Private("the workgroup's LDS", (len(groups),), lds_bytes)
    group_ids = np.unravel_index(groups.repeat(size), dispatch.grid[::-1])[::-1]
    pointer = sum(n * settings.get(f"user_sgpr_{name}", 0) for name, n in _LEADING_SGPRS.items())
    started = []
    for team in teams:
        scratch = Private("scratch", (count, lanes), scratch_bytes) if scratch_bytes else None
        spaces = Spaces(memory, lds, lds.bases.repeat(size)[:, None], scratch)
        w = Waves(count, lanes, program.registers, spaces)
        # No argument is preloaded: a kernel's first lines load them for firmware that cannot.
        w.s[pointer], w.s[pointer + 1] = kernarg & 0xFFFFFFFF, kernarg >> 32
        _identify(w, program, group_ids, np.tile(team, len(groups)))
        started.append(w)
    return started


def _hidden_arguments(dispatch: Dispatch, lanes: int) -> dict[str, int]:
    hidden = {"grid_dims": 3, "dynamic_lds_size": dispatch.lds_bytes}
    for axis, count, size in zip("xyz", dispatch.grid, (dispatch.waves * lanes, 1, 1), strict=True):
        hidden |= {f"block_count_{axis}": count, f"group_size_{axis}": size}
    return hidden


@np.errstate(all="ignore")
def run(
    program: Program,
    dispatch: Dispatch,
    arguments: Sequence[bytes],
    spans: Sequence[Span],
    order: Order,
    only: Sequence[int] | None = None,
) -> int:
    """Run a kernel that may touch `spans`, and return how many wave instructions that took.

    `only` picks some workgroups, which count along x first.
    """
    segment = program.kernarg(arguments, _hidden_arguments(dispatch, program.gpu.lanes))
    kernarg = np.frombuffer(segment + bytes(_KERNARG_PADDING), np.uint8)
    address = kernarg.ctypes.data
    memory = Memory("the tensors", [*spans, Span(address, kernarg.nbytes)])
    members = np.arange(dispatch.waves)
    teams = {
        "together": members[None],
        "forward": members[:, None],
        "backward": members[::-1, None],
    }[order]
    chosen = range(math.prod(dispatch.grid)) if only is None else only
    batch, executed = MOST_WAVES // teams.shape[1], 0
    for first in range(0, len(chosen), batch):
        groups = np.array(chosen[first : first + batch])
        started = _start(program, dispatch, groups, teams, memory, address)
        while not all(w.ended.all() for w in started):
            executed += sum(_run_to_barrier(w, program) for w in started)
    return executed
