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
    return _options(warps, stages, ROWS=rows, TOKENS=tokens, SLICES=slices, STAGES=stages)


def experts(rows: int, tokens: int, depth: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, ROWS=rows, TOKENS=tokens, DEPTH=depth, STAGES=stages)


def attention(heads: int, keys: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, HEADS=heads, KEYS=keys)


def paged(heads: int, keys: int, warps: int, stages: int, resident: int) -> Tile:
    """Keys are split until each compute unit has `resident` programs."""
    return attention(heads, keys, warps, stages) | {"resident": resident}


def logits(queries: int, keys: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, QUERIES=queries, KEYS=keys)


def mhc(tokens: int, channels: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, TOKENS=tokens, CHANNELS=channels)


# A batch is counted in tokens, but in rows an expert for experts, and in heads for gathered
# attention. Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER: Table = {
    "linear_narrow": {
        16: linear(16, 16, 4, 4, 4),
        128: linear(32, 16, 4, 4, 3),
        ANY: BLAS,
    },
    "linear_medium": {
        16: linear(16, 16, 4, 4, 3),
        64: linear(64, 32, 1, 4, 5),
        256: linear(64, 64, 1, 4, 5),
        ANY: BLAS,
    },
    "linear_wide": {16: linear(32, 16, 4, 4, 3), 256: linear(64, 64, 1, 4, 5), ANY: BLAS},
    "linear_widest": {16: linear(64, 16, 1, 4, 4), 256: linear(64, 64, 1, 4, 3), ANY: BLAS},
    "experts_fp4": {
        12: experts(64, 16, 256, 4, 3),
        48: experts(128, 64, 128, 4, 3),
        ANY: experts(256, 128, 128, 8, 3),
    },
    "experts": {
        12: experts(32, 16, 128, 2, 3),
        48: experts(64, 64, 128, 4, 3),
        ANY: experts(128, 128, 128, 8, 3),
    },
    "paged_few_heads": {128: paged(16, 32, 4, 3, 2), ANY: paged(16, 64, 4, 2, 2)},
    "paged_many_heads": {4: paged(16, 32, 4, 3, 2), ANY: paged(64, 64, 8, 1, 1)},
    "gathered_attention": {32: attention(16, 64, 4, 2), ANY: attention(64, 64, 8, 2)},
    "decode_logits": {ANY: logits(1, 128, 4, 3)},
    "prefill_logits": {ANY: logits(2, 128, 4, 3)},
    "mhc": {256: mhc(16, 64, 4, 1), ANY: mhc(16, 64, 4, 3)},
}

# Not timed on AMD hardware: Hopper's shapes, cut to fit 64 KiB of LDS.
_THIN = {16: linear(16, 16, 4, 4, 2), 256: linear(32, 32, 2, 4, 2), ANY: BLAS}
_BROAD = {16: linear(64, 16, 1, 4, 2), 256: linear(64, 64, 1, 4, 2), ANY: BLAS}
CDNA: Table = {
    "linear_narrow": _THIN,
    "linear_medium": _THIN,
    "linear_wide": _THIN,
    "linear_widest": _BROAD,
    "experts_fp4": {12: experts(64, 16, 256, 4, 2), ANY: experts(128, 64, 128, 4, 2)},
    "experts": {12: experts(64, 16, 128, 4, 2), ANY: experts(128, 64, 128, 4, 2)},
    "paged_few_heads": {ANY: paged(16, 32, 4, 1, 2)},
    "paged_many_heads": {ANY: paged(16, 32, 4, 1, 2)},
    "gathered_attention": {16: attention(16, 32, 4, 1), ANY: attention(32, 32, 4, 1)},
    "decode_logits": {ANY: logits(1, 64, 4, 2)},
    "prefill_logits": {ANY: logits(2, 64, 4, 2)},
    "mhc": {ANY: mhc(16, 64, 4, 1)},
}

RDNA: Table = CDNA | {
    "paged_few_heads": {ANY: paged(16, 16, 4, 1, 2)},
    "paged_many_heads": {ANY: paged(16, 16, 4, 1, 2)},
    "gathered_attention": {ANY: attention(16, 16, 8, 1)},
}

# The interpreter pays for each program and loop step, whatever their size.
INTERPRETER: Table = {
    **{
        kernel: {64: linear(128, 64, 4, 4, 1), ANY: BLAS}
        for kernel in CDNA
        if kernel.startswith("linear")
    },
    "experts_fp4": {ANY: experts(256, 128, 256, 4, 1)},
    "experts": {ANY: experts(256, 128, 128, 4, 1)},
    "paged_few_heads": {ANY: paged(16, 128, 4, 1, 4)},
    "paged_many_heads": {ANY: paged(64, 128, 4, 1, 4)},
    "gathered_attention": {ANY: attention(64, 128, 4, 1)},
    "decode_logits": {ANY: logits(1, 256, 4, 1)},
    "prefill_logits": {ANY: logits(16, 256, 4, 1)},
    "mhc": {ANY: mhc(128, 128, 4, 1)},
}
