"""The time of a whole launch, which is that of its busiest compute unit or of its bytes."""

import heapq
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from amdcost import workgroups
from amdcost.cards import CARDS, SIMDS
from amdcost.trace import trace
from amdsim import Launch
from amdsim.gpus import GPUS
from amdsim.machine import MOST_WAVES
from amdsim.memory import Span

_SAMPLE = 24
_GOLDEN = (math.sqrt(5) - 1) / 2


class Estimate(NamedTuple):
    """In microseconds. Each of the six limits is what it would take if nothing else counted."""

    kernel: str
    launch: float
    memory: float
    vector: float = 0
    matrix: float = 0
    lds: float = 0
    loads: float = 0
    latency: float = 0
    workgroups: int = 0
    spills: int = 0

    @property
    def limits(self) -> dict[str, float]:
        names = ("memory", "vector", "matrix", "lds", "loads", "latency")
        return {name: getattr(self, name) for name in names}

    @property
    def overlapped(self) -> float:
        return self.launch + max(self.limits.values())

    @property
    def summed(self) -> float:
        """If the vector unit, the matrix unit and LDS take turns."""
        return max(self.overlapped, self.launch + self.vector + self.matrix + self.lds)


def _stated(assembly: str, name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+)", assembly)
    assert found, f"the assembly does not state {name}"
    return int(found[1])


def _sample(count: int, waves: int) -> list[int]:
    """One workgroup of each equal stretch, at places that follow no axis of the grid."""
    # A trace needs them all in one batch of the emulator.
    size = min(count, _SAMPLE, MOST_WAVES // waves)
    bounds = [count * part // size for part in range(size + 1)]
    return [
        start + int(part * _GOLDEN % 1 * (bounds[part + 1] - start))
        for part, start in enumerate(bounds[:-1])
    ]


def _busiest(sampled: Sequence[float], count: int, places: int) -> float:
    """Each of `count` workgroups in turn goes to the place with the least work."""
    loads = [0.0] * places
    for part in np.arange(count) * len(sampled) // count:
        heapq.heapreplace(loads, loads[0] + sampled[part])
    return max(loads)


def _resident(architecture: str, launch: Launch) -> int:
    """The workgroups that a compute unit holds at once."""
    by_registers = _stated(launch.assembly, "; Occupancy") * SIMDS // launch.waves
    gpu = GPUS[architecture]
    by_lds = gpu.lds_bytes // max(launch.lds_bytes, 1) * (1 if gpu.cdna else 2)
    return max(1, min(by_registers, by_lds))


def estimate(architecture: str, launch: Launch, tensor_bytes: Mapping[int, int]) -> Estimate:
    """`tensor_bytes` bounds what the launch can touch in the storages at some addresses."""
    card, compute_units = CARDS[architecture], GPUS[architecture].compute_units
    count = math.prod(launch.grid)
    events = trace(launch, sample := _sample(count, launch.waves))
    spans = list({Span(storage.data_ptr(), storage.nbytes()) for storage in launch.storages})
    demands = workgroups.demands(architecture, events, spans, launch.waves)
    num_bytes = sum(
        min(touched * count / len(sample), tensor_bytes.get(span.start, span.size))
        for span, touched in workgroups.distinct_bytes(events, spans).items()
    )

    def busiest(cycles: Sequence[float], places: int) -> float:
        return card.microseconds(_busiest(cycles, count, compute_units * places))

    # A workgroup of fewer than four waves leaves the other SIMDs to other workgroups.
    width = min(launch.waves, SIMDS)
    vector, matrix, lds, loads = np.array([demand.units for demand in demands]).T
    return Estimate(
        kernel=launch.name,
        launch=card.launch_us,
        memory=card.streaming(num_bytes),
        vector=busiest(vector / width, SIMDS // width),
        matrix=busiest(matrix / width, SIMDS // width),
        lds=busiest(lds, 1),
        loads=busiest(loads, 1),
        latency=busiest([demand.alone for demand in demands], _resident(architecture, launch)),
        workgroups=count,
        spills=_stated(launch.assembly, r"\.vgpr_spill_count"),
    )
