"""The cases on which every implementation of an op must match its reference.

They are small enough for Triton's interpreter. The builders also take real sizes.
"""

from collections.abc import Callable
from typing import Any

import torch

from dsv4_kernels.cases import attention, dense
from dsv4_kernels.cases.case import Call, Case, Draw, check
from dsv4_kernels.cases.scene import Requests, Scene

__all__ = ["CASES", "Call", "Case", "Draw", "Scene", "check"]

# Single tokens on either side of each boundary, a draft block, and a request with no tokens.
DECODE = [(0, 1), (3, 1), (126, 1), (127, 1), (0, 0), (128, 1), (253, 7), (700, 1)]
MIXED = [(511, 1), (190, 70), (5, 2)]
FRESH = [(0, 67)]
FEW = [(255, 1), (300, 4)]
NOTHING = [(9, 0)]


def plain(builder: Callable[..., Call], name: str, *args: Any, **options: Any) -> Case:
    """A case whose builder, named after its op, takes a `Draw`."""
    far = options.get("far", False)
    return Case(builder.__name__, name, lambda draw: builder(draw, *args, **options), far)


def staged(
    builder: Callable[..., Call],
    name: str,
    requests: Requests,
    *args: Any,
    padding: int = 0,
    causal: bool = True,
    far: bool = False,
    **options: Any,
) -> Case:
    """A case whose builder takes a `Scene`."""

    def make(draw: Draw) -> Call:
        return builder(Scene(draw, requests, padding, causal, far), *args, **options)

    return Case(builder.__name__, name, make, far)


CASES = [
    plain(dense.rms_norm, "query and KV", 5, 1536, 512),
    plain(dense.rms_norm, "one part", 3, 384),
    plain(dense.rms_norm, "past 4 GiB", 4, 128, 512, far=True),
    plain(dense.rms_norm, "empty", 0, 128, 512),
    staged(attention.kv_insert, "decode", DECODE, 6, padding=2),
    staged(attention.kv_insert, "fewer slots than queries", FEW, 16, missing_slots=2),
    staged(attention.kv_insert, "KV only", FRESH, 0),
    staged(attention.kv_insert, "only padding", NOTHING, 4, padding=2),
    staged(attention.kv_insert, "past 4 GiB", FEW, 4, far=True),
    staged(attention.kv_insert, "empty", NOTHING, 4),
    staged(attention.compress, "C4 decode", DECODE, 4, 512, padding=2),
    staged(attention.compress, "C4 from the start", FRESH, 4, 512),
    staged(attention.compress, "C128 decode", DECODE, 128, 512, padding=1),
    staged(attention.compress, "C128 mixed", MIXED, 128, 512),
    staged(attention.compress, "index keys", DECODE + FRESH, 4, 128, padding=1),
    staged(attention.compress, "past 4 GiB", FEW, 4, 512, far=True),
    staged(attention.compress, "empty", NOTHING, 4, 128),
    staged(attention.index_query, "64 heads", FEW, 64),
    staged(attention.index_query, "odd heads", DECODE, 5),
    staged(attention.index_query, "empty", NOTHING, 64),
    staged(attention.index_logits, "decode", DECODE, 64, padding=1),
    staged(attention.index_logits, "long context", [(9001, 1)], 64, 4000),
    staged(attention.index_logits, "prefill", [(1000, 67)], 64),
    staged(attention.index_logits, "odd heads", FRESH, 5),
    staged(attention.index_logits, "past 4 GiB", FEW, 64, far=True),
    staged(attention.index_logits, "empty", NOTHING, 64),
    plain(attention.top_k, "around k", [0, 1, 511, 512, 513, 4096], 512),
    plain(attention.top_k, "long rows", [4097, 20000, 130000], 1024),
    plain(attention.top_k, "odd k", [7, 300], 24),
    *(
        plain(attention.top_k, kind, [1500, 9000], 512, kind)
        for kind in ("equal", "near ties", "not finite", "all NaN", "negative")
    ),
    plain(attention.top_k, "periodic", [40000], 1024, "periodic"),
    plain(attention.top_k, "empty", [], 512),
    staged(attention.fill_spans, "mixed", DECODE + MIXED, padding=3),
    staged(attention.fill_spans, "long", [(5, 1500)]),
    staged(attention.fill_spans, "replayed window", FEW, floor=250),
    staged(attention.fill_spans, "draft block", FEW, causal=False),
    staged(attention.sparse_mla, "window decode", DECODE, 8, 1, padding=1),
    staged(attention.sparse_mla, "C4 decode", DECODE, 16, 4, 96, padding=1),
    staged(attention.sparse_mla, "C4, one token", [(3000, 1)], 16, 4, 512),
    staged(attention.sparse_mla, "C4, 64 heads", FEW, 64, 4, 40),
    staged(attention.sparse_mla, "C4, no picks", FEW, 8, 4, 32, no_picks=True),
    staged(attention.sparse_mla, "C128 decode", [(20000, 1), (127, 1)], 24, 128),
    staged(attention.sparse_mla, "draft block", FEW, 8, 1, causal=False),
    staged(attention.sparse_mla, "window prefill", FRESH, 8, 1),
    staged(attention.sparse_mla, "C4 mixed", MIXED, 16, 4, 40, padding=2),
    staged(attention.sparse_mla, "C128 prefill, 40 heads", [(350, 64)], 40, 128),
    staged(attention.sparse_mla, "past 4 GiB", MIXED, 8, 4, 40, far=True),
    staged(attention.sparse_mla, "empty", NOTHING, 8, 4, 32),
    plain(dense.mhc_step, "between sublayers", 5, 384),
    plain(dense.mhc_step, "first", 18, 128, first=True),
    plain(dense.mhc_step, "head", 3, 256, head=True),
    plain(dense.mhc_step, "long, with no norm", 260, 128, head=True, norm=False),
    plain(dense.mhc_step, "many splits", 2, 1280),
    plain(dense.mhc_step, "empty", 0, 128),
    plain(dense.mhc_post, "ragged", 19, 384),
    plain(dense.linear, "FP8", "fp8", 3, 256, 1024),
    plain(dense.linear, "FP8, odd blocks", "fp8", 37, 128, 384),
    plain(dense.linear, "FP8, shared inputs", "fp8", 4, 128, 4096),
    plain(dense.linear, "FP8, shared inputs, 40 tokens", "fp8", 40, 256, 4096, groups=2),
    plain(dense.linear, "BF16, compressor", "bf16", 20, 1024, 256, dtype=torch.float32),
    plain(dense.linear, "FP8, widest", "fp8", 70, 8320, 128),
    plain(dense.linear, "FP8, medium", "fp8", 2, 2176, 256),
    plain(dense.linear, "FP8, wide", "fp8", 20, 4224, 128),
    plain(dense.linear, "FP8, long", "fp8", 1100, 256, 256),
    plain(dense.linear, "wo_a", "fp8", 5, 256, 512, groups=2),
    plain(dense.linear, "wo_a, long", "fp8", 1100, 256, 256, groups=2),
    plain(dense.linear, "wo_a in BF16", "bf16", 5, 256, 512, groups=2),
    plain(dense.linear, "clamped SwiGLU", "fp8", 7, 512, 512, gated=True),
    plain(dense.linear, "clamped SwiGLU, long", "fp8", 1100, 256, 128, gated=True),
    plain(dense.linear, "gate of 170", "bf16", 4, 170, 512, dtype=torch.float32),
    plain(dense.linear, "gate of 170, long", "bf16", 1100, 170, 128, dtype=torch.float32),
    plain(dense.linear, "past 4 GiB", "fp8", 4, 128, 128, far=True),
    plain(dense.linear, "empty", "fp8", 0, 128, 128),
    plain(dense.route, "160 experts", 9, 160),
    plain(dense.route, "hash", 9, 384, "hash"),
    plain(dense.route, "ties, NaN and padding", 9, 256, "ties"),
    plain(dense.route, "empty", 0, 256),
    *(
        case
        for kind in ("fp4", "fp8", "bf16")
        for case in (
            plain(dense.experts, f"{kind}, one token", kind, 1, 10, 512, 128),
            plain(dense.experts, f"{kind}, clamped", kind, 5, 6, 128, 384, gain=16),
            plain(dense.experts, f"{kind}, a later rank", kind, 200, 3, 256, 128, first=4),
        )
    ),
    plain(dense.experts, "past 4 GiB", "fp4", 4, 2, 128, 128, far=True),
    plain(dense.experts, "empty", "fp4", 0, 4, 128, 128),
    plain(dense.batched_experts, "fp4, clamped", "fp4", [3, 0, 40, 1], 40, 256, 128, gain=16),
    plain(dense.batched_experts, "bf16", "bf16", [0, 17], 24, 128, 128),
    plain(dense.batched_experts, "an idle rank", "fp8", [0, 0], 8, 128, 128),
    *(
        plain(
            dense.batched_experts,
            f"{kind}, dispatched to {peak}",
            kind,
            [2, 5],
            8,
            384,
            128,
            (dtype, peak),
        )
        for kind, dtype, peak in (
            ("fp8", torch.float8_e4m3fn, 448),
            ("fp8", torch.float8_e4m3fn, 240),
            ("fp8", torch.float8_e4m3fnuz, 240),
            ("fp4", torch.float8_e4m3fnuz, 224),
        )
    ),
    plain(dense.combine, "with the shared expert", 5, 1152),
    plain(dense.combine, "a later rank", 9, 128, first=4, shared=False),
    plain(dense.combine, "empty", 0, 128),
]
