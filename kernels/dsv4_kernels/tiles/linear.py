"""The tiles of the dense GEMMs."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from dsv4_kernels import dims
from dsv4_kernels.tiles.base import ANY, StreamingTile, Table, Tables, Tile, with_options


@dataclass(frozen=True, kw_only=True)
class LinearTile(StreamingTile):
    block_m: int
    block_n: int
    block_k: int = dims.GEMM_BLOCK
    num_stages: int
    warp_split_k: int = 1
    """The slices of K that one program multiplies side by side."""
    diagonal: bool = False
    """Whether those slices are the diagonal blocks of a 2-D dot, or the batch of a 3-D one."""
    unroll: int = 1
    """The steps in a pass of the loop. Before gfx950, only one pass's loads are ever in flight."""
    split_k: int = 1
    """The most programs that share K. A second launch adds their results."""
    programs_per_cu: int | None = 2
    """K is split only as far as this allows. Tuning files may hold None, which means 1."""
    min_k_to_split: int = 4096
    """On an H100, with a smaller K the launch that adds the splits costs more than they save."""
    fnuz_casts: bool = False
    """Whether gfx942 widens FP8 with its own instruction, once for all waves.

    That takes half the arithmetic, but the weights then pass through LDS as BF16.
    """
    scales_first: bool = False
    """Whether FP8 weights are scaled before the dot, and rounded to BF16 as they are for BLAS.

    That saves a second accumulator, which the largest tiles have no registers for. On an H100
    it needs a `block_k` of 64: with 128, the assembler waits after every matrix instruction.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(1 <= self.unroll <= 8, "unroll must be 1 to 8")
        # The kernel picks one group of inputs for the whole tile, and groups are whole FP8 blocks.
        self._require(self.block_n <= dims.GEMM_BLOCK, "a tile may not span two of wo_a's groups")
        self._require(self.block_k <= dims.GEMM_BLOCK, "a slice of K may not span two scales")


@dataclass(frozen=True, kw_only=True)
class Fp8LinearTile(Tile):
    """Its other two sides are those of an FP8 block, so that a step has one scale."""

    block_m: int
    num_stages: int


BLAS = None
"""In place of a `LinearTile`: dequantize the weight, and leave the GEMM to the vendor's library."""
APART = None
"""In place of a `LinearTile`: give each GEMM, or the norm, a launch of its own."""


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
    linear_narrow_32: Table[LinearTile | None]
    """This and the next two serve V4.1's scale blocks of 32, which apply before the dot."""
    linear_wide_32: Table[LinearTile | None]
    linear_widest_32: Table[LinearTile | None]
    linear_small: Table[LinearTile | None]
    """FP8 weights of up to 4,096 rows whose K is too short to split: at most 2,048."""
    linear_joined: Table[LinearTile | None]
    """Several weights in one launch, of which some are BF16. FP8 ones go by their total rows."""
    linear_normed: Table[LinearTile | None]
    """Any weights, in one launch with the norm of their input."""
    linear_fp8: Table[Fp8LinearTile]
    """FP8 activations."""


# Timed on an H100 80GB, at one rank's shapes of Pro at TP8, and of Flash at TP4 and TP1.
# Steps of 513 to 1,024 tokens get the fewest launches, for engines that leave them no graph.
_PAIR = LinearTile(block_m=2, block_n=8, warp_split_k=4, diagonal=True, num_warps=2, num_stages=5)
_SQUARE = LinearTile(
    block_m=128, block_n=128, split_k=8, programs_per_cu=1, num_warps=8, num_stages=4
)
_TALL = replace(_SQUARE, block_m=256, block_k=64, scales_first=True)
# This and the joined tile of 128 rows were timed on an H200, at 112 rows of Pro at TP8.
_DRAFTED = replace(_SQUARE, block_n=64, num_warps=4)
# For blocks of 32, an H100 timed 7, 28, 112, 256 and 384 rows of V4.1-Flash at TP4.
_PAIRED_WARPS = LinearTile(block_m=8, block_n=32, num_warps=2, num_stages=3)
_FOUR_REQUESTS = LinearTile(
    block_m=32, block_n=32, split_k=16, programs_per_cu=4, min_k_to_split=2048, num_stages=3
)
_SHALLOW = replace(_SQUARE, block_k=64, programs_per_cu=2, min_k_to_split=1024, num_stages=3)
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
        2: _PAIR,
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=5),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=5),
        32: LinearTile(block_m=32, block_n=64, split_k=4, num_stages=4),
        64: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=4),
        128: _DRAFTED,
        256: _SQUARE,
        512: BLAS,
        1024: _TALL,
        ANY: BLAS,
    },
    linear_medium={
        2: _PAIR,
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=3),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=3),
        32: LinearTile(block_m=32, block_n=64, split_k=4, num_stages=3),
        64: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=3),
        128: _SQUARE,
        1024: _TALL,
        ANY: BLAS,
    },
    linear_small={
        2: _PAIR,
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=3),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=3),
        64: LinearTile(block_m=32, block_n=64, num_stages=6),
        256: LinearTile(block_m=64, block_n=64, num_stages=4),
        512: BLAS,
        1024: _TALL,
        ANY: BLAS,
    },
    linear_wide={
        8: LinearTile(block_m=8, block_n=64, num_stages=6),
        32: LinearTile(block_m=32, block_n=64, num_stages=6),
        64: LinearTile(block_m=64, block_n=64, num_stages=4),
        128: _DRAFTED,
        256: _SQUARE,
        1024: _TALL,
        ANY: BLAS,
    },
    linear_widest={
        8: LinearTile(block_m=8, block_n=64, num_stages=4),
        16: LinearTile(block_m=16, block_n=64, num_stages=4),
        32: LinearTile(block_m=32, block_n=64, num_stages=4),
        64: LinearTile(block_m=64, block_n=64, num_stages=3),
        128: _SQUARE,
        1024: _TALL,
        ANY: BLAS,
    },
    linear_narrow_32={
        2: _PAIR,
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=5),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=5),
        32: replace(_FOUR_REQUESTS, block_n=64, split_k=8, programs_per_cu=3, min_k_to_split=1024),
        64: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=4),
        128: _SHALLOW,
        256: _SQUARE,
        ANY: BLAS,
    },
    linear_wide_32={
        8: replace(_PAIRED_WARPS, block_n=16, warp_split_k=2, split_k=8, programs_per_cu=4),
        32: _FOUR_REQUESTS,
        64: LinearTile(block_m=64, block_n=64, num_stages=4),
        128: replace(_SHALLOW, block_n=64, num_warps=4),
        ANY: BLAS,
    },
    linear_widest_32={
        8: _PAIRED_WARPS,
        16: LinearTile(block_m=16, block_n=64, num_stages=4),
        32: _FOUR_REQUESTS,
        64: LinearTile(block_m=64, block_n=64, num_stages=3),
        128: replace(_SQUARE, block_k=64, num_stages=5),
        256: _TALL,
        ANY: BLAS,
    },
    linear_joined={
        2: _PAIR,
        8: LinearTile(block_m=8, block_n=16, warp_split_k=4, num_stages=4),
        16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=3),
        32: LinearTile(block_m=32, block_n=64, split_k=8, num_stages=4),
        64: replace(_SQUARE, block_m=64),
        128: replace(_TALL, block_m=128, num_stages=6),
        256: _TALL,
        512: APART,
        1024: _TALL,
        ANY: APART,
    },
    linear_normed={
        2: LinearTile(block_m=2, block_n=32, warp_split_k=4, diagonal=True, num_stages=3),
        ANY: APART,
    },
    linear_fp8={ANY: Fp8LinearTile(block_m=128, num_stages=3)},
)


def _amd(block_m: int, block_n: int, slices: int = 1, **fields: Any) -> LinearTile:
    """Few rows and several slices of K give a small matrix many programs, with no second launch."""
    usual: dict[str, Any] = {
        # Before gfx950, Triton leaves a 3-D dot's operands unswizzled, and LDS banks conflict.
        "diagonal": slices > 1,
        "split_k": 16,
        "programs_per_cu": 1,
        "min_k_to_split": 1024,
        "non_temporal": True,
        "num_stages": 2,
    }
    return LinearTile(block_m=block_m, block_n=block_n, warp_split_k=slices, **usual | fields)


def _amd_tables(
    thin: Table[LinearTile],
    narrow: Table[LinearTile],
    medium: LinearTile,
    wide: Table[LinearTile],
    widest: Table[LinearTile],
    joined: Table[LinearTile],
    normed: LinearTile,
) -> LinearTables:
    """`thin` serves up to 16 tokens of the matrices with few rows, and `narrow` more.

    `medium` replaces it for up to 8 tokens, where a matrix has 2,049 to 4,096 rows.
    """
    narrow_table = {**thin, **narrow, ANY: BLAS}
    wide_table, widest_table = ({**each, 256: _AMD_SQUARE, ANY: BLAS} for each in (wide, widest))
    return LinearTables(
        linear_bf16_thin={**thin, ANY: BLAS},
        linear_bf16={**thin, ANY: BLAS},
        linear_narrow=narrow_table,
        linear_medium={**thin, 8: medium, 256: _AMD_SQUARE, ANY: BLAS},
        linear_small=narrow_table,
        linear_wide=wide_table,
        linear_widest=widest_table,
        linear_narrow_32=narrow_table,
        linear_wide_32=wide_table,
        linear_widest_32=widest_table,
        linear_joined={**thin, **joined, ANY: APART},
        linear_normed={8: normed, ANY: APART},
        linear_fp8={ANY: Fp8LinearTile(block_m=128, num_warps=8, num_stages=2)},
    )


# The tiles for 8, 32 and 128 tokens were modelled at Pro's TP8, with six drafts a request.
_cast = functools.partial(_amd, fnuz_casts=True)
_AMD_SQUARE = _cast(64, 64, non_temporal=False)
_AMD_BROAD = _amd(16, 64, split_k=1)
_BEFORE_GFX950 = _amd_tables(
    thin={2: _amd(2, 2, 8, num_warps=1), 8: _amd(8, 8, 8, split_k=1), 16: _amd(16, 16, 4)},
    narrow={
        32: _amd(16, 16, 4, num_stages=3, non_temporal=False),
        64: replace(_AMD_SQUARE, block_n=32),
        128: _cast(32, 32, unroll=4, non_temporal=False),
        256: replace(_AMD_SQUARE, block_n=32, num_warps=2),
    },
    medium=_amd(8, 4, 4, num_warps=1),
    wide={
        8: _amd(8, 16, 4, num_stages=3),
        32: _cast(32, 32, 2, num_warps=8),
        128: replace(_AMD_SQUARE, num_warps=8, unroll=2),
    },
    widest={
        16: _AMD_BROAD,
        32: _cast(32, 64, unroll=2),
        64: _AMD_SQUARE,
        128: _cast(128, 64, num_warps=8),
    },
    joined={32: _cast(32, 32, unroll=2), 64: _cast(64, 64), 128: _cast(128, 64, num_warps=8)},
    normed=_cast(8, 64, 2, num_warps=8),
)
GFX90A = GFX942 = with_options(_BEFORE_GFX950, kpack=2)
# It copies straight into LDS, so a third stage is a second step in flight.
_deep = functools.partial(_amd, num_stages=3)
GFX950 = _amd_tables(
    thin={2: _deep(2, 8, 8), 8: _amd(8, 8, 8, split_k=1), 16: _deep(16, 16, 4)},
    narrow={
        32: _amd(16, 16, 8, diagonal=False, num_warps=8, non_temporal=False),
        128: _deep(32, 32, 4, diagonal=False, non_temporal=False),
        256: replace(_AMD_SQUARE, block_m=32, num_warps=2),
    },
    medium=_amd(8, 8, 8),
    wide={
        8: _deep(8, 32, 4),
        32: _deep(32, 32, 4, diagonal=False),
        128: _deep(64, 64, unroll=2, non_temporal=False),
    },
    widest={
        16: _AMD_BROAD,
        32: _deep(32, 64, 2),
        64: _AMD_SQUARE,
        128: _deep(128, 64, num_warps=8),
    },
    joined={32: _deep(32, 32, 2), 64: _deep(64, 64), 128: _deep(128, 64, num_warps=8)},
    normed=_deep(8, 64, 2, num_warps=8),
)
# With two stages, a Radeon's loads come too late in a step to overlap with it.
_RADEON_THIN = {8: _deep(8, 8, 2, num_warps=1), 16: _deep(16, 16, num_warps=1)}
GFX11 = GFX12 = _amd_tables(
    thin=_RADEON_THIN,
    narrow={256: _AMD_SQUARE},
    medium=_RADEON_THIN[8],
    wide={16: _RADEON_THIN[16]},
    widest={16: _AMD_BROAD},
    joined={},
    normed=_cast(8, 32, 2),
)


_INTERPRETED_LINEAR = {
    4: LinearTile(
        block_m=4,
        block_n=128,
        warp_split_k=2,
        diagonal=True,
        split_k=4,
        programs_per_cu=1,
        num_stages=1,
    ),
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
    linear_narrow_32=_INTERPRETED_LINEAR,
    linear_wide_32=_INTERPRETED_LINEAR,
    linear_widest_32=_INTERPRETED_LINEAR,
    linear_small=_INTERPRETED_LINEAR,
    linear_joined=_INTERPRETED_LINEAR,
    linear_normed={4: _INTERPRETED_LINEAR[4], 16: _INTERPRETED_LINEAR[64], ANY: APART},
    linear_fp8={ANY: Fp8LinearTile(block_m=128, num_stages=1)},
)
