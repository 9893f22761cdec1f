"""Cases of V4.1's compressor."""

from typing import Any

import torch

from dsv4_kernels import dims
from dsv4_kernels.cases.case import BF16, EPS, EXACT, FP8_FLIPS, Case, Inputs, Observed, Served
from dsv4_kernels.cases.random_batch import (
    DECODE,
    FEW,
    FRESH,
    MIXED,
    NOTHING,
    V41_LAYOUT,
    RandomBatch,
    batch_case,
    layout_of,
    observe_rows,
    spread,
)
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.latents import Latents, Pairs


def _pairs(step: RandomBatch, ring_rows: int) -> Pairs:
    rng = step.rng
    kv_score = rng.floats(step.num_tokens, 2 * dims.HEAD_DIM) * 3
    return Pairs(rng.strided(kv_score, step.past_4_gib), step.ring(ring_rows))


def pool_pairs(step: RandomBatch, ring_rows: int = 8, missing_spans: int = 0) -> Inputs:
    spans = step.batch.spans[: step.num_tokens - missing_spans]
    args = (_pairs(step, ring_rows), step.rng.normal(dims.HEAD_DIM), EPS, spans)
    # A latent is rounded before its norm and again after it.
    return Inputs(args, lambda latents: {"latents": Observed(latents, 2 * BF16)})


def store_latents(step: RandomBatch, ratio: int, ring_rows: int = 8) -> Inputs:
    rng, count = step.rng, step.num_tokens
    latents = Latents(
        rng.heavy_tailed(count, dims.HEAD_DIM),
        rng.normal(count, dims.INDEX_HEAD_DIM) * 2**-9,
        rng.normal(dims.INDEX_HEAD_DIM),
        EPS,
    )
    pairs = _pairs(step, ring_rows) if ratio == 2 else None
    caches = {"rows": step.compressed(ratio, filled=False)}
    caches["keys"] = step.compressed(ratio, index_keys=True, filled=False)
    for cache in caches.values():
        cache.slot_mapping[1::5] = -1  # As for the tokens of a replayed window.

    def observe(_: None) -> dict[str, Observed]:
        observed: dict[str, Observed] = {}
        for part, cache in caches.items():
            is_done = (step.positions % ratio == ratio - 1) & (cache.slot_mapping >= 0)
            rows = observe_rows(cache, cache.slot_mapping[is_done] // ratio, FP8_FLIPS)
            observed |= {f"{part}: {name}": each for name, each in rows.items()}
        if pairs is not None:
            observed["ring"] = Observed(pairs.ring.data.view(torch.int32), EXACT)
        return observed

    return Inputs((latents, pairs, step.batch.spans, step.cos_sin_cache, *caches.values()), observe)


_TILED = V41_LAYOUT._replace(tiled_keys=True)
_WRAPPING = [(1, 8), (7, 9), (5, 24)]
"""A token of each overwrites the ring's row that the first one reads."""

CASES = [
    batch_case(pool_pairs, "decode", DECODE, padding=2, quick=True),
    batch_case(pool_pairs, "chunks", _WRAPPING + FRESH),
    batch_case(pool_pairs, "fewer spans than tokens", FEW, 16, missing_spans=2),
    batch_case(pool_pairs, "past 4 GiB", FEW, past_4_gib=True),
    batch_case(pool_pairs, "empty", NOTHING),
    batch_case(store_latents, "pairs", DECODE + _WRAPPING, 2, padding=2, layout=_TILED, quick=True),
    batch_case(store_latents, "single tokens", MIXED, 1, layout=V41_LAYOUT),
    batch_case(store_latents, "past 4 GiB", FEW, 2, layout=V41_LAYOUT, past_4_gib=True),
    batch_case(store_latents, "empty", NOTHING, 2, layout=V41_LAYOUT),
]


def _served_pool_pairs(pairs: Pairs, *_: Any) -> Case:
    requests = spread(len(pairs.kv_score), 511)
    return batch_case(pool_pairs, "ratio 2", requests, pairs.ring.page_size)


def _served_store_latents(
    latents: Latents, pairs: Pairs | None, _: Any, __: Any, rows: PagedCache, keys: PagedCache
) -> Case:
    ratio, ring_rows = rows.compress_ratio, pairs.ring.page_size if pairs else 0
    requests, layout = spread(len(latents.rows)), layout_of(compressed=keys)
    return batch_case(store_latents, f"ratio {ratio}", requests, ratio, ring_rows, layout=layout)


SERVED: Served = {"pool_pairs": _served_pool_pairs, "store_latents": _served_store_latents}
