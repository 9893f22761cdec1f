"""Calls of the ops that write or read the caches."""

import torch

from dsv4_kernels import quant
from dsv4_kernels.batch import END, Batch
from dsv4_kernels.cache_layout import HEAD, INDEX_HEAD
from dsv4_kernels.cases.case import BF16, EXACT, FLOAT32, FP8, FP8_SUMS, Call, Draw, Observed
from dsv4_kernels.cases.scene import Scene, observe_rows
from dsv4_kernels.compressor import CompressorWeights
from dsv4_kernels.index_query import IndexQuery, index_query_reference
from dsv4_kernels.rope import ROTARY
from dsv4_kernels.sparse_mla.reference import Keys, Queries, terms

EPS = 1e-6
# A float32 last bit moves a BF16 rounding once in 2**15 values, and FP8 sees few of those.
_FLIPS = 1e-3


def fill_spans(scene: Scene, floor: int = 0) -> Call:
    starts, lengths, slots, floors, *rest = scene.span_inputs
    spans = torch.full_like(scene.batch.spans, 7)
    slots[2::5] = -1
    args = (spans, starts, lengths, slots, floors + floor, *rest)
    return Call(args, lambda _: {"spans": Observed(spans, EXACT)})


def kv_insert(scene: Scene, heads: int, missing_slots: int = 0) -> Call:
    draw, tokens = scene.draw, scene.tokens
    q = draw.spaced(draw.normal(tokens, heads, HEAD.value), scene.far) if heads else None
    kv = draw.heavy(tokens, HEAD.value)
    # An all-zero group; a peak of exactly 448; the next BF16 above it.
    kv[:1, :64], kv[:1, 64], kv[:1, 128] = 0, 448, -450
    cache = scene.window(filled=False)
    cache = cache._replace(slots=cache.slots[: tokens - missing_slots])

    def observe(_: None) -> dict[str, Observed]:
        rows = observe_rows(cache, cache.slots, flips=0)
        return rows if q is None else rows | {"q": Observed(q, BF16)}

    return Call((q, draw.spaced(kv), scene.positions, scene.angles, cache, EPS), observe)


def compress(scene: Scene, ratio: int, width: int) -> Call:
    draw, half = scene.draw, width * (2 if ratio == 4 else 1)
    weights = CompressorWeights(draw.floats(ratio, half), draw.normal(width), EPS)
    projected = draw.spaced(draw.floats(scene.tokens, 2 * half) * 2, scene.far)
    state, cache = scene.state(ratio, 2 * half), scene.compressed(ratio, width, filled=False)

    def observe(_: None) -> dict[str, Observed]:
        complete = scene.real & ((scene.positions + 1) % ratio == 0)
        saved = {"state": Observed(state.data.view(torch.int32).contiguous(), EXACT)}
        return saved | observe_rows(cache, cache.slots[complete] // ratio, _FLIPS)

    return Call((projected, weights, scene.batch.spans, scene.angles, state, cache), observe)


def index_query(scene: Scene, heads: int) -> Call:
    q = scene.draw.heavy(scene.tokens, heads, INDEX_HEAD.value)
    weights = scene.draw.normal(scene.tokens, heads)

    def observe(query: IndexQuery) -> dict[str, Observed]:
        return {
            "codes": Observed(query.codes, EXACT, _FLIPS),
            "negative zeros": Observed((query.codes == 0x80).sum(), EXACT),
            "weighted q": Observed(quant.decode_fp8(query.codes) * query.weights[..., None], FP8),
            "weights": Observed(query.weights, FLOAT32),
        }

    return Call((q, weights, scene.positions, scene.angles), observe)


def index_logits(scene: Scene, heads: int, limit: int = 0, shared: bool | None = None) -> Call:
    """`limit` is the width that a graph would ask for, if that is more than the batch needs."""
    query = index_query_reference(*index_query(scene, heads).args)
    keys, spans = scene.compressed(4, INDEX_HEAD.value), scene.batch.spans
    width = max(scene.lengths) // 4

    def observe(logits: torch.Tensor) -> dict[str, Observed]:
        seen = torch.arange(width, device=spans.device) < spans[:, END.value, None] // 4
        return {"logits": Observed(torch.where(seen, logits[:, :width], 0), FP8_SUMS)}

    if shared is None:
        shared = scene.tokens > 0 and scene.batch.runs[0].request is not None
    return Call((query, keys, spans, max(width, limit), shared), observe)


def top_k(draw: Draw, seen: list[int], k: int, kind: str = "normal") -> Call:
    logits = draw.floats(len(seen), max(seen, default=0) // 16 * 16 + 32)
    if kind == "equal":
        logits = logits * 0  # Zeros of both signs.
    elif kind == "near ties":
        logits = 1 + (logits * 2).round() * 2**-23
    elif kind == "not finite":
        for start, value in enumerate((torch.nan, -torch.inf, -torch.nan)):
            logits[:, start::4] = value
        logits[:, 3::400] = torch.inf
    elif kind == "all NaN":
        logits[:, 7:] = torch.nan
    elif kind == "negative":
        logits -= 9
    elif kind == "periodic":
        logits[:, torch.arange(logits.shape[1]) % 4096 < k // 2] += 10
    spans = draw.tensor([(0, 0, 4 * count + 3, 0) for count in seen]).view(-1, 4)
    for row, count in zip(logits, seen, strict=True):
        row[count:] = torch.inf
    out = draw.integers(-9, 0, len(seen), k)

    def observe(_: None) -> dict[str, Observed]:
        return {"picks": Observed(out.sort().values, EXACT), "padding": Observed(out < 0, EXACT)}

    return Call((logits, spans, out), observe)


def _picks(scene: Scene, k: int) -> torch.Tensor:
    seen = scene.batch.spans[:, END.value, None] // 4
    width = max(k, max(scene.lengths) // 4)
    scores = scene.draw.floats(scene.tokens, width)
    scores.masked_fill_(torch.arange(width, device=seen.device) >= seen, -torch.inf)
    picks = scores.topk(k).indices.sort().values
    return torch.where(picks < seen, picks, -1).int()


def _spread(queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor) -> torch.Tensor:
    """The root of the sum of each output's squared terms.

    A row's root mean square is this on average, but far less where two outliers cancel.
    """
    # Squares of small shares underflow in float32.
    squares = torch.zeros_like(out, dtype=torch.float64)
    for some, shares, values in terms(queries, keys, batch):
        squares[some] = shares.double().square() @ values.double().square()
    # The rotation mixes neighbours.
    pairs = squares[..., -ROTARY.value :].unflatten(-1, (-1, 2))
    pairs.copy_(pairs.amax(-1, keepdim=True))
    return squares.sqrt_().float()


def sparse_mla(scene: Scene, heads: int, ratio: int, k: int = 0, no_picks: bool = False) -> Call:
    draw = scene.draw
    q = draw.spaced(draw.normal(scene.tokens, heads, HEAD.value), scene.far)
    sinks = draw.floats(heads) * 3 + 3
    sinks[0] = -torch.inf
    picks = _picks(scene, k) if k else None
    if picks is not None and no_picks:
        picks.fill_(-1)
    keys = Keys(scene.window(), scene.compressed(ratio) if ratio > 1 else None, ratio, picks)
    out = draw.spaced(torch.full_like(q, torch.nan), scene.far)
    args = (Queries(q, sinks, scene.positions, scene.angles), keys, scene.batch, out)
    # Two roundings: the softmax's shares on their way into the matrix unit, and the output.
    return Call(args, lambda _: {"out": Observed(out, 2 * BF16, scale=lambda: _spread(*args))})
