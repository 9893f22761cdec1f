"""The tiles of attention and the indexer."""

from dataclasses import dataclass, replace

from dsv4_kernels.tiles.base import ANY, Table, Tables, Tile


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
class AttentionTables(Tables):
    paged_few_heads: Table[DecodeTile]
    """Under 64 heads."""
    paged_many_heads: Table[DecodeTile]
    gathered_attention: Table[AttentionTile]
    """By heads."""
    decode_logits: Table[LogitsTile]
    prefill_logits: Table[LogitsTile]
    top_k: Table[Tile]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(tile.block_m != 1 for tile in self.decode_logits.values()):
            raise ValueError("decode_logits: block_m must be 1, as a tile reads one request's keys")


# Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER = AttentionTables(
    paged_few_heads={
        128: DecodeTile(block_h=16, block_n=32, programs_per_cu=2, num_stages=3),
        ANY: DecodeTile(block_h=16, block_n=64, programs_per_cu=2, num_stages=3),
    },
    paged_many_heads={
        8: DecodeTile(block_h=16, block_n=32, programs_per_cu=2, num_stages=2),
        ANY: DecodeTile(block_h=64, block_n=64, programs_per_cu=1, num_warps=8, num_stages=3),
    },
    gathered_attention={
        32: AttentionTile(block_h=16, block_n=64, num_stages=2),
        ANY: AttentionTile(block_h=64, block_n=64, num_warps=8, num_stages=2),
    },
    decode_logits={ANY: LogitsTile(block_m=1, block_n=64, num_stages=5)},
    prefill_logits={ANY: LogitsTile(block_m=2, block_n=64, num_stages=5)},
    top_k={
        256: Tile(num_warps=8),
        ANY: Tile(num_warps=4),
    },
)


_CDNA_DECODE = DecodeTile(block_h=16, block_n=32, programs_per_cu=2, pin_layout=True, num_stages=1)
CDNA = AttentionTables(
    paged_few_heads={ANY: _CDNA_DECODE},
    paged_many_heads={ANY: _CDNA_DECODE},
    gathered_attention={
        16: AttentionTile(block_h=16, block_n=32, num_stages=1),
        ANY: AttentionTile(block_h=32, block_n=32, num_stages=1),
    },
    decode_logits={ANY: LogitsTile(block_m=1, block_n=64, num_stages=2)},
    prefill_logits={ANY: LogitsTile(block_m=2, block_n=64, num_stages=2)},
    top_k={ANY: Tile(num_warps=8)},
)


_RDNA_DECODE = DecodeTile(block_h=16, block_n=16, programs_per_cu=2, pin_layout=True, num_stages=1)
RDNA = replace(
    CDNA,
    paged_few_heads={ANY: _RDNA_DECODE},
    paged_many_heads={ANY: _RDNA_DECODE},
    gathered_attention={ANY: AttentionTile(block_h=16, block_n=16, num_warps=8, num_stages=1)},
    decode_logits={ANY: LogitsTile(block_m=1, block_n=32, num_stages=1)},
    prefill_logits={ANY: LogitsTile(block_m=1, block_n=32, num_stages=1)},
)


INTERPRETER = AttentionTables(
    paged_few_heads={ANY: DecodeTile(block_h=16, block_n=128, programs_per_cu=4, num_stages=1)},
    paged_many_heads={ANY: DecodeTile(block_h=64, block_n=128, programs_per_cu=4, num_stages=1)},
    gathered_attention={ANY: AttentionTile(block_h=64, block_n=128, num_stages=1)},
    decode_logits={ANY: LogitsTile(block_m=1, block_n=256, num_stages=1)},
    prefill_logits={ANY: LogitsTile(block_m=16, block_n=256, num_stages=1)},
    top_k={ANY: Tile(num_warps=4)},
)
