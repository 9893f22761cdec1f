"""The tiles of each family of GPUs, with the rules that their kernels rely on. It needs no torch.

In every GEMM, M counts tokens, N a weight's output rows, and K its inputs.

    HOPPER        timed on an H100
    GFX...        not timed on AMD hardware: chosen by the model of tools/hot_loops.py
    INTERPRETER   large, since it pays for each program and loop step, whatever their size
"""

from dataclasses import dataclass

from dsv4_kernels.tiles import attention, experts, linear, mhc
from dsv4_kernels.tiles.base import ANY, Table, Tile, pick

__all__ = ["ANY", "Table", "Tile", "Tiles", "pick"]


@dataclass(frozen=True, kw_only=True)
class Tiles(linear.LinearTables, experts.ExpertTables, attention.AttentionTables, mhc.MhcTables):
    """Every table of one GPU."""


def _joined(family: str) -> Tiles:
    parts = (getattr(module, family) for module in (linear, experts, attention, mhc))
    return Tiles(**{name: table for part in parts for name, table in vars(part).items()})


HOPPER = _joined("HOPPER")
GFX90A = _joined("GFX90A")
GFX942 = _joined("GFX942")
GFX950 = _joined("GFX950")
GFX11 = _joined("GFX11")
GFX12 = _joined("GFX12")
INTERPRETER = _joined("INTERPRETER")
