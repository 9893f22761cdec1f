"""What all tiles and their tables have in common."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from dsv4_kernels import dims

ANY = sys.maxsize
"""The bound of a table's last entry."""


def _is_power_of_2(value: int) -> bool:
    return value == dims.next_power_of_2(value)


@dataclass(frozen=True, kw_only=True)
class Tile:
    """The last three fields are options of Triton's AMD compiler. Other GPUs ignore them."""

    num_warps: int = 4
    matrix_instr_nonkdim: int = 16
    """The side of an MFMA instruction. With 0, Triton chooses; AMD's guide prefers 16."""
    waves_per_eu: int = 0
    """Unless it is 0, registers are rationed so that a SIMD holds this many waves."""
    kpack: int = 1
    """2 doubles the width of a dot's LDS reads, on gfx90a and gfx942."""

    def __post_init__(self) -> None:
        self._require(self.matrix_instr_nonkdim in (0, 16, 32), "an MFMA has a side of 16 or 32")
        self._require(0 <= self.waves_per_eu <= 16, "waves_per_eu must be 0 to 16")
        self._require(self.kpack in (1, 2), "kpack must be 1 or 2")
        for name, value in vars(self).items():
            if name.startswith("block_") or name.endswith(("split_k", "num_warps")):
                self._require(_is_power_of_2(value), f"{name} must be a power of two")

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{self}: {rule}")


@dataclass(frozen=True, kw_only=True)
class StreamingTile(Tile):
    non_temporal: bool = False
    """Whether weights pass through the caches without staying. It suits what is read only once."""

    @property
    def cache_modifier(self) -> str:
        return ".cg" if self.non_temporal else ""


T = TypeVar("T")
Table = Mapping[int, T]
"""From the largest batch that a tile serves to that tile, in rising order."""


def pick(table: Table[T], batch: int) -> T:
    """The first tile that holds `batch`."""
    for largest, tile in table.items():
        if batch <= largest:
            return tile
    raise ValueError(f"no tile holds a batch of {batch}")


@dataclass(frozen=True, kw_only=True)
class Tables:
    """A batch counts tokens, unless its table says otherwise."""

    @property
    def tables(self) -> dict[str, Table[Any]]:
        return {name: table for name, table in vars(self).items() if isinstance(table, Mapping)}

    def __post_init__(self) -> None:
        for name, table in self.tables.items():
            *bounds, last = table
            # The warm-up and the self-check meet each tile at a power of two, or just above one.
            if last != ANY or bounds != sorted(bounds) or not all(map(_is_power_of_2, bounds)):
                raise ValueError(f"{name}: bounds must be rising powers of two, and then ANY")


SomeTables = TypeVar("SomeTables", bound=Tables)


def with_options(tables: SomeTables, **options: int) -> SomeTables:
    """The same tables, with these fields changed in every tile."""
    changed = {
        name: {bound: tile and replace(tile, **options) for bound, tile in table.items()}
        for name, table in tables.tables.items()
    }
    return replace(tables, **changed)
