"""The tiles of the dense GEMMs."""

from dataclasses import dataclass

from dsv4_kernels import dims
from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile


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
APART = None
"""In place of a `LinearTile`: give each product, or the norm, a launch of its own."""


@dataclass(frozen=True, kw_only=True)
class LinearTables(Tables):
    linear_bf16_thin: Table[LinearTile | None]
    """BF16 weights of up to 512 rows."""
    linear_bf16: Table[LinearTile | None]
    linear_narrow: Table[LinearTile | None]
    """FP8 weights of up to 2,048 rows. The next two hold up to 4,096 and 8,192."""
    linear_medium: Table[LinearTile | None]
    linear_wide: Table[LinearTile | None]
    linear_widest: Table[LinearTile | None]
    linear_joined: Table[LinearTile | None]
    """Several weights in one launch."""
    linear_normed: Table[LinearTile | None]
    """The same, with the input's norm."""
    linear_fp8: Table[LinearTile]
    """FP8 activations."""


# Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER = LinearTables(
    linear_bf16_thin={
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=5),
        128: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=3),
        ANY: BLAS,
    },
    linear_bf16={
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=5),
        64: LinearTile(block_m=16, block_n=64, num_stages=6),
        ANY: BLAS,
    },
    linear_narrow={
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=5),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=5),
        32: LinearTile(block_m=32, block_n=64, split_k=4, num_stages=4),
        128: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=4),
        ANY: BLAS,
    },
    linear_medium={
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=3),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=3),
        32: LinearTile(block_m=32, block_n=64, split_k=4, num_stages=3),
        64: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=3),
        256: LinearTile(block_m=64, block_n=64, num_stages=4),
        ANY: BLAS,
    },
    linear_wide={
        8: LinearTile(block_m=8, block_n=32, warp_split_k=4, num_stages=3),
        32: LinearTile(block_m=32, block_n=64, num_stages=6),
        128: LinearTile(block_m=64, block_n=64, num_stages=4),
        512: LinearTile(block_m=128, block_n=128, num_warps=8, num_stages=4),
        ANY: BLAS,
    },
    linear_widest={
        16: LinearTile(block_m=16, block_n=64, num_stages=4),
        32: LinearTile(block_m=32, block_n=64, num_stages=4),
        64: LinearTile(block_m=64, block_n=64, num_stages=3),
        256: LinearTile(block_m=128, block_n=128, num_warps=8, num_stages=4),
        ANY: BLAS,
    },
    linear_joined={8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=4), ANY: APART},
    linear_normed={8: LinearTile(block_m=8, block_n=32, warp_split_k=2, num_stages=4), ANY: APART},
    linear_fp8={ANY: LinearTile(block_m=128, block_n=128, num_warps=8, num_stages=4)},
)


_CDNA_BF16 = {
    16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2),
    ANY: BLAS,
}
_CDNA_FP8 = {
    16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2),
    256: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=2),
    ANY: BLAS,
}
CDNA = LinearTables(
    linear_bf16_thin=_CDNA_BF16,
    linear_bf16=_CDNA_BF16,
    linear_narrow=_CDNA_FP8,
    linear_medium=_CDNA_FP8,
    linear_wide=_CDNA_FP8,
    linear_widest={
        16: LinearTile(block_m=16, block_n=64, num_stages=2),
        256: LinearTile(block_m=64, block_n=64, num_stages=2),
        ANY: BLAS,
    },
    linear_joined={
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2),
        ANY: APART,
    },
    linear_normed={16: LinearTile(block_m=16, block_n=64, num_stages=2), ANY: APART},
    linear_fp8={ANY: LinearTile(block_m=128, block_n=128, num_warps=8, num_stages=2)},
)


RDNA = CDNA


_INTERPRETED_LINEAR = {
    4: LinearTile(block_m=16, block_n=128, warp_split_k=2, split_k=2, num_stages=1),
    64: LinearTile(block_m=64, block_n=128, warp_split_k=4, num_stages=1),
    ANY: BLAS,
}
INTERPRETER = LinearTables(
    linear_bf16_thin=_INTERPRETED_LINEAR,
    linear_bf16=_INTERPRETED_LINEAR,
    linear_narrow=_INTERPRETED_LINEAR,
    linear_medium=_INTERPRETED_LINEAR,
    linear_wide=_INTERPRETED_LINEAR,
    linear_widest=_INTERPRETED_LINEAR,
    linear_joined=_INTERPRETED_LINEAR,
    linear_normed=_INTERPRETED_LINEAR,
    linear_fp8={ANY: LinearTile(block_m=128, block_n=128, num_stages=1)},
)
