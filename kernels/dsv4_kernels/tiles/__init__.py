"""The tiles of each family of GPUs, with the rules that their kernels rely on. It needs no torch.

In every GEMM, M counts tokens, N a weight's output rows, and K its inputs.

    HOPPER        timed on an H100
    GFX...        not timed on AMD hardware: chosen by the model of tools/amd_times.py
    INTERPRETER   large, since it pays for each program and loop step, whatever their size
"""

from dataclasses import dataclass, field

from dsv4_kernels.tiles import attention, experts, linear, mhc
from dsv4_kernels.tiles.base import ANY, Table, Tile, pick
from dsv4_kernels.tiles.thresholds import Thresholds

__all__ = ["ANY", "Table", "Thresholds", "Tile", "Tiles", "pick"]


@dataclass(frozen=True, kw_only=True)
class Tiles(linear.LinearTables, experts.ExpertTables, attention.AttentionTables, mhc.MhcTables):
    """Every table of one GPU, and its thresholds."""

    thresholds: Thresholds = field(default_factory=Thresholds)


def _of_family(family: str, **thresholds: int) -> Tiles:
    parts = (getattr(module, family) for module in (linear, experts, attention, mhc))
    tables = {name: table for part in parts for name, table in vars(part).items()}
    return Tiles(**tables, thresholds=Thresholds(**thresholds))


HOPPER = _of_family("HOPPER")
GFX90A = _of_family("GFX90A")
# A launch costs these twice what it costs an H100. At seven tokens, gfx942's two ways are level.
GFX942 = _of_family("GFX942", max_tokens_by_token=4)
GFX950 = _of_family("GFX950", max_tokens_by_token=8)
# With the tile for more tokens, the sum that takes the shared expert's projection spills.
GFX11 = _of_family("GFX11", max_tokens_joined=16)
GFX12 = _of_family("GFX12", max_tokens_joined=16)
INTERPRETER = _of_family("INTERPRETER")
