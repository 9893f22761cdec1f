"""The tiles of each family of GPUs. `tiles` has the rules, and tools/tune.py times candidates."""

import dataclasses

from dsv4_kernels.tiles import (
    ANY,
    BLAS,
    AttentionTile,
    DecodeTile,
    ExpertTile,
    LinearTile,
    LogitsTile,
    MhcTile,
    Tile,
    Tiles,
)

# Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER = Tiles(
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
    mhc={
        16: MhcTile(block_m=16, block_k=64, num_stages=1),
        256: MhcTile(block_m=16, block_k=32, num_warps=2, num_stages=2),
        ANY: MhcTile(block_m=16, block_k=64, num_stages=3),
    },
)

# Not timed on AMD hardware: Hopper's tiles, cut to fit 64 KiB of LDS.
_CDNA_BF16 = {
    16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2),
    ANY: BLAS,
}
_CDNA_FP8 = {
    16: LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2),
    256: LinearTile(block_m=64, block_n=64, split_k=4, num_stages=2),
    ANY: BLAS,
}
_CDNA_DECODE = DecodeTile(block_h=16, block_n=32, programs_per_cu=2, pin_layout=True, num_stages=1)
CDNA = Tiles(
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
    experts_fp4={
        16: ExpertTile(block_m=16, block_n=64, block_k=256, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=128, num_stages=2),
    },
    experts={
        16: ExpertTile(block_m=16, block_n=64, block_k=128, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=128, num_stages=2),
    },
    paged_few_heads={ANY: _CDNA_DECODE},
    paged_many_heads={ANY: _CDNA_DECODE},
    gathered_attention={
        16: AttentionTile(block_h=16, block_n=32, num_stages=1),
        ANY: AttentionTile(block_h=32, block_n=32, num_stages=1),
    },
    decode_logits={ANY: LogitsTile(block_m=1, block_n=64, num_stages=2)},
    prefill_logits={ANY: LogitsTile(block_m=2, block_n=64, num_stages=2)},
    top_k={ANY: Tile(num_warps=8)},
    mhc={ANY: MhcTile(block_m=16, block_k=64, num_stages=1)},
)

# Cut further, until only attention spills: a lane has 256 registers and holds whole operands.
_RDNA_DECODE = DecodeTile(block_h=16, block_n=16, programs_per_cu=2, pin_layout=True, num_stages=1)
RDNA = dataclasses.replace(
    CDNA,
    experts_fp4={
        16: ExpertTile(block_m=16, block_n=64, block_k=128, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=64, num_warps=8, num_stages=2),
    },
    experts={
        16: ExpertTile(block_m=16, block_n=64, block_k=64, num_stages=2),
        ANY: ExpertTile(block_m=64, block_n=128, block_k=64, num_warps=8, num_stages=2),
    },
    paged_few_heads={ANY: _RDNA_DECODE},
    paged_many_heads={ANY: _RDNA_DECODE},
    gathered_attention={ANY: AttentionTile(block_h=16, block_n=16, num_warps=8, num_stages=1)},
    decode_logits={ANY: LogitsTile(block_m=1, block_n=32, num_stages=1)},
    prefill_logits={ANY: LogitsTile(block_m=1, block_n=32, num_stages=1)},
    mhc={ANY: MhcTile(block_m=16, block_k=16, num_warps=2, num_stages=1)},
)

# The interpreter pays for each program and loop step, whatever their size.
_INTERPRETED_LINEAR = {
    4: LinearTile(block_m=16, block_n=128, warp_split_k=2, split_k=2, num_stages=1),
    64: LinearTile(block_m=64, block_n=128, warp_split_k=4, num_stages=1),
    ANY: BLAS,
}
INTERPRETER = Tiles(
    linear_bf16_thin=_INTERPRETED_LINEAR,
    linear_bf16=_INTERPRETED_LINEAR,
    linear_narrow=_INTERPRETED_LINEAR,
    linear_medium=_INTERPRETED_LINEAR,
    linear_wide=_INTERPRETED_LINEAR,
    linear_widest=_INTERPRETED_LINEAR,
    experts_fp4={ANY: ExpertTile(block_m=128, block_n=256, block_k=256, num_stages=1)},
    experts={ANY: ExpertTile(block_m=128, block_n=256, block_k=128, num_stages=1)},
    paged_few_heads={ANY: DecodeTile(block_h=16, block_n=128, programs_per_cu=4, num_stages=1)},
    paged_many_heads={ANY: DecodeTile(block_h=64, block_n=128, programs_per_cu=4, num_stages=1)},
    gathered_attention={ANY: AttentionTile(block_h=64, block_n=128, num_stages=1)},
    decode_logits={ANY: LogitsTile(block_m=1, block_n=256, num_stages=1)},
    prefill_logits={ANY: LogitsTile(block_m=16, block_n=256, num_stages=1)},
    top_k={ANY: Tile(num_warps=4)},
    mhc={ANY: MhcTile(block_m=128, block_k=128, num_stages=1)},
)
