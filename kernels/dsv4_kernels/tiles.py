"""Tile sizes by GPU family: kernel -> {largest batch: launch options}.

A batch takes the first entry that holds it. Nothing is tuned at run time.
"""

import sys

Tile = dict[str, int]
Table = dict[str, dict[int, Tile]]

ANY = sys.maxsize
BLAS: Tile = {}
"""In a linear's row: widen the weight and leave the product to the vendor's library."""


def _options(warps: int, stages: int, **sizes: int) -> Tile:
    return {**sizes, "num_warps": warps, "num_stages": stages}


def linear(rows: int, tokens: int, slices: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, ROWS=rows, TOKENS=tokens, SLICES=slices)


def experts(rows: int, tokens: int, depth: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, ROWS=rows, TOKENS=tokens, DEPTH=depth)


def attention(heads: int, keys: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, HEADS=heads, KEYS=keys)


def logits(queries: int, keys: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, QUERIES=queries, KEYS=keys)


def mhc(tokens: int, channels: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, TOKENS=tokens, CHANNELS=channels)


# The batch is counted in tokens for linears and mHC, in rows an expert for experts,
# and in heads for attention.
HOPPER: Table = {
    "linear_narrow": {16: linear(16, 16, 4, 4, 3), 256: linear(32, 32, 4, 4, 3), ANY: BLAS},
    "linear_medium": {16: linear(32, 16, 4, 4, 3), 256: linear(64, 32, 1, 4, 4), ANY: BLAS},
    "linear_wide": {16: linear(64, 16, 1, 4, 4), 256: linear(64, 64, 1, 4, 4), ANY: BLAS},
    "experts_fp4": {
        12: experts(64, 16, 256, 4, 3),
        48: experts(128, 64, 128, 4, 3),
        ANY: experts(128, 128, 128, 8, 3),
    },
    "experts": {
        12: experts(64, 16, 128, 4, 4),
        48: experts(128, 64, 128, 4, 3),
        ANY: experts(128, 128, 128, 8, 3),
    },
    "paged_attention": {32: attention(16, 32, 4, 2), ANY: attention(64, 32, 8, 2)},
    "gathered_attention": {32: attention(16, 32, 4, 3), ANY: attention(64, 64, 8, 2)},
    "decode_logits": {ANY: logits(1, 128, 4, 3)},
    "prefill_logits": {ANY: logits(2, 128, 4, 3)},
    "mhc": {256: mhc(16, 64, 4, 1), ANY: mhc(64, 64, 8, 2)},
}

# Not timed on AMD hardware: sized to fit 64 KiB of LDS.
CDNA: Table = {
    "linear_narrow": {16: linear(16, 16, 4, 4, 2), 256: linear(32, 32, 2, 4, 2), ANY: BLAS},
    "linear_medium": {16: linear(16, 16, 4, 4, 2), 256: linear(32, 32, 2, 4, 2), ANY: BLAS},
    "linear_wide": {16: linear(64, 16, 1, 4, 2), 256: linear(64, 64, 1, 4, 2), ANY: BLAS},
    "experts_fp4": {12: experts(64, 16, 256, 4, 2), ANY: experts(128, 64, 128, 4, 2)},
    "experts": {12: experts(64, 16, 128, 4, 2), ANY: experts(128, 64, 128, 4, 2)},
    "paged_attention": {ANY: attention(16, 32, 4, 1)},
    "gathered_attention": {16: attention(16, 32, 4, 1), ANY: attention(32, 32, 4, 1)},
    "decode_logits": {ANY: logits(1, 64, 4, 2)},
    "prefill_logits": {ANY: logits(2, 64, 4, 2)},
    "mhc": {256: mhc(16, 64, 4, 1), ANY: mhc(32, 64, 4, 1)},
}

RDNA: Table = CDNA | {
    "paged_attention": {ANY: attention(16, 16, 4, 1)},
    "gathered_attention": {ANY: attention(16, 16, 8, 1)},
}

# The interpreter pays for each program and loop step, whatever their size.
INTERPRETER: Table = {
    "linear_narrow": {64: linear(128, 64, 4, 4, 1), ANY: BLAS},
    "linear_medium": {64: linear(128, 64, 4, 4, 1), ANY: BLAS},
    "linear_wide": {64: linear(128, 64, 4, 4, 1), ANY: BLAS},
    "experts_fp4": {ANY: experts(256, 128, 256, 4, 1)},
    "experts": {ANY: experts(256, 128, 128, 4, 1)},
    "paged_attention": {ANY: attention(16, 128, 4, 1)},
    "gathered_attention": {ANY: attention(16, 128, 4, 1)},
    "decode_logits": {ANY: logits(1, 256, 4, 1)},
    "prefill_logits": {ANY: logits(16, 256, 4, 1)},
    "mhc": {ANY: mhc(128, 128, 4, 1)},
}
