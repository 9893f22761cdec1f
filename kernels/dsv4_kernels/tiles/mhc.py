"""The tiles of the hyper-connections."""

from dataclasses import dataclass, replace

from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile


@dataclass(frozen=True, kw_only=True)
class MhcTile(Tile):
    block_m: int
    block_k: int
    num_stages: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.block_k <= 128, "block_k must divide every hidden size, and so 128")


@dataclass(frozen=True, kw_only=True)
class MhcTables(Tables):
    mhc: Table[MhcTile]


# Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER = MhcTables(
    mhc={
        16: MhcTile(block_m=16, block_k=64, num_stages=1),
        256: MhcTile(block_m=16, block_k=32, num_warps=2, num_stages=2),
        ANY: MhcTile(block_m=16, block_k=64, num_stages=3),
    },
)


CDNA = MhcTables(
    mhc={ANY: MhcTile(block_m=16, block_k=64, num_stages=1)},
)


RDNA = replace(
    CDNA,
    mhc={ANY: MhcTile(block_m=16, block_k=16, num_warps=2, num_stages=1)},
)


INTERPRETER = MhcTables(
    mhc={ANY: MhcTile(block_m=128, block_k=128, num_stages=1)},
)
