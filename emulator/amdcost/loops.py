"""Find the hot loop in a trace, and what it reads and waits for."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from amdcost.model import is_matrix
from amdcost.trace import Access, Event
from amdsim.gpus import Gpu
from amdsim.memory import Array, Span

_VECTOR_WAIT = re.compile(r"s_waitcnt.*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)")
_VECTOR_AND_LDS_WAIT = re.compile(r"s_wait_loadcnt_dscnt (\w+)")
_SCALAR_WAIT = re.compile(r"s_waitcnt.*lgkmcnt\(0\)|s_wait_kmcnt")


class Passes(NamedTuple):
    events: Sequence[Event]
    waves: int
    """How many times a wave made a pass."""
    is_loop: bool
    """If not, the compiler unrolled the loop whole, and a pass is the whole program."""


def hot_passes(events: Sequence[Event]) -> Passes:
    """From the first run of the busiest block of matrix instructions, up to its last."""
    work: collections.Counter[int] = collections.Counter()
    for event in filter(is_matrix, events):
        work[event.block] += event.waves
    starts: dict[int, list[int]] = {block: [] for block in work}
    is_new = True
    for i, event in enumerate(events):
        is_new = is_new or event.block != events[i - 1].block
        if is_new and event.block in work:
            starts[event.block].append(i)
        is_new = event.text.startswith(("s_branch", "s_cbranch"))
    repeated = [block for block in work if len(starts[block]) > 1]
    if not repeated:
        return Passes(events, events[0].waves, False)
    *runs, last = starts[max(repeated, key=work.__getitem__)]
    return Passes(events[runs[0] : last], sum(events[i].waves for i in runs), True)


def dots(events: Sequence[Event]) -> int:
    return sum(event.waves for event in events if is_matrix(event))


def _reads(events: Sequence[Event], span: Span) -> Iterator[tuple[Access, Array]]:
    for access in (access for event in events for access in event.accesses):
        if not access.is_lds and not access.is_store:
            offsets = access.addresses[access.live] - span.start
            if (offsets := offsets[(offsets >= 0) & (offsets < span.size)]).size:
                yield access, offsets


def distinct_bytes(events: Sequence[Event], spans: Sequence[Span]) -> int:
    """Of `spans`, that `events` read. What several waves read comes from memory once."""
    total = 0
    for span in spans:
        by_size = collections.defaultdict(list)
        for access, offsets in _reads(events, span):
            by_size[access.size].append(offsets)
        total += sum(size * len(np.unique(np.concatenate(at))) for size, at in by_size.items())
    return total


def load_width(events: Sequence[Event], spans: Sequence[Span]) -> int:
    """The bytes a lane of the loads that bring the most of `spans`."""
    brought: collections.Counter[int] = collections.Counter()
    for span in spans:
        for access, offsets in _reads(events, span):
            brought[access.size] += access.size * offsets.size
    return max(brought, key=brought.__getitem__)


def _outstanding(text: str) -> int | None:
    """How many vector loads a wait leaves in flight."""
    if found := _VECTOR_AND_LDS_WAIT.match(text):
        return int(found[1], 0) >> 8
    found = _VECTOR_WAIT.match(text)
    return int(found[1] or found[2], 0) if found else None


def exposed_waits(events: Sequence[Event], gpu: Gpu) -> list[str]:
    """The loads that are waited for before the matrix unit has had any work since their issue."""
    counted = ("buffer_", "global_", "scratch_")
    vector: list[tuple[str, int]] = []
    scalar: list[tuple[str, int]] = []
    dots, exposed = 0, set()
    for event in events:
        landed = []
        if is_matrix(event):
            dots += 1
        elif event.text.startswith("s_load"):
            scalar.append((event.text, dots))
        elif event.text.startswith(counted) and (gpu.cdna or "_load" in event.name):
            vector.append((event.text, dots))
        if (left := _outstanding(event.text)) is not None:
            count = max(0, len(vector) - left)
            landed, vector = vector[:count], vector[count:]
        if _SCALAR_WAIT.match(event.text):
            landed, scalar = landed + scalar, []
        exposed |= {text for text, then in landed if then == dots and "_load" in text}
    return sorted(exposed)
