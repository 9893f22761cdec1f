"""Execute the assembly that a compiler emits for an AMD GPU, on NumPy arrays of lanes.

It models values, not time, from AMD's ISA manuals. `docs/emulator.md` lists its limits.
"""

from amdsim.driver import EmulatedDriver, emulating
from amdsim.errors import Fault, Unsupported
from amdsim.launch import Launch
from amdsim.machine import Order

__all__ = ["EmulatedDriver", "Fault", "Launch", "Order", "Unsupported", "emulating"]
