"""Put each workload's launches through the model."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from amdcost import loops, model
from amdcost.trace import Event, trace
from amdcost.workloads import Workload, streamed
from amdsim import EmulatedDriver, Launch
from amdsim.gpus import GPUS
from amdsim.memory import Span
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS

_SAMPLE = 8
"""Workgroups that read the same bytes are neighbours along x, and no more than this many."""
_PARTS = {"_up_kernel": ", up", "_down_kernel": ", down"}
_BY_CHIPLET = {"_paged_kernel"}
"""Kernels that put those neighbours on one chiplet."""
_PREPARING = {"_sort_kernel"}
"""Kernels whose results steer a hot loop, and so have to run."""


class Loop(NamedTuple):
    """Cycles are those of a compute unit, for one pass of one workgroup."""

    name: str
    kernel: str
    ceiling: float
    """The memory's cycles over the largest of all four."""
    limit: str
    bytes: float
    memory: float
    vector: float
    matrix: float
    lds: float
    whole_ceiling: float
    """The same ratio for a whole program, with what comes before and after its loop."""
    is_loop: bool
    workgroups: int
    compute_units: int
    megabytes: float
    """What the launch streams, if all workgroups read as much as those sampled."""
    load_bytes: int
    """A lane's, in the loads of the weights or keys."""
    exposed_waits: list[str]
    spills: int


class _Collector(EmulatedDriver):
    def __init__(self, architecture: str) -> None:
        super().__init__(architecture)
        self.hot: list[Launch] = []

    def submit(self, launch: Launch) -> None:
        if launch.name in _PREPARING:
            launch.execute()
        elif re.search(r"\n\s+v_(mfma|wmma)", launch.assembly):
            self.hot.append(launch)


def _cycles(architecture: str, events: Sequence[Event], num_bytes: float) -> dict[str, float]:
    costs = {"vector": model.vector_cycles, "matrix": model.matrix_cycles, "lds": model.lds_cycles}
    return {"memory": model.memory_cycles(architecture, num_bytes)} | {
        unit: sum(cost(architecture, event) for event in events) for unit, cost in costs.items()
    }


def _ceiling(cycles: dict[str, float]) -> float:
    return round(cycles["memory"] / max(cycles.values()), 3)


def _sample(gpu: Gpu, launch: Launch, last_block: bool) -> range:
    x, y, _ = launch.grid
    if launch.name in _BY_CHIPLET:
        return range(0, x, gpu.chiplets)[:_SAMPLE]
    first = x * (y - 1) if last_block else 0
    return range(first, first + min(x, _SAMPLE))


def _loop(gpu: Gpu, workload: Workload, launch: Launch, streamed: Sequence[Span]) -> Loop:
    sample = _sample(gpu, launch, workload.last_block)
    events = trace(launch, sample)
    passes = loops.hot_passes(events)
    num_passes = passes.waves / launch.waves
    all_bytes = loops.distinct_bytes(events, streamed)
    # A pass loads for later ones, and the last loads nothing new. So bytes follow the dots.
    share = loops.dots(passes.events) / loops.dots(events)
    # The first pass alone may read a short stream, and does so before its dots.
    blocks = {event.block for event in passes.events}
    every_pass = [event for event in events if event.block in blocks]
    in_loop = [span for span in streamed if loops.distinct_bytes(every_pass, [span])]
    num_bytes = share * loops.distinct_bytes(events, in_loop)
    cycles = _cycles(gpu.name, passes.events, num_bytes)
    spills = re.search(r"\.vgpr_spill_count:\s+(\d+)", launch.assembly)
    assert spills
    return Loop(
        name=workload.name + _PARTS.get(launch.name, ""),
        kernel=launch.name,
        ceiling=_ceiling(cycles),
        limit=max(cycles, key=cycles.__getitem__),
        bytes=round(num_bytes / num_passes),
        **{unit: round(count / num_passes) for unit, count in cycles.items()},
        whole_ceiling=_ceiling(_cycles(gpu.name, events, all_bytes)),
        is_loop=passes.is_loop,
        workgroups=math.prod(launch.grid),
        compute_units=gpu.compute_units,
        megabytes=round(all_bytes / len(sample) * math.prod(launch.grid) / 1e6, 1),
        load_bytes=loops.load_width(passes.events, streamed),
        exposed_waits=loops.exposed_waits(passes.events, GPUS[gpu.name]) if passes.is_loop else [],
        spills=int(spills[1]),
    )


def survey(gpu: Gpu, chosen: Iterable[Workload]) -> Iterator[Loop]:
    """The hot loops of an AMD GPU, with its tiles."""
    with _Collector(gpu.name).activated() as driver:
        for workload in chosen:
            args = workload.arguments()
            OPS[workload.launch.op].triton(gpu, *args)
            spans = [Span(tensor.data_ptr(), tensor.nbytes) for tensor in streamed(args)]
            launches, driver.hot = driver.hot, []
            for launch in launches:
                yield _loop(gpu, workload, launch, spans)
