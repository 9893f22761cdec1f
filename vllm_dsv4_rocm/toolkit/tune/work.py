"""The calls that are timed, and the places in the tables of tiles that each of them reads."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.linear import Projection, fuses
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import ANY, Table, Tile
from vllm_dsv4_rocm.compat import triton_jit

Candidate = Tile | None
"""None leaves a GEMM to BLAS, or gives several a launch each."""

_BOUNDS = (*(1 << shift for shift in range(17)), ANY)


@dataclass(frozen=True)
class Work:
    """One call of an op in a step."""

    name: str
    """No two are alike."""
    launch: Launch = field(compare=False)
    count: int
    """How often the step makes it."""
    context: int
    """The tokens that each request has."""

    @property
    def batch(self) -> int:
        return self.launch.batch

    @property
    def family(self) -> str:
        return OPS[self.launch.op].family


class Slot(NamedTuple):
    """What a table gives for one power of two, and for the sizes down to the one before."""

    table: str
    bound: int

    def __str__(self) -> str:
        return f"{self.table}[{'any' if self.bound == ANY else self.bound}]"


def _spread(table: Table[Candidate]) -> dict[int, Candidate]:
    bounds = sorted({*_BOUNDS, *table})
    return {bound: table[min(each for each in table if each >= bound)] for bound in bounds}


def tile_in(gpu: Gpu, slot: Slot) -> Candidate:
    table = getattr(gpu.tiles, slot.table)
    return table[min(bound for bound in table if bound >= slot.bound)]


def with_tile(gpu: Gpu, slot: Slot, tile: Candidate) -> Gpu:
    """All other slots keep their tiles. A breach of a table's rules raises ValueError."""
    entries = list((_spread(getattr(gpu.tiles, slot.table)) | {slot.bound: tile}).items())
    table = {
        bound: each
        for index, (bound, each) in enumerate(entries)
        if bound == ANY or each != entries[index + 1][1]
    }
    tables: dict[str, Any] = {slot.table: table}
    return replace(gpu, tiles=replace(gpu.tiles, **tables))


def _apart(gpu: Gpu, x: torch.Tensor, projections: tuple[Projection, ...]) -> tuple[Any, ...]:
    return tuple(OPS["linear"].triton(gpu, x, weight, 1, *rest) for weight, *rest in projections)


def call(gpu: Gpu, op: str, args: tuple[Any, ...]) -> Any:
    """As a layer would, which takes GEMMs apart if the tiles do not fuse them."""
    if op == "linears" and not fuses(gpu, len(args[0])):
        return _apart(gpu, *args)
    if op == "linears_and_norm" and not fuses(gpu, len(args[0])):
        first, *others = _apart(gpu, args[0], args[3])
        return *OPS["rms_norm"].triton(gpu, first, *args[1:3]), *others
    if op == "normed_linears" and not fuses(gpu, len(args[0])):
        first, second = OPS["rms_norm"].triton(gpu, *args[:3])
        return _apart(gpu, first, args[3]), second
    return OPS[op].triton(gpu, *args)


class _Watched(dict[int, Candidate]):
    """A table that notes the bound at which each of its readers stops."""

    def __init__(self, table: Table[Candidate]) -> None:
        super().__init__(table)
        self.stops: list[int] = []

    def items(self) -> Iterator[tuple[int, Candidate]]:  # type: ignore[override]
        self.stops.append(0)
        for bound, tile in _spread(dict(super().items())).items():
            self.stops[-1] = bound
            yield bound, tile

    def __getitem__(self, bound: int) -> Candidate:
        self.stops.append(bound)
        return super().__getitem__(bound)


class Trace(NamedTuple):
    slots: frozenset[Slot]
    launches: Hashable
    """Two sets of tiles that give equal ones take equally long."""


def trace(gpu: Gpu, launch: Launch) -> Trace:
    """What the call would read and launch. Nothing is compiled or run."""
    tables: dict[str, Any] = {name: _Watched(table) for name, table in gpu.tiles.tables.items()}
    watched = replace(gpu, tiles=replace(gpu.tiles, **tables))
    for table in tables.values():
        table.stops.clear()
    with triton_jit.held_back() as launches:
        call(watched, launch.op, launch.args)
    slots = frozenset(Slot(name, bound) for name, table in tables.items() for bound in table.stops)
    return Trace(slots, tuple(each.described() for each in launches))
