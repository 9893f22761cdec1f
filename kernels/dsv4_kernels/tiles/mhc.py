"""The tiles of the hyper-connections."""

from dataclasses import dataclass, replace

from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile


@dataclass(frozen=True, kw_only=True)
class MhcTile(Tile):
    """The last two fields are the second launch's, and the others the first's."""

    block_m: int
    """1 selects the kernel that needs no matrix unit. A table's last tile cannot have it."""
    block_k: int
    num_stages: int
    programs_per_cu: int | None = 4
    """How many a compute unit holds at once. With None, each block of channels is a split."""
    max_splits: int = 128
    block_sinkhorn: int = 1
    """The tokens in a program of Sinkhorn's. It holds `max_splits` partials of each."""
    gate_num_warps: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        divides = self.block_m == 1 or self.block_k <= 128
        self._require(divides, "block_k must divide every hidden size, and so 128")
        self._require(self.max_splits.bit_count() == 1, "max_splits must be a power of two")


@dataclass(frozen=True, kw_only=True)
class MhcTables(Tables):
    mhc: Table[MhcTile]


_TOKEN = MhcTile(block_m=1, block_k=256, num_stages=1)
_BLOCK = MhcTile(block_m=16, block_k=64, num_stages=1)

# Timed on an H100 80GB at widths 4,096 and 7,168, from 1 to 8,192 tokens.
HOPPER = MhcTables(
    mhc={
        4: replace(_TOKEN, max_splits=32, gate_num_warps=4),
        128: replace(_BLOCK, programs_per_cu=None, gate_num_warps=4),
        ANY: MhcTile(
            block_m=64,
            block_k=64,
            num_warps=8,
            num_stages=3,
            programs_per_cu=1,
            max_splits=32,
            block_sinkhorn=16,
            gate_num_warps=4,
        ),
    },
)


# In the second launch, two waves on a SIMD would repeat each other's Sinkhorn.
GFX90A = GFX942 = GFX950 = MhcTables(
    mhc={
        4: replace(_TOKEN, gate_num_warps=4),
        256: replace(_BLOCK, gate_num_warps=4),
        2048: _BLOCK,
        ANY: replace(_BLOCK, max_splits=8, block_sinkhorn=16),
    },
)


_NARROW_BLOCK = replace(_BLOCK, block_k=16, num_warps=2)
GFX11 = GFX12 = MhcTables(
    mhc={
        4: _TOKEN,
        256: _NARROW_BLOCK,
        ANY: replace(_NARROW_BLOCK, max_splits=8, block_sinkhorn=16),
    },
)


INTERPRETER = MhcTables(
    mhc={ANY: MhcTile(block_m=128, block_k=128, num_stages=1, max_splits=8, block_sinkhorn=128)},
)
