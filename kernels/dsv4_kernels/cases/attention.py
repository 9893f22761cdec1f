"""Cases of the ops that write or read the KV caches."""

from typing import Any, NamedTuple

import torch

from dsv4_kernels import dims, kv_cache
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.cases.case import BF16, EPS, EXACT, FP8_FLIPS, Case, Inputs, Observed, Served
from dsv4_kernels.cases.random_batch import (
    DECODE,
    FEW,
    FRESH,
    MIXED,
    NOTHING,
    PREFILLS,
    V41_LAYOUT,
    RandomBatch,
    batch_case,
    layout_of,
    observe_rows,
    spread,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.compress import CompressorWeights
from dsv4_kernels.ops.sparse_mla.reference import (
    CompressedKeys,
    Keys,
    Queries,
    probabilities_and_values,
)
from dsv4_kernels.released import INDEX_RATIO

_MAX_SERVED_ROWS = 1024
"""As many compressed rows as any indexer selects, and enough to call for the most splits."""
_HUGE = 200
"""A score whose exponential float32 cannot hold."""
TIMED_GAIN = 0.25
"""For timed queries, so that outliers which the model's norms rule out cause no second pass."""


class CompressorKind(NamedTuple):
    ratio: int
    overlap: bool
    index_keys: bool = False

    @property
    def head_dim(self) -> int:
        return dims.INDEX_HEAD_DIM if self.index_keys else dims.HEAD_DIM


C4 = CompressorKind(4, overlap=True)
C128 = CompressorKind(128, overlap=False)
INDEX_KEYS = CompressorKind(INDEX_RATIO, overlap=True, index_keys=True)


def fill_spans(step: RandomBatch, replay_start: int = 0) -> Inputs:
    query_start_loc, seq_lens, slot_mapping, zeros, window, causal = step.span_inputs
    spans = torch.full_like(step.batch.spans, 7)
    slot_mapping[2::5] = -1
    args = (spans, query_start_loc, seq_lens, slot_mapping, zeros + replay_start, window, causal)
    return Inputs(args, lambda _: {"spans": Observed(spans, EXACT)})


def kv_insert(
    step: RandomBatch, num_heads: int, missing_slots: int = 0, eps: float | None = EPS
) -> Inputs:
    rng, num_tokens, q = step.rng, step.num_tokens, None
    if num_heads:
        q = rng.strided(rng.normal(num_tokens, num_heads, dims.HEAD_DIM), step.past_4_gib)
    kv = rng.heavy_tailed(num_tokens, dims.HEAD_DIM)
    # An all-zero group; a largest magnitude of exactly 448; the next BF16 above it.
    kv[:1, :64], kv[:1, 64], kv[:1, 128] = 0, 448, -450
    cache = step.window(filled=False)
    cache = cache._replace(slot_mapping=cache.slot_mapping[: num_tokens - missing_slots])

    def observe(_: None) -> dict[str, Observed]:
        rows = observe_rows(cache, cache.slot_mapping, flips=0)
        return rows if q is None else rows | {"q": Observed(q, BF16)}

    return Inputs((q, rng.strided(kv), step.positions, step.cos_sin_cache, cache, eps), observe)


def compress(step: RandomBatch, kind: CompressorKind) -> Inputs:
    rng, ratio, channels = step.rng, kind.ratio, dims.state_dim(kind.head_dim, kind.overlap)
    weights = CompressorWeights(rng.floats(ratio, channels), rng.normal(kind.head_dim), EPS)
    kv_score = rng.strided(rng.floats(step.num_tokens, 2 * channels) * 2, step.past_4_gib)
    state = step.state(ratio, kind.head_dim, kind.overlap)
    cache = step.compressed(ratio, kind.index_keys, filled=False)

    def observe(_: None) -> dict[str, Observed]:
        ends_a_row = step.is_real & ((step.positions + 1) % ratio == 0)
        saved = {"state": Observed(state.data.view(torch.int32).contiguous(), EXACT)}
        return saved | observe_rows(cache, cache.slot_mapping[ends_a_row] // ratio, FP8_FLIPS)

    return Inputs((kv_score, weights, step.batch.spans, step.cos_sin_cache, state, cache), observe)


def _topk_indices(step: RandomBatch, ratio: int, k: int) -> torch.Tensor:
    num_visible = step.batch.spans[:, dims.SPAN_END, None] // ratio
    num_keys = max(k, max(step.seq_lens) // ratio)
    scores = step.rng.floats(step.num_tokens, num_keys)
    scores.masked_fill_(torch.arange(num_keys, device=scores.device) >= num_visible, -torch.inf)
    indices = scores.topk(k).indices.sort().values
    return torch.where(indices < num_visible, indices, -1).int()


def _term_norms(queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor) -> torch.Tensor:
    """The root of the sum of each output's squared terms.

    A row's root mean square is this on average, but far less where two outliers cancel.
    """
    # Squares of small probabilities underflow in float32.
    squares = torch.zeros_like(out, dtype=torch.float64)
    for chunk, p, values in probabilities_and_values(queries, keys, batch):
        squares[chunk] = p.double().square() @ values.double().square()
    # The rotation mixes neighbours.
    pairs = squares[..., -dims.ROPE_DIM :].unflatten(-1, (-1, 2))
    pairs.copy_(pairs.amax(-1, keepdim=True))
    return squares.sqrt_().float()


def _aim_at_own_row(q: torch.Tensor, window: PagedCache, score: float) -> None:
    """Add `score` to what the last token's heads give that token's own row."""
    row = kv_cache.read_rows(window, window.slot_mapping[-1:])
    q[-1] += score * dims.HEAD_DIM**0.5 * row / row.square().sum()


def sparse_mla(
    step: RandomBatch,
    num_heads: int,
    ratio: int | None,
    k: int = 0,
    none_valid: bool = False,
    gain: float = 1,
    own_score: float = 0,
) -> Inputs:
    """With no `ratio` there is only the window. With a `k`, an indexer has selected the rows."""
    rng = step.rng
    q = rng.strided(rng.normal(step.num_tokens, num_heads, dims.HEAD_DIM) * gain, step.past_4_gib)
    sinks = rng.floats(num_heads) * 3 + 3
    sinks[0], sinks[-1] = -torch.inf, torch.inf
    topk_indices = _topk_indices(step, ratio, k) if ratio and k else None
    if topk_indices is not None and none_valid:
        topk_indices.fill_(-1)
    keys = Keys(step.window())
    if own_score:
        _aim_at_own_row(q, keys.window, own_score)
    if ratio is not None:
        keys = keys._replace(compressed=CompressedKeys(step.compressed(ratio), topk_indices))
    out = rng.strided(torch.full_like(q, torch.nan), step.past_4_gib)
    args = (Queries(q, sinks, step.positions, step.cos_sin_cache), keys, step.batch, out)
    # Two roundings: the probabilities on their way into the matrix unit, and the output.
    return Inputs(
        args, lambda _: {"out": Observed(out, 2 * BF16, scale=lambda: _term_norms(*args))}
    )


_SKEWED = [(200, 40), (150000, 1), (9, 40)]

CASES = [
    batch_case(kv_insert, "decode", DECODE, 6, padding=2, quick=True),
    batch_case(kv_insert, "fewer slots than queries", FEW, 16, missing_slots=2),
    batch_case(kv_insert, "KV only", FRESH, 0),
    batch_case(kv_insert, "only padding", NOTHING, 4, padding=2),
    batch_case(kv_insert, "past 4 GiB", FEW, 4, past_4_gib=True),
    batch_case(kv_insert, "no norm", FEW, 5, eps=None, layout=V41_LAYOUT),
    batch_case(kv_insert, "empty", NOTHING, 4),
    batch_case(compress, "C4 decode", DECODE, C4, padding=2, quick=True),
    batch_case(compress, "C4 from the start", FRESH, C4),
    batch_case(compress, "C128 decode", DECODE, C128, padding=1, quick=True),
    batch_case(compress, "C128 mixed", MIXED, C128),
    batch_case(compress, "C128, few tokens", FEW, C128),
    batch_case(compress, "index keys", DECODE + FRESH, INDEX_KEYS, padding=1, quick=True),
    batch_case(compress, "past 4 GiB", FEW, C4, past_4_gib=True),
    batch_case(compress, "empty", NOTHING, INDEX_KEYS),
    batch_case(fill_spans, "mixed", DECODE + MIXED, padding=3, quick=True),
    batch_case(fill_spans, "long", [(5, 1500)]),
    batch_case(fill_spans, "replayed window", FEW, replay_start=250),
    batch_case(fill_spans, "draft block", FEW, causal=False),
    batch_case(sparse_mla, "window decode", DECODE, 8, None, padding=1),
    batch_case(sparse_mla, "C4 decode", DECODE, 16, 4, 96, padding=1, quick=True),
    batch_case(sparse_mla, "C4, one token", [(3000, 1)], 16, 4, 512),
    batch_case(sparse_mla, "C4, 64 heads", FEW, 64, 4, 40, quick=True),
    batch_case(sparse_mla, "C4, no picks", FEW, 8, 4, 32, none_valid=True),
    batch_case(sparse_mla, "C128 decode", [(20000, 1), (127, 1)], 24, 128),
    batch_case(sparse_mla, "C128, split by length", _SKEWED, 8, 128, padding=1),
    batch_case(sparse_mla, "draft block", FEW, 8, None, causal=False),
    batch_case(sparse_mla, "window prefill", FRESH, 8, None),
    batch_case(sparse_mla, "C4 mixed", MIXED, 16, 4, 40, padding=2),
    batch_case(sparse_mla, "C4, several prefills under a mask", [(9, 1), *PREFILLS], 8, 4, 40),
    batch_case(sparse_mla, "C4, several prefills far past k", PREFILLS, 8, 4, 8),
    batch_case(sparse_mla, "C4 prefill that reads pages", [(3000, 70), (40, 64)], 8, 4, 16),
    batch_case(sparse_mla, "C128 prefill, 40 heads", [(350, 64)], 40, 128, quick=True),
    batch_case(sparse_mla, "C4, a huge score", [(9, 1), (900, 1)], 16, 4, 96, own_score=_HUGE),
    batch_case(sparse_mla, "C4, a huge score, 64 heads", [(300, 9)], 64, 4, 40, own_score=_HUGE),
    batch_case(sparse_mla, "C4 prefill, a huge score", PREFILLS, 8, 4, 40, own_score=_HUGE),
    batch_case(sparse_mla, "only a very low score", [(9, 1), (0, 1)], 8, None, own_score=-_HUGE),
    batch_case(sparse_mla, "past 4 GiB", MIXED, 8, 4, 40, past_4_gib=True),
    batch_case(sparse_mla, "a row for each token", MIXED, 8, 1, 32, layout=V41_LAYOUT),
    batch_case(sparse_mla, "a row for each pair", DECODE, 16, 2, 64, layout=V41_LAYOUT),
    batch_case(sparse_mla, "empty", NOTHING, 8, 4, 32),
]


def _served_kv_insert(q: torch.Tensor | None, kv: torch.Tensor, *rest: Any) -> Case:
    num_heads, (cache, eps) = 0 if q is None else q.shape[1], rest[-2:]
    name, layout = f"{num_heads} heads", layout_of(cache)
    return batch_case(kv_insert, name, spread(len(kv)), num_heads, eps=eps, layout=layout)


def kind_of(weights: CompressorWeights, cache: PagedCache) -> CompressorKind:
    (ratio, channels), head_dim = weights.ape.shape, len(weights.norm)
    return CompressorKind(ratio, channels > head_dim, cache.format.is_index)


def _served_compress(kv_score: torch.Tensor, weights: CompressorWeights, *rest: Any) -> Case:
    kind = kind_of(weights, rest[-1])
    name = f"C{kind.ratio}, width {kind.head_dim}"
    return batch_case(compress, name, spread(len(kv_score)), kind)


def _served_fill_spans(spans: torch.Tensor, *rest: Any) -> Case:
    causal: bool = rest[-1]
    name = "causal" if causal else "a draft's block"
    return batch_case(fill_spans, name, spread(len(spans)), causal=causal)


def _served_sparse_mla(queries: Queries, keys: Keys, batch: Batch, _: torch.Tensor) -> Case:
    (run,), (num_tokens, num_heads, _dim) = batch.runs, queries.q.shape
    ratio, k = keys.compress_ratio, keys.top_k
    seq_len = min(run.max_seq_len, (ratio or 1) * _MAX_SERVED_ROWS)
    if run.prefills is None:
        phase, requests = "decode", spread(num_tokens, seq_len)
    else:
        phase, requests = "prefill", [(max(seq_len - num_tokens, 0), num_tokens)]

    layout = layout_of(keys.window, keys.compressed and keys.compressed.cache)

    def make(rng: Rng) -> Inputs:
        step = RandomBatch(rng, requests, layout=layout)
        own = Run(0, num_tokens, max(step.seq_lens))
        if run.prefills is not None:
            # With an indexer, the bound on the length chooses the kernel.
            (own,) = step.batch.runs
            own = own._replace(max_seq_len=max(run.max_seq_len if k else 0, own.max_seq_len))
        step.batch = Batch(step.batch.spans, (own,), max(batch.window, step.batch.window))
        # One token takes the kernel's second pass, unless no other would check its first.
        return sparse_mla(step, num_heads, ratio, k, own_score=_HUGE if num_tokens > 1 else 0)

    layer = "window" if ratio is None else f"C{ratio}"
    return Case("sparse_mla", f"{layer} {phase} to {seq_len}", make)


SERVED: Served = {
    "kv_insert": _served_kv_insert,
    "compress": _served_compress,
    "fill_spans": _served_fill_spans,
    "sparse_mla": _served_sparse_mla,
}
