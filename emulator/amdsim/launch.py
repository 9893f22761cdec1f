"""One launch of a kernel, with all that it takes to run it now or later."""

from dataclasses import dataclass, field

import torch

from amdsim import machine, program
from amdsim.errors import Fault, Unsupported
from amdsim.memory import ADDRESS_SPACE, Span


@dataclass(frozen=True)
class Launch:
    """Like a node of a GPU's graph, it fixes addresses and scalars but not what memory holds."""

    name: str
    module: str
    """With `name`, where Python defines the kernel."""
    assembly: str = field(repr=False)
    grid: tuple[int, int, int]
    waves: int
    """In each workgroup."""
    lds_bytes: int
    arguments: tuple[bytes, ...] = field(repr=False)
    storages: tuple[torch.UntypedStorage, ...] = field(repr=False)
    """What the pointers among the arguments point into. The launch keeps them alive."""
    bounded: bool = True
    """An access outside `storages` is a fault."""
    order: machine.Order = "together"

    def execute(self) -> int:
        """Run on host memory, and return how many wave instructions that took."""
        spans = [ADDRESS_SPACE]
        if self.bounded:
            spans = [Span(storage.data_ptr(), storage.nbytes()) for storage in self.storages]
        dispatch = machine.Dispatch(self.grid, self.waves, self.lds_bytes)
        try:
            code = program.load(self.assembly)
            return machine.run(code, dispatch, self.arguments, spans, self.order)
        except (Fault, Unsupported) as error:
            raise type(error)(f"{self.name}: {error}") from None
