"""The tiles of the experts' grouped GEMMs."""

from dataclasses import dataclass, replace

from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile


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
class ExpertTables(Tables):
    experts_fp4: Table[ExpertTile]
    """By the expected rows for each expert, as is the next."""
    experts: Table[ExpertTile]


# Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER = ExpertTables(
    experts_fp4={
        4: ExpertTile(block_m=8, block_n=32, block_k=256, num_warps=2, num_stages=4),
        16: ExpertTile(block_m=16, block_n=32, block_k=256, num_warps=2, num_stages=3),
        32: ExpertTile(block_m=32, block_n=128, block_k=256, num_stages=3),
        64: ExpertTile(block_m=64, block_n=64, block_k=256, num_stages=3),
        ANY: ExpertTile(block_m=128, block_n=256, block_k=128, num_warps=8, num_stages=3),
    },
    experts={
        16: ExpertTile(block_m=16, block_n=32, block_k=128, num_warps=2, num_stages=3),
        64: ExpertTile(block_m=64, block_n=128, block_k=128, num_warps=8, num_stages=3),
        ANY: ExpertTile(block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3),
    },
)


CDNA = ExpertTables(
    experts_fp4={
        16: ExpertTile(block_m=16, block_n=64, block_k=256, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=128, num_stages=2),
    },
    experts={
        16: ExpertTile(block_m=16, block_n=64, block_k=128, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=128, num_stages=2),
    },
)


RDNA = replace(
    CDNA,
    experts_fp4={
        16: ExpertTile(block_m=16, block_n=64, block_k=128, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=64, num_warps=8, num_stages=2),
    },
    experts={
        16: ExpertTile(block_m=16, block_n=64, block_k=64, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=64, num_warps=8, num_stages=2),
    },
)


INTERPRETER = ExpertTables(
    experts_fp4={ANY: ExpertTile(block_m=128, block_n=256, block_k=256, num_stages=1)},
    experts={ANY: ExpertTile(block_m=128, block_n=256, block_k=128, num_stages=1)},
)
