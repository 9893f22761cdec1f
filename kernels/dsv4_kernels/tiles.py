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


def linear(rows: int, tokens: int, slices: int, warps: int, stages: int, parts: int = 1) -> Tile:
    sizes = {"ROWS": rows, "TOKENS": tokens, "SLICES": slices, "STAGES": stages, "parts": parts}
    return _options(warps, stages, **sizes)


def experts(rows: int, tokens: int, depth: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, ROWS=rows, TOKENS=tokens, DEPTH=depth, STAGES=stages)


def attention(heads: int, keys: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, HEADS=heads, KEYS=keys)


def paged(
    heads: int, keys: int, warps: int, stages: int, resident: int, pinned: bool = False
) -> Tile:
    """Keys are split until each compute unit has `resident` programs. `load_kv` takes `pinned`."""
    return attention(heads, keys, warps, stages) | {"resident": resident, "PINNED": pinned}


def logits(queries: int, keys: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, QUERIES=queries, KEYS=keys, STAGES=stages)


def mhc(tokens: int, channels: int, warps: int, stages: int) -> Tile:
    return _options(warps, stages, TOKENS=tokens, CHANNELS=channels)


# A batch is counted in tokens, but in rows an expert for experts, and in heads for gathered
# attention. Timed with tools/tune.py on an H100 80GB, at the shapes listed there.
HOPPER: Table = {
    "linear_bf16_thin": {8: linear(16, 8, 4, 4, 5), 128: linear(16, 16, 4, 4, 3), ANY: BLAS},
    "linear_bf16": {8: linear(16, 8, 4, 4, 5), 64: linear(64, 16, 1, 4, 6), ANY: BLAS},
    "linear_narrow": {
        8: linear(16, 8, 4, 4, 5),
        16: linear(16, 16, 4, 4, 5),
        32: linear(64, 32, 1, 4, 4, parts=4),
        128: linear(64, 64, 1, 4, 4, parts=4),
        ANY: BLAS,
    },
    "linear_medium": {
        8: linear(16, 8, 4, 4, 3),
        16: linear(16, 16, 4, 4, 3),
        32: linear(64, 32, 1, 4, 3, parts=4),
        64: linear(64, 64, 1, 4, 3, parts=4),
        256: linear(64, 64, 1, 4, 4),
        ANY: BLAS,
    },
    "linear_wide": {
        8: linear(32, 8, 4, 4, 3),
        32: linear(64, 32, 1, 4, 6),
        128: linear(64, 64, 1, 4, 4),
        512: linear(128, 128, 1, 8, 4),
        ANY: BLAS,
    },
    "linear_widest": {
        16: linear(64, 16, 1, 4, 4),
        32: linear(64, 32, 1, 4, 4),
        64: linear(64, 64, 1, 4, 3),
        256: linear(128, 128, 1, 8, 4),
        ANY: BLAS,
    },
    "experts_fp4": {
        4: experts(32, 8, 256, 2, 4),
        16: experts(32, 16, 256, 2, 3),
        32: experts(128, 32, 256, 4, 3),
        64: experts(64, 64, 256, 4, 3),
        ANY: experts(256, 128, 128, 8, 3),
    },
    "experts": {
        16: experts(32, 16, 128, 2, 3),
        64: experts(128, 64, 128, 8, 3),
        ANY: experts(128, 128, 128, 8, 3),
    },
    "paged_few_heads": {128: paged(16, 32, 4, 3, 2), ANY: paged(16, 64, 4, 3, 2)},
    "paged_many_heads": {8: paged(16, 32, 4, 2, 2), ANY: paged(64, 64, 8, 3, 1)},
    "gathered_attention": {32: attention(16, 64, 4, 2), ANY: attention(64, 64, 8, 2)},
    "decode_logits": {ANY: logits(1, 64, 4, 5)},
    "prefill_logits": {ANY: logits(2, 64, 4, 5)},
    "top_k": {256: {"num_warps": 8}, ANY: {"num_warps": 4}},
    "mhc": {16: mhc(16, 64, 4, 1), 256: mhc(16, 32, 2, 2), ANY: mhc(16, 64, 4, 3)},
}

# Not timed on AMD hardware: Hopper's shapes, cut to fit 64 KiB of LDS.
_THIN = {16: linear(16, 16, 4, 4, 2), 256: linear(64, 64, 1, 4, 2, parts=4), ANY: BLAS}
_BROAD = {16: linear(64, 16, 1, 4, 2), 256: linear(64, 64, 1, 4, 2), ANY: BLAS}
CDNA: Table = {
    "linear_bf16_thin": {16: _THIN[16], ANY: BLAS},
    "linear_bf16": {16: _THIN[16], ANY: BLAS},
    "linear_narrow": _THIN,
    "linear_medium": _THIN,
    "linear_wide": _THIN,
    "linear_widest": _BROAD,
    "experts_fp4": {16: experts(64, 16, 256, 4, 2), ANY: experts(128, 64, 128, 4, 2)},
    "experts": {16: experts(64, 16, 128, 4, 2), ANY: experts(128, 64, 128, 4, 2)},
    "paged_few_heads": {ANY: paged(16, 32, 4, 1, 2, pinned=True)},
    "paged_many_heads": {ANY: paged(16, 32, 4, 1, 2, pinned=True)},
    "gathered_attention": {16: attention(16, 32, 4, 1), ANY: attention(32, 32, 4, 1)},
    "decode_logits": {ANY: logits(1, 64, 4, 2)},
    "prefill_logits": {ANY: logits(2, 64, 4, 2)},
    "top_k": {ANY: {"num_warps": 8}},
    "mhc": {ANY: mhc(16, 64, 4, 1)},
}

# Cut further, until only attention spills: a lane has 256 registers and holds whole operands.
_SMALL_EXPERTS = {16: experts(64, 16, 128, 4, 2), ANY: experts(128, 64, 64, 8, 2)}
RDNA: Table = CDNA | {
    "experts_fp4": _SMALL_EXPERTS,
    "experts": _SMALL_EXPERTS | {16: experts(64, 16, 64, 4, 2)},
    "decode_logits": {ANY: logits(1, 32, 4, 1)},
    "prefill_logits": {ANY: logits(1, 32, 4, 1)},
    "mhc": {ANY: mhc(16, 16, 2, 1)},
    "paged_few_heads": {ANY: paged(16, 16, 4, 1, 2, pinned=True)},
    "paged_many_heads": {ANY: paged(16, 16, 4, 1, 2, pinned=True)},
    "gathered_attention": {ANY: attention(16, 16, 8, 1)},
}

# The interpreter pays for each program and loop step, whatever their size.
INTERPRETER: Table = {
    **{
        kernel: {4: linear(128, 16, 2, 4, 1, parts=2), 64: linear(128, 64, 4, 4, 1), ANY: BLAS}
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
    "top_k": {ANY: {}},
    "mhc": {ANY: mhc(128, 128, 4, 1)},
}
