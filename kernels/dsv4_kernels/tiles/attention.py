"""The tiles of attention and the indexer."""

from dataclasses import dataclass, replace
from typing import Any

from dsv4_kernels import dims
from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile, with_options

MAX_LOGITS_BLOCK_N = 512
"""Gathered index keys end with this many spare rows."""
FEW_INDEX_HEADS = 32
"""V4.1's. V4 has twice as many, so half as many of its tokens make a dot of the same size."""


@dataclass(frozen=True, kw_only=True)
class AttentionTile(Tile):
    block_h: int
    """Heads, of one token or of several that are joined."""
    block_n: int
    """Keys."""
    block_d: int = dims.HEAD_DIM
    """The channels in one dot."""
    num_stages: int
    holds_q: bool = True
    """If not, each step reads the queries again. Sixteen fill a lane's registers on gfx11."""
    fixed_shift: bool = True
    """Whether the softmax first tries to do without a maximum. With it, Radeons spill."""
    joined_cost: int = 2
    """What a key costs in this tile, as a multiple of its cost in a tile of few heads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.block_n >= 16, "block_n must be at least 16")
        self._require(dims.KV_GROUP <= self.block_d <= dims.HEAD_DIM, "block_d must be 64 to 512")


@dataclass(frozen=True, kw_only=True)
class DecodeTile(AttentionTile):
    prefetch: bool = False
    """Whether the next block's keys wait in registers. AMD's compiler does not fetch them ahead."""
    short_loads: bool = False
    """Whether a lane prefetches 8 bytes of a key at a time. As BF16, 16 would conflict in LDS."""
    programs_per_cu: int
    """The keys are split until each compute unit has this many programs."""


@dataclass(frozen=True, kw_only=True)
class LogitsTile(Tile):
    block_m: int
    """Query tokens."""
    block_n: int
    """Keys."""
    num_stages: int
    programs_per_cu: int = 4
    """The keys are split until each compute unit has this many programs."""
    dots: int = 1
    """A step's tokens are divided among this many, which need fewer registers than one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.block_n <= MAX_LOGITS_BLOCK_N, "block_n must be at most 512")
        self._require(self.dots > 0 and self.block_m % self.dots == 0, "dots must divide block_m")


@dataclass(frozen=True, kw_only=True)
class AttentionTables(Tables):
    paged_few_heads: Table[DecodeTile]
    """Under 64 heads."""
    paged_many_heads: Table[DecodeTile]
    """A token counts once for each 64 heads."""
    gathered_attention: Table[AttentionTile]
    """By heads. The last tile also serves joined tokens."""
    decode_logits: Table[LogitsTile]
    drafted_logits: Table[LogitsTile]
    """For requests of several tokens, of which `block_m` share each key."""
    prefill_logits: Table[LogitsTile]
    drafted_logits_few_heads: Table[LogitsTile]
    """For up to `FEW_INDEX_HEADS`, as is the next."""
    prefill_logits_few_heads: Table[LogitsTile]
    candidate_logits: Table[LogitsTile]
    """V4.1's later indexers. Each token has its own keys, so `block_m` is not read."""
    top_k: Table[Tile]
    short_top_k: Table[Tile]
    """For logits whose every row fits in registers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(tile.block_m != 1 for tile in self.decode_logits.values()):
            raise ValueError("decode_logits: block_m must be 1, as a tile reads one request's keys")


# Timed on an H100 80GB: decode of 1 to 448 tokens with 16 to 128 heads, prefills of 4,096, and
# logits and top-k over 2,048 to 262,144 keys.
_HOPPER_DECODE = DecodeTile(block_h=16, block_n=32, block_d=128, programs_per_cu=2, num_stages=3)
# With few tokens a program has a block or two of keys, which do not repay the check of its sums.
_HOPPER_SHORT = replace(_HOPPER_DECODE, fixed_shift=False)
# With 32 heads, at 7 to 512 tokens and 65,536 to 524,288 keys.
_HOPPER_EIGHT = LogitsTile(block_m=8, dots=2, block_n=64, num_stages=5, programs_per_cu=2)
HOPPER = AttentionTables(
    paged_few_heads={
        4: _HOPPER_SHORT,
        8: replace(_HOPPER_DECODE, programs_per_cu=1),
        ANY: _HOPPER_DECODE,
    },
    paged_many_heads={
        8: _HOPPER_SHORT,
        ANY: DecodeTile(block_h=64, block_n=64, programs_per_cu=1, num_warps=8, num_stages=3),
    },
    gathered_attention={
        32: AttentionTile(block_h=16, block_n=64, block_d=128, num_stages=2),
        ANY: AttentionTile(block_h=64, block_n=64, num_warps=8, num_stages=2),
    },
    decode_logits={ANY: LogitsTile(block_m=1, block_n=64, num_stages=5, programs_per_cu=2)},
    drafted_logits={
        ANY: LogitsTile(block_m=4, dots=2, block_n=64, num_stages=5, programs_per_cu=2)
    },
    prefill_logits={ANY: LogitsTile(block_m=2, block_n=64, num_stages=3, programs_per_cu=12)},
    drafted_logits_few_heads={
        8: _HOPPER_EIGHT,
        ANY: replace(_HOPPER_EIGHT, block_n=128, num_warps=8, programs_per_cu=1),
    },
    prefill_logits_few_heads={ANY: replace(_HOPPER_EIGHT, num_stages=4, programs_per_cu=24)},
    # At 7 to 2,048 tokens of 32 heads, with 16,384 candidates among 131,072 keys.
    candidate_logits={ANY: LogitsTile(block_m=1, block_n=128, num_stages=3, programs_per_cu=2)},
    top_k={ANY: Tile(num_warps=8)},
    short_top_k={ANY: Tile(num_warps=4)},
)


def _for_any_heads(**tables: Table[LogitsTile]) -> dict[str, Any]:
    """Each of these tables, and the same again as its kind for few heads."""
    return tables | {f"{name}_few_heads": table for name, table in tables.items()}


# With more waves, the scores of a block are too few to share out, and waves repeat each other.
_INSTINCT_DECODE = DecodeTile(
    block_h=16, block_n=32, prefetch=True, programs_per_cu=2, num_warps=2, num_stages=1
)
_INSTINCT_WIDE = replace(_INSTINCT_DECODE, block_h=64, block_d=128, programs_per_cu=1, num_warps=4)
# One wave sums a key's heads with no barrier. With three stages, the block table is read a step
# before the keys.
_ONE_WAVE = LogitsTile(block_m=1, block_n=32, num_warps=1, num_stages=3, programs_per_cu=8)
GFX950 = AttentionTables(
    paged_few_heads={ANY: _INSTINCT_DECODE},
    paged_many_heads={8: _INSTINCT_DECODE, ANY: _INSTINCT_WIDE},
    gathered_attention={
        16: AttentionTile(block_h=16, block_n=32, block_d=256, num_stages=1),
        32: AttentionTile(block_h=32, block_n=32, block_d=256, num_stages=1),
        ANY: AttentionTile(block_h=64, block_n=32, num_warps=8, num_stages=1, joined_cost=3),
    },
    decode_logits={ANY: _ONE_WAVE},
    **_for_any_heads(
        drafted_logits={ANY: replace(_ONE_WAVE, block_m=4, dots=4, programs_per_cu=4)},
        prefill_logits={ANY: replace(_ONE_WAVE, block_m=4, dots=4, num_stages=2)},
    ),
    candidate_logits={ANY: _ONE_WAVE},
    top_k={ANY: Tile(num_warps=8)},
    short_top_k={ANY: Tile(num_warps=8)},
)
_BEFORE_GFX950 = replace(
    GFX950,
    **_for_any_heads(
        drafted_logits={
            ANY: LogitsTile(block_m=4, dots=4, block_n=64, num_stages=3, programs_per_cu=2)
        },
        prefill_logits={ANY: LogitsTile(block_m=4, dots=4, block_n=128, num_stages=2)},
    ),
)
GFX90A = with_options(
    replace(
        _BEFORE_GFX950,
        **_for_any_heads(prefill_logits={ANY: LogitsTile(block_m=2, block_n=64, num_stages=2)}),
    ),
    kpack=2,
)
# Triton leaves the values unswizzled in gfx942's LDS, where only a 32 x 32 MFMA reads them without
# conflicts. Four waves then need 64 keys a block, which shares a small batch out less evenly.
_MFMA_32 = replace(_INSTINCT_WIDE, block_n=64, matrix_instr_nonkdim=32, short_loads=True)
GFX942 = with_options(
    replace(
        _BEFORE_GFX950, paged_many_heads={8: _INSTINCT_DECODE, 64: _INSTINCT_WIDE, ANY: _MFMA_32}
    ),
    kpack=2,
)

_RADEON_DECODE = DecodeTile(
    block_h=16,
    block_n=16,
    block_d=64,
    holds_q=False,
    fixed_shift=False,
    programs_per_cu=2,
    num_stages=1,
)
_RADEON_PREFILL = AttentionTile(
    block_h=16, block_n=16, fixed_shift=False, num_warps=8, num_stages=1
)
_RADEON_LOGITS = LogitsTile(block_m=1, block_n=64, num_stages=3)
GFX12 = replace(
    GFX950,
    paged_few_heads={ANY: _RADEON_DECODE},
    paged_many_heads={ANY: _RADEON_DECODE},
    gathered_attention={ANY: _RADEON_PREFILL},
    decode_logits={ANY: _RADEON_LOGITS},
    **_for_any_heads(
        drafted_logits={ANY: _RADEON_LOGITS},
        prefill_logits={ANY: LogitsTile(block_m=1, block_n=32, num_stages=1)},
    ),
    candidate_logits={ANY: _RADEON_LOGITS},
    # Eight waves of 32 lanes spill.
    top_k={ANY: Tile(num_warps=16)},
)
# Past 32 tokens, reading the spans takes more registers, and 64 keys spill.
_GFX11_LOGITS = {
    32: replace(_RADEON_LOGITS, num_warps=8),
    ANY: replace(_RADEON_LOGITS, block_n=32, num_warps=8),
}
GFX11 = replace(
    GFX12,
    gathered_attention={ANY: replace(_RADEON_PREFILL, block_d=64, holds_q=False, num_warps=4)},
    decode_logits=_GFX11_LOGITS,
    **_for_any_heads(drafted_logits=_GFX11_LOGITS),
    candidate_logits=_GFX11_LOGITS,
)


INTERPRETER = AttentionTables(
    paged_few_heads={ANY: DecodeTile(block_h=16, block_n=128, programs_per_cu=4, num_stages=1)},
    paged_many_heads={ANY: DecodeTile(block_h=64, block_n=128, programs_per_cu=4, num_stages=1)},
    gathered_attention={
        64: AttentionTile(block_h=64, block_n=128, num_stages=1),
        ANY: AttentionTile(block_h=256, block_n=128, num_stages=1),
    },
    decode_logits={ANY: LogitsTile(block_m=1, block_n=256, num_stages=1)},
    **_for_any_heads(
        drafted_logits={ANY: LogitsTile(block_m=4, dots=2, block_n=256, num_stages=1)},
        prefill_logits={ANY: LogitsTile(block_m=16, dots=2, block_n=256, num_stages=1)},
    ),
    candidate_logits={ANY: LogitsTile(block_m=1, block_n=256, num_stages=1)},
    top_k={ANY: Tile(num_warps=4)},
    short_top_k={ANY: Tile(num_warps=4)},
)
