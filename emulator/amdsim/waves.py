"""The state of a team of waves. Every array has an axis of waves, then one of lanes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from amdsim.memory import POISON, Array, Memory, Private

# Places among the scalar registers.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
AGPRS = 256
"""Where the accumulation registers begin among the vector registers."""


class Spaces(NamedTuple):
    """The memories that a team can address."""

    memory: Memory
    lds: Private
    lds_base: Array
    """[waves, 1]: where the LDS of each wave's workgroup begins."""
    scratch: Private | None


class PendingLoad(NamedTuple):
    """A load into LDS that no wait has covered yet."""

    number: Array
    """`Waves.issued` just after it."""
    addresses: Array
    data: Array
    lanes: Array


class Waves:
    """Waves that step together wherever their program counters agree."""

    running: Array
    """[waves, 1]: those at the present block."""
    all_running: bool
    exec: Array
    active: Array
    """The lanes that EXEC enables in running waves."""
    live: Array | None
    """`active`, or None when that is every lane."""

    def __init__(self, count: int, lanes: int, registers: int, spaces: Spaces) -> None:
        self.shape = (count, lanes)
        self.memory, self.lds, self.lds_base, self.scratch = spaces
        self.v = np.full((registers, count, lanes), POISON, np.uint32)
        self.s = np.full((128, count, 1), POISON, np.uint32)
        self.s[EXEC : EXEC + 2] = 0xFFFFFFFF
        # Both files under each 32-bit type ("vf", "su", ...), which saves a view an operand.
        self.files = {
            name + letter: file.view(f"{letter}4")
            for name, file in (("v", self.v), ("s", self.s))
            for letter in "uif"
        }
        self.scc = np.zeros((count, 1), bool)
        self.block = np.zeros(count, int)
        self.ended = np.zeros(count, bool)
        self.issued = np.zeros((count, 1), int)
        self.pending: list[PendingLoad] = []
        self.running, self.all_running = np.ones((count, 1), bool), True
        self._follow_exec()

    def select(self, running: Array) -> None:
        """From now on, instructions act on the waves in `running` alone."""
        if running.tobytes() != self.running.tobytes():
            self.running, self.all_running = running[:, None], bool(running.all())
            self._follow_exec()

    def _follow_exec(self) -> None:
        self.exec = self.mask(EXEC)
        self.active = self.exec if self.all_running else self.exec & self.running
        self.live = None if self.active.all() else self.active

    def mask(self, index: int) -> Array:
        """The lane mask in the scalar registers from `index` on, as bool [waves, lanes]."""
        words = np.ascontiguousarray(self.s[index : index + self.shape[1] // 32, :, 0].T)
        return np.unpackbits(words.view(np.uint8), 1, bitorder="little").view(bool)

    def words(self, first: int, count: int) -> Array:
        """A tuple of vector registers as uint32 [waves, lanes, count]."""
        return np.ascontiguousarray(self.v[first : first + count].transpose(1, 2, 0))

    def put_vector(self, index: int | slice, values: Array, file: str = "vu") -> None:
        if self.live is None:
            self.files[file][index] = values
        else:
            np.copyto(self.files[file][index], values, "unsafe", self.live)

    def put_scalar(self, index: int | slice, values: Array, file: str = "su") -> None:
        if self.all_running:
            self.files[file][index] = values
        else:
            np.copyto(self.files[file][index], values, "unsafe", self.running)
        if (index.start if isinstance(index, slice) else index) >= EXEC:
            self._follow_exec()

    def put_scc(self, values: Array) -> None:
        if self.all_running:
            self.scc[:] = values
        else:
            np.copyto(self.scc, values, where=self.running)

    def count_access(self) -> None:
        """Note a vector memory instruction. Waits count them, which only pending loads feel."""
        if self.pending:
            self.issued = self.issued + self.running


Step = Callable[[Waves], None]
"""A decoded instruction."""
