"""What each workgroup of a trace asks of its compute unit, and how long it would take alone."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from amdcost import cards, instructions
from amdcost.instructions import Cycles
from amdcost.trace import Event
from amdsim.gpus import GPUS
from amdsim.memory import Span

_COUNTS = re.compile(r"(vm|lgkm)cnt\((\d+)\)|s_wait_(load|ds|km)cnt (\w+)")
_BOTH_COUNTS = re.compile(r"s_wait_loadcnt_dscnt (\w+)")
_LINE_BYTES = 128


class Demand(NamedTuple):
    """In cycles."""

    units: Cycles
    """Of all its waves together."""
    alone: float
    """Its first wave's instructions one after another, with the waits for their loads."""


def _waits(text: str) -> dict[str, int]:
    """By counter, how many of its operations this instruction leaves in flight."""
    if found := _BOTH_COUNTS.match(text):
        return {"load": int(found[1], 0) >> 8, "ds": int(found[1], 0) & 0xFF}
    return {a or b: int(m or n, 0) for a, m, b, n in _COUNTS.findall(text)}


def _counter(architecture: str, event: Event) -> str | None:
    is_split = architecture.startswith("gfx12")
    if event.text.startswith("ds_"):
        return "ds" if is_split else "lgkm"
    if event.text.startswith("s_load"):
        return "km" if is_split else "lgkm"
    if event.is_vector_memory and (GPUS[architecture].cdna or "_load" in event.name):
        return "load" if is_split else "vm"
    return None


def _latency_us(
    event: Event, wave: int, spans: Sequence[Span], seen: set[tuple[int, int]]
) -> float:
    """An instruction misses the caches if this wave has not yet touched its first lane's line.

    Lines count from a storage's start, which a GPU's allocator aligns and the host's does not.
    What lies in no storage is the kernel's arguments, which a launch's own cost covers.
    """
    access = next((access for access in event.accesses if not access.is_lds), None)
    if access is None:
        return cards.LDS_LATENCY_US
    lines = {
        (span.start, (address - span.start) // _LINE_BYTES)
        for address in access.addresses[wave][access.live[wave]].ravel()[:1].tolist()
        for span in spans
        if span.start <= address < span.start + span.size
    }
    is_hit = lines <= seen or access.is_store
    seen |= lines
    return cards.CACHE_LATENCY_US if is_hit else cards.MEMORY_LATENCY_US


def _alone(
    architecture: str,
    events: Sequence[Event],
    costs: Sequence[Cycles],
    spans: Sequence[Span],
    wave: int,
) -> float:
    card, issue = cards.CARDS[architecture], instructions.issue_cycles(architecture)
    in_flight: dict[str, list[float]] = collections.defaultdict(list)
    seen: set[tuple[int, int]] = set()
    clock = matrix_free = 0.0
    for event, cost in zip(events, costs, strict=True):
        if not event.running[wave]:
            continue
        if cost.matrix:
            clock = max(clock, matrix_free)
            matrix_free = clock + cost.matrix
        clock += max(issue, cost.vector, cost.lds)
        if event.text.startswith("s_wait"):
            for name, left in _waits(event.text).items():
                landed = max(0, len(in_flight[name]) - left)
                clock = max([clock, *in_flight[name][:landed]])
                del in_flight[name][:landed]
        elif counter := _counter(architecture, event):
            in_flight[counter].append(clock + card.cycles(_latency_us(event, wave, spans, seen)))
    return clock


def demands(
    architecture: str, events: Sequence[Event], spans: Sequence[Span], waves: int
) -> list[Demand]:
    """One for each workgroup, of `waves` waves."""
    # Each pass through a loop has the same pattern of banks.
    by_place = {event.place: event for event in reversed(events)}
    cost_at = {place: instructions.cycles(architecture, event) for place, event in by_place.items()}
    costs = [cost_at[event.place] for event in events]
    running = np.array([event.running for event in events]).reshape(len(events), -1, waves)
    totals = running.sum(2).T @ np.array(costs)
    paths = [running[:, group, 0].tobytes() for group in range(len(totals))]
    alone = {
        path: _alone(architecture, events, costs, spans, paths.index(path) * waves)
        for path in {*paths}
    }
    return [Demand(Cycles(*total), alone[path]) for total, path in zip(totals, paths, strict=True)]


def distinct_bytes(events: Sequence[Event], spans: Sequence[Span]) -> Mapping[Span, int]:
    """Of each span, that `events` read or write. What several waves read comes from memory once."""
    by_size = collections.defaultdict(list)
    for access in (access for event in events for access in event.accesses if not access.is_lds):
        by_size[access.size].append(access.addresses[access.live])
    touched = {size: np.unique(np.concatenate(each)) for size, each in by_size.items()}
    return {
        span: sum(
            size * int(np.ptp(at.searchsorted([span.start, span.start + span.size])))
            for size, at in touched.items()
        )
        for span in spans
    }
