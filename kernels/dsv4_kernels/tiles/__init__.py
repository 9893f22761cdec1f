"""The tiles of each family of GPUs, with the rules that their kernels rely on. It needs no torch.

In every GEMM, M counts tokens, N a weight's output rows, and K its inputs.

    HOPPER        timed on an H100
    CDNA          not timed on AMD hardware: chosen to fit 64 KiB of LDS without spilling
    RDNA          cut further, since a lane has 256 registers and holds whole operands
    INTERPRETER   large, since it pays for each program and loop step, whatever their size
"""

from dataclasses import dataclass

from dsv4_kernels.tiles import attention, experts, linear, mhc
from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile, pick

__all__ = ["ANY", "CDNA", "HOPPER", "INTERPRETER", "RDNA", "Table", "Tile", "Tiles", "pick"]


@dataclass(frozen=True, kw_only=True)
class Tiles(linear.LinearTables, experts.ExpertTables, attention.AttentionTables, mhc.MhcTables):
    """Every table of one GPU."""


def _joined(*parts: Tables) -> Tiles:
    return Tiles(**{name: table for part in parts for name, table in vars(part).items()})


HOPPER = _joined(linear.HOPPER, experts.HOPPER, attention.HOPPER, mhc.HOPPER)
CDNA = _joined(linear.CDNA, experts.CDNA, attention.CDNA, mhc.CDNA)
RDNA = _joined(linear.RDNA, experts.RDNA, attention.RDNA, mhc.RDNA)
INTERPRETER = _joined(
    linear.INTERPRETER, experts.INTERPRETER, attention.INTERPRETER, mhc.INTERPRETER
)
