"""The tiles of the experts' GEMMs."""

from dataclasses import dataclass, replace

from dsv4_kernels.tiles.base import ANY, StreamingTile, Table, Tables, with_options

NARROW_K = 512
"""Up to this width, a program of the down projection can hold its input rows whole."""
MEDIUM_K = 640
"""V4.1's width at TP4, padded. A step of 256 channels does not divide it."""


@dataclass(frozen=True, kw_only=True)
class ExpertTile(StreamingTile):
    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    tail: "ExpertTile | None" = None
    """A shorter tile for the gate and up projections of an expert's last rows, if it holds them.

    It has a launch of its own: within one kernel, the two run out of registers on an H100.
    """
    slices: int = 1
    """Of K, side by side in a tile, for a gate and up projection that has too few programs."""
    steps: int = 1
    """The blocks of N that a program of a narrow down projection works through."""
    joins_planes: bool = False
    """FP4's planes make one dot. Triton 3.6 overlaps only a loop's last wgmma with its loads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # `tl.dot` needs a depth of 16, and FP4 is multiplied a quarter of the channels at a time.
        self._require(self.block_k >= 64, "block_k must be at least 64")
        self._require(self.block_m % self.slices == 0, "slices must divide block_m")
        if tail := self.tail:
            alike = (tail.block_k, tail.joins_planes) == (self.block_k, self.joins_planes)
            self._require(alike and tail.block_m < self.block_m, "a tail is shorter, and as deep")


@dataclass(frozen=True, kw_only=True)
class ExpertTables(Tables):
    experts_fp4: Table[ExpertTile]
    """By the expected rows for each expert, as are the next four."""
    experts_fp4_narrow: Table[ExpertTile]
    """A down projection of up to `NARROW_K` inputs."""
    experts_fp4_medium: Table[ExpertTile]
    """A down projection of more, up to `MEDIUM_K`."""
    experts: Table[ExpertTile]
    """FP8 and BF16 weights."""
    experts_fp8_rows: Table[ExpertTile]
    """FP4 weights with FP8 activations. They need no second accumulator, as FP8 weights do."""
    experts_token_up: Table[ExpertTile]
    """For one token at a time, by K, as is the next."""
    experts_token_down: Table[ExpertTile]

    def __post_init__(self) -> None:
        super().__post_init__()
        tables = (self.experts_token_up, self.experts_token_down)
        if any(
            tile.joins_planes or not tile.slices <= 8 <= tile.block_m
            for table in tables
            for tile in table.values()
        ):
            raise ValueError(
                "experts_token: tiles need separate planes, 8 columns, and at most 8 slices"
            )


# Timed on an H100 80GB, with 384 experts of 7,168 x 384 and 32 of 4,096 x 2,048. Triton 3.6
# prefetches FP4's scales only if a warp's rows times block_k come to 4,096 or more.
_WGMMA = ExpertTile(block_m=64, block_n=128, block_k=128, joins_planes=True, num_stages=3)
_DEEP = ExpertTile(block_m=8, block_n=32, block_k=512, num_warps=2, num_stages=3)
HOPPER = ExpertTables(
    experts_fp4={
        1: replace(_DEEP, slices=2),
        4: _DEEP,
        16: ExpertTile(block_m=16, block_n=64, block_k=256, num_stages=3),
        # Half of the experts have more rows than expected, and a second tile reads them again.
        32: replace(_WGMMA, tail=replace(_WGMMA, block_m=32)),
        64: _WGMMA,
        ANY: replace(_WGMMA, block_m=128, tail=replace(_WGMMA, block_m=32, num_stages=4)),
    },
    experts_fp4_narrow={
        4: ExpertTile(block_m=8, block_n=128, block_k=128, steps=2, num_stages=2),
        16: replace(_WGMMA, block_m=32, steps=8, num_stages=2),
        ANY: replace(_WGMMA, steps=8),
    },
    # With 384 experts of 5,120 x 640.
    experts_fp4_medium={
        4: ExpertTile(block_m=8, block_n=128, block_k=128, steps=2, num_stages=2),
        16: ExpertTile(block_m=8, block_n=64, block_k=128, steps=4, num_warps=2, num_stages=2),
        32: replace(_WGMMA, block_m=32, steps=8, num_stages=2),
        64: _WGMMA,
        ANY: replace(_WGMMA, block_m=128),
    },
    experts={
        16: ExpertTile(block_m=16, block_n=32, block_k=128, num_warps=2, num_stages=3),
        64: ExpertTile(block_m=64, block_n=128, block_k=128, num_warps=8, num_stages=3),
        ANY: ExpertTile(block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3),
    },
    experts_fp8_rows={
        ANY: ExpertTile(block_m=128, block_n=256, block_k=128, num_warps=8, num_stages=4)
    },
    experts_token_up={
        4096: ExpertTile(block_m=8, block_n=64, block_k=256, slices=4, num_stages=3),
        ANY: ExpertTile(block_m=8, block_n=64, block_k=128, slices=8, num_stages=4),
    },
    experts_token_down={ANY: ExpertTile(block_m=8, block_n=64, block_k=256, num_stages=3)},
)

# Waves side by side along M would each unpack the same weights. Triton stacks four along N only
# if a tile is four times as long as it is high.
_AMD_DECODE = ExpertTile(block_m=16, block_n=64, block_k=256, non_temporal=True, num_stages=2)
# A step reads half of each cache line of FP4, which must stay for the next one.
_AMD_SHALLOW = ExpertTile(block_m=16, block_n=64, block_k=128, num_stages=2)
_AMD_SQUARE = replace(_AMD_SHALLOW, block_m=64, block_n=128)
_AMD_LONG = replace(_AMD_SQUARE, block_n=256)
_SHORT_DOWN = replace(_AMD_SHALLOW, block_n=128)
_INSTINCT = ExpertTables(
    experts_fp4={1: replace(_AMD_DECODE, slices=4), 16: _AMD_DECODE, ANY: _AMD_LONG},
    experts_fp4_narrow={16: _SHORT_DOWN, ANY: _AMD_LONG},
    experts_fp4_medium={16: _SHORT_DOWN, ANY: _AMD_LONG},
    experts={16: replace(_AMD_DECODE, block_k=128), ANY: _AMD_SQUARE},
    experts_fp8_rows={ANY: _AMD_SQUARE},
    experts_token_up={ANY: replace(_AMD_SHALLOW, slices=8)},
    experts_token_down={ANY: replace(_AMD_SHALLOW, block_k=256, num_warps=2)},
)
GFX942 = with_options(_INSTINCT, kpack=2)
GFX90A = with_options(
    replace(_INSTINCT, experts_token_down={ANY: replace(_AMD_SHALLOW, block_n=128, block_k=256)}),
    kpack=2,
)
GFX950 = replace(
    _INSTINCT,
    experts_fp4={**_INSTINCT.experts_fp4, ANY: _AMD_SQUARE},
    experts_fp4_narrow={16: replace(_AMD_SHALLOW, steps=4), ANY: _AMD_SQUARE},
    experts_fp4_medium={16: replace(_AMD_SHALLOW, steps=4), ANY: _AMD_SQUARE},
    experts_token_up={ANY: replace(_AMD_DECODE, slices=8, num_warps=2)},
    experts_token_down={ANY: replace(_AMD_SHALLOW, block_n=128, block_k=256)},
)

_RADEON_FP4 = {16: _AMD_SHALLOW, ANY: replace(_AMD_SQUARE, block_k=64, num_warps=8)}
_RADEON_TOKEN = replace(_AMD_SHALLOW, block_k=64)
GFX11 = GFX12 = ExpertTables(
    experts_fp4=_RADEON_FP4,
    experts_fp4_narrow=_RADEON_FP4,
    experts_fp4_medium=_RADEON_FP4,
    experts={16: _RADEON_TOKEN, ANY: _RADEON_FP4[ANY]},
    experts_fp8_rows={ANY: _RADEON_FP4[ANY]},
    experts_token_up={ANY: replace(_RADEON_TOKEN, slices=4)},
    experts_token_down={ANY: _RADEON_TOKEN},
)

# Between them, these take every path of the kernels.
_INTERPRETED = ExpertTile(block_m=128, block_n=256, block_k=256, num_stages=1)
_INTERPRETED_JOINED = replace(_INTERPRETED, joins_planes=True)
_INTERPRETED_TOKEN = ExpertTile(block_m=8, block_n=1024, block_k=128, slices=4, num_stages=1)
INTERPRETER = ExpertTables(
    experts_fp4={
        1: replace(_INTERPRETED, slices=2),
        ANY: replace(_INTERPRETED_JOINED, tail=replace(_INTERPRETED_JOINED, block_m=16)),
    },
    experts_fp4_narrow={ANY: replace(_INTERPRETED, block_m=64, block_n=128, steps=2)},
    experts_fp4_medium={ANY: _INTERPRETED},
    experts={ANY: _INTERPRETED},
    experts_fp8_rows={ANY: _INTERPRETED},
    experts_token_up={ANY: _INTERPRETED_TOKEN},
    experts_token_down={ANY: _INTERPRETED_TOKEN},
)
