"""The kinds of tile, each with the rules that its kernel relies on. This module needs no torch.

In every GEMM, M counts tokens, N a weight's output rows, and K its inputs.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TypeVar

from dsv4_kernels import dims

ANY = sys.maxsize
"""The bound of a table's last entry."""


def _is_power_of_2(value: int) -> bool:
    return value == dims.next_power_of_2(value)


@dataclass(frozen=True, kw_only=True)
class Tile:
    num_warps: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("block_") or name.endswith(("split_k", "num_warps")):
                self._require(_is_power_of_2(value), f"{name} must be a power of two")

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{self}: {rule}")


@dataclass(frozen=True, kw_only=True)
class LinearTile(Tile):
    block_m: int
    block_n: int
    num_stages: int
    warp_split_k: int = 1
    """The slices of K that one program multiplies side by side."""
    split_k: int = 1
    """The programs that share K. A second launch adds their results."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # The kernel picks one group of inputs for the whole tile, and groups are whole FP8 blocks.
        self._require(self.block_n <= dims.FP8_BLOCK, "a tile may not span two of wo_a's groups")


BLAS = None
"""In place of a `LinearTile`: dequantize the weight, and leave the GEMM to the vendor's library."""


@dataclass(frozen=True, kw_only=True)
class ExpertTile(Tile):
    block_m: int
    block_n: int
    block_k: int
    num_stages: int

    def __post_init__(self) -> None:
        super().__post_init__()
        # `tl.dot` needs a depth of 16, and FP4 is multiplied a quarter of the channels at a time.
        self._require(self.block_k >= 64, "block_k must be at least 64")


@dataclass(frozen=True, kw_only=True)
class AttentionTile(Tile):
    block_h: int
    """Heads."""
    block_n: int
    """Keys."""
    num_stages: int


@dataclass(frozen=True, kw_only=True)
class DecodeTile(AttentionTile):
    programs_per_cu: int
    """The keys are split until each compute unit has this many programs."""
    pin_layout: bool = False
    """See `kv_cache.load_kv_rows`."""


@dataclass(frozen=True, kw_only=True)
class LogitsTile(Tile):
    block_m: int
    """Query tokens."""
    block_n: int
    """Keys."""
    num_stages: int


@dataclass(frozen=True, kw_only=True)
class MhcTile(Tile):
    block_m: int
    block_k: int
    num_stages: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.block_k <= 128, "block_k must divide every hidden size, and so 128")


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
class Tiles:
    """Every table of one GPU. A batch counts tokens, unless the table says otherwise."""

    linear_bf16_thin: Table[LinearTile | None]
    """BF16 weights of up to 512 rows."""
    linear_bf16: Table[LinearTile | None]
    linear_narrow: Table[LinearTile | None]
    """FP8 weights of up to 2,048 rows. The next two hold up to 4,096 and 8,192."""
    linear_medium: Table[LinearTile | None]
    linear_wide: Table[LinearTile | None]
    linear_widest: Table[LinearTile | None]
    experts_fp4: Table[ExpertTile]
    """By the expected rows for each expert, as is the next."""
    experts: Table[ExpertTile]
    paged_few_heads: Table[DecodeTile]
    """Under 64 heads."""
    paged_many_heads: Table[DecodeTile]
    gathered_attention: Table[AttentionTile]
    """By heads."""
    decode_logits: Table[LogitsTile]
    prefill_logits: Table[LogitsTile]
    top_k: Table[Tile]
    mhc: Table[MhcTile]

    def __post_init__(self) -> None:
        for field in fields(self):
            *bounds, last = getattr(self, field.name)
            # The warm-up and the self-check meet each tile at a power of two, or just above one.
            if last != ANY or bounds != sorted(bounds) or not all(map(_is_power_of_2, bounds)):
                raise ValueError(f"{field.name}: bounds must be rising powers of two, and then ANY")
        if any(tile.block_m != 1 for tile in self.decode_logits.values()):
            raise ValueError("decode_logits: block_m must be 1, as a tile reads one request's keys")
