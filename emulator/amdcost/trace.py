"""Run some of a launch's workgroups, and list what their waves did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from amdsim import machine, program
from amdsim.launch import Launch
from amdsim.memory import Array, Memory, Span
from amdsim.waves import Step, Waves


class Access(NamedTuple):
    addresses: Array
    """[waves, lanes], in host memory."""
    live: Array
    size: int
    """Bytes a lane."""
    is_lds: bool
    is_store: bool


@dataclass
class Event:
    """One instruction, as some waves ran it together."""

    text: str
    place: tuple[int, int]
    """Its block of the program, and its line in that."""
    running: Array
    """bool [waves]. Those of a workgroup are neighbours."""
    accesses: list[Access] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.text.partition(" ")[0]

    @property
    def is_vector_memory(self) -> bool:
        return self.text.startswith(("buffer_", "global_", "flat_", "scratch_"))


class _Watched:
    """A memory that reports each access."""

    def __init__(self, memory: Memory, is_lds: bool, report: Callable[[Access], None]) -> None:
        self._memory, self._is_lds, self._report = memory, is_lds, report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)

    def _note(self, addresses: Array, size: int, live: Array | None, is_store: bool) -> None:
        live = np.broadcast_to(True if live is None else live, addresses.shape).copy()
        self._report(Access(addresses, live, size, self._is_lds, is_store))

    def load(self, addresses: Array, size: int, live: Array | None = None) -> Array:
        self._note(addresses, size, live, False)
        return self._memory.load(addresses, size, live)

    def store(self, addresses: Array, data: Array, live: Array | None = None) -> None:
        self._note(addresses, data.shape[-1], live, True)
        self._memory.store(addresses, data, live)


def _recording(block: program.Block, index: int, events: list[Event]) -> program.Block:
    steps = {text: step for step, text in block.steps}

    def report(access: Access) -> None:
        events[-1].accesses.append(access)

    def run(w: Waves) -> None:
        if not isinstance(w.lds, _Watched):
            vars(w).update(
                lds=_Watched(w.lds, True, report), memory=_Watched(w.memory, False, report)
            )
        running = w.running.ravel().copy()
        for line, text in enumerate(block.lines):
            events.append(Event(text, (index, line), running))
            step: Step | None = steps.get(text)
            if step:
                step(w)

    return block._replace(steps=[(run, f"block {index}")])


def trace(launch: Launch, workgroups: Sequence[int]) -> list[Event]:
    """In the order of execution, with the waves in lockstep."""
    events: list[Event] = []
    code = program.load(launch.assembly)
    blocks = [_recording(block, index, events) for index, block in enumerate(code.blocks)]
    machine.run(
        code._replace(blocks=blocks),
        machine.Dispatch(launch.grid, launch.waves, launch.lds_bytes),
        launch.arguments,
        [Span(storage.data_ptr(), storage.nbytes()) for storage in launch.storages],
        "together",
        workgroups,
    )
    return events
