"""Cases of the ops by which an indexer chooses among an earlier one's blocks."""

from typing import Any

import torch

from dsv4_kernels import dims
from dsv4_kernels.cases import indexer
from dsv4_kernels.cases.case import EXACT, FP8_SUMS, Case, Inputs, Observed, Served, tensor_case
from dsv4_kernels.cases.random_batch import (
    DECODE,
    FEW,
    NOTHING,
    V41_LAYOUT,
    RandomBatch,
    batch_case,
    layout_of,
    spread,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.candidates import Candidates
from dsv4_kernels.ops.index_query import IndexQuery, index_query_reference


def block_maxima(
    rng: Rng, num_keys: list[int], block_size: int, kind: str = "normal", ratio: int = 1
) -> Inputs:
    logits, spans, _, _ = indexer.top_k(rng, num_keys, 1, kind, ratio).args

    def observe(result: tuple[torch.Tensor, torch.Tensor]) -> dict[str, Observed]:
        maxima, block_spans = result
        block = torch.arange(maxima.shape[1], device=maxima.device)
        defined = torch.where(block < block_spans[:, dims.SPAN_END, None], maxima, 0)
        return {"maxima": Observed(defined, EXACT), "spans": Observed(block_spans, EXACT)}

    return Inputs((rng.strided(logits), spans, ratio, block_size), observe)


def _candidates(step: RandomBatch, count: int, block_size: int, ratio: int) -> Candidates:
    """Each token's are shuffled, and hold its newest block. Those that need none have garbage."""
    num_blocks = (step.batch.spans[:, dims.SPAN_END, None] // ratio + block_size - 1) // block_size
    block = torch.arange(max(count, max(step.seq_lens) // block_size + 1), device=step.rng.device)
    scores = step.rng.floats(step.num_tokens, len(block)).masked_fill(block >= num_blocks, -99)
    kept = scores.masked_fill(block == num_blocks - 1, 99).topk(count).indices.int()
    kept = torch.where(num_blocks > count, kept[:, step.rng.permutation(count)], 1 << 20)
    return Candidates(kept.contiguous(), block_size)


def candidate_logits(
    step: RandomBatch, num_heads: int, count: int, block_size: int, k: int = 0, ratio: int = 1
) -> Inputs:
    query = index_query_reference(*indexer.index_query(step, num_heads).args)
    keys, spans = step.compressed(ratio, index_keys=True), step.batch.spans

    def observe(logits: torch.Tensor) -> dict[str, Observed]:
        visible = spans[:, dims.SPAN_END, None] // ratio
        column = torch.arange(logits.shape[1], device=spans.device)
        defined = torch.where((column < visible) & (visible > k), logits, 0)
        is_hidden = defined == -torch.inf
        return {
            "logits": Observed(defined.masked_fill(is_hidden, 0), FP8_SUMS),
            "hidden rows": Observed(is_hidden, EXACT),
        }

    return Inputs((query, keys, spans, _candidates(step, count, block_size, ratio), k), observe)


def candidate_rows(
    step: RandomBatch, k: int, count: int, block_size: int, ratio: int = 1
) -> Inputs:
    picks = step.rng.integers(-1, count * block_size + 2, step.num_tokens, k)
    args = (picks, step.batch.spans, _candidates(step, count, block_size, ratio), ratio)
    return Inputs(args, lambda _: {"rows": Observed(picks, EXACT)})


_TILED = V41_LAYOUT._replace(tiled_keys=True)
_AROUND_80 = [(76, 7), (3, 1), (700, 2)]
"""Tokens on either side of ten blocks of eight."""

CASES = [
    tensor_case(block_maxima, "around a block", [0, 1, 7, 8, 9, 4097], 8, quick=True),
    tensor_case(block_maxima, "long rows", [33000, 20001], 8),
    tensor_case(block_maxima, "not finite", [300], 2, "not finite", ratio=2),
    tensor_case(block_maxima, "empty", [], 8),
    batch_case(
        candidate_logits, "tiled", _AROUND_80, 32, 10, 8, 20, padding=1, layout=_TILED, quick=True
    ),
    batch_case(candidate_logits, "odd sizes", DECODE, 5, 9, 2, ratio=2, layout=V41_LAYOUT),
    batch_case(candidate_logits, "past 16,384", [(17001, 1)], 32, 2048, 8, 512, layout=_TILED),
    batch_case(candidate_logits, "past 4 GiB", FEW, 32, 4, 8, layout=V41_LAYOUT, past_4_gib=True),
    batch_case(candidate_logits, "empty", NOTHING, 32, 4, 8, layout=V41_LAYOUT),
    batch_case(candidate_rows, "odd k", _AROUND_80, 24, 10, 8, padding=1, quick=True),
    batch_case(candidate_rows, "pairs", DECODE, 32, 9, 4, 2),
    batch_case(candidate_rows, "empty", NOTHING, 32, 4, 8),
]


def _served_block_maxima(logits: torch.Tensor, _: Any, ratio: int, block_size: int) -> Case:
    num_keys = [(4099, 17, 512)[token % 3] for token in range(len(logits))]
    return tensor_case(block_maxima, f"blocks of {block_size}", num_keys, block_size, ratio=ratio)


def _past_the_candidates(num_tokens: int, candidates: Candidates, ratio: int) -> Any:
    return spread(num_tokens, ratio * (candidates.num_rows + 77))


def _served_candidate_logits(
    query: IndexQuery, keys: PagedCache, _: Any, candidates: Candidates, k: int
) -> Case:
    (num_tokens, num_heads), ratio = query.weights.shape, keys.compress_ratio
    requests = _past_the_candidates(num_tokens, candidates, ratio)
    sizes = num_heads, candidates.blocks.shape[1], candidates.block_size, k, ratio
    name, layout = f"{candidates.num_rows} rows", layout_of(compressed=keys)
    return batch_case(candidate_logits, name, requests, *sizes, layout=layout)


def _served_candidate_rows(picks: torch.Tensor, _: Any, candidates: Candidates, ratio: int) -> Case:
    (num_tokens, k), count = picks.shape, candidates.blocks.shape[1]
    requests = _past_the_candidates(num_tokens, candidates, ratio)
    return batch_case(candidate_rows, f"k of {k}", requests, k, count, candidates.block_size, ratio)


SERVED: Served = {
    "block_maxima": _served_block_maxima,
    "candidate_logits": _served_candidate_logits,
    "candidate_rows": _served_candidate_rows,
}
