"""Calls of the ops that need no cache."""

from typing import NamedTuple

import torch

from dsv4_kernels import quant
from dsv4_kernels.batched_experts import Inbox
from dsv4_kernels.cases.attention import EPS
from dsv4_kernels.cases.case import BF16, EXACT, FLOAT32, Call, Draw, Observed
from dsv4_kernels.experts import Experts
from dsv4_kernels.linear import Weight
from dsv4_kernels.mhc import MhcWeights, Residual
from dsv4_kernels.routing import Gate

LIMIT = 10.0
PICKS = 6


class Picks(NamedTuple):
    """The form of the ids that name a token's experts."""

    each: int = PICKS
    dtype: torch.dtype = torch.int32


_USUAL = Picks()


def weight(draw: Draw, kind: str, *shape: int) -> Weight:
    """A "bf16", "fp8" or "fp4" weight that keeps activations near 1. Every finite code occurs."""
    *experts, outputs, inputs = shape
    if kind == "bf16":
        return Weight(draw.normal(*shape) * inputs**-0.5)
    shift = inputs.bit_length() // 2
    if kind == "fp4":
        packed = draw.integers(0, 256, *experts, outputs, inputs // 2, dtype=torch.uint8)
        groups = (*experts, outputs, inputs // quant.FP4_BLOCK)
        exponents = draw.integers(123 - shift, 127 - shift, *groups, dtype=torch.uint8)
        return Weight(packed, exponents, quant.fp4_peaks(packed, exponents))
    codes = draw.integers(0, 256, *shape, dtype=torch.uint8)
    codes.masked_fill_(codes & 0x7F == 0x7F, 0x80)
    blocks = (*experts, outputs // quant.FP8_BLOCK, inputs // quant.FP8_BLOCK)
    exponents = draw.integers(119 - shift, 122 - shift, *blocks, dtype=torch.uint8)
    return Weight(codes, quant.powers_of_two(exponents))


def _result(tolerance: float, *args: object) -> Call:
    return Call(args, lambda y: {"result": Observed(y, tolerance)})


def rms_norm(draw: Draw, tokens: int, *widths: int, far: bool = False) -> Call:
    x = draw.spaced(draw.heavy(tokens, sum(widths)), far)
    return Call(
        (x, tuple(draw.normal(width) for width in widths), EPS),
        lambda parts: {f"part {i}": Observed(part, BF16) for i, part in enumerate(parts)},
    )


def linear(
    draw: Draw,
    kind: str,
    tokens: int,
    outputs: int,
    inputs: int,
    groups: int = 1,
    gated: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    far: bool = False,
) -> Call:
    # Gated rows reach several times the clamp.
    x = draw.spaced(draw.normal(tokens, groups * inputs) * (16 if gated else 1), far)
    # Long batches round the gate and the up projection to BF16 before multiplying them.
    tolerance = FLOAT32 if dtype == torch.float32 else 2 * BF16 if gated else BF16
    matrix = weight(draw, kind, outputs, inputs)
    return _result(tolerance, x, matrix, groups, LIMIT if gated else None, dtype)


def _residual(draw: Draw, tokens: int, width: int) -> tuple[torch.Tensor, Residual]:
    post, matrix = draw.floats(tokens, 4).sigmoid(), draw.floats(tokens, 4, 4).sigmoid()
    return draw.normal(tokens, width), Residual(draw.normal(tokens, 4, width) * 3, post, matrix)


def _on_grid(x: torch.Tensor | None, steps: int) -> torch.Tensor:
    assert x is not None
    return x.mul(steps).round() / steps


def mhc_post(draw: Draw, tokens: int, width: int) -> Call:
    return _result(BF16, *_residual(draw, tokens, width))


def mhc_step(
    draw: Draw,
    tokens: int,
    width: int,
    first: bool = False,
    head: bool = False,
    norm: bool = True,
    iterations: int = 20,
) -> Call:
    y, residual = _residual(draw, tokens, width)
    # On a coarse grid the mixing is exact, so both sides project the very same streams.
    y, residual = _on_grid(y, 8), Residual(*map(_on_grid, residual, (8, 64, 64)))
    outputs = 4 if head else 24
    weights = MhcWeights(
        draw.floats(outputs, 4 * width) / (2 * width**0.5), draw.floats(1 if head else 3) / 4 + 1,
        draw.floats(outputs), draw.normal(width) if norm else None, EPS, EPS, iterations,
    )  # fmt: skip

    def observe(result: tuple[torch.Tensor, Residual]) -> dict[str, Observed]:
        x, (streams, post, matrix) = result
        # x is rounded before its norm and again after it.
        observed = {"x": Observed(x, 2 * BF16), "streams": Observed(streams, EXACT)}
        if post is not None and matrix is not None:
            observed["mix"] = Observed(torch.cat((post, matrix.flatten(1)), 1), FLOAT32)
        return observed

    args = (None, Residual(residual.streams)) if first else (y, residual)
    return Call((*args, weights), observe)


def route(draw: Draw, tokens: int, experts: int, kind: str = "bias") -> Call:
    logits = draw.floats(tokens, experts) * 4 - 4
    gate, token_ids, padding = Gate(PICKS, 1.5, True), None, None
    if kind == "hash":
        gate = gate._replace(table=draw.integers(0, experts, 50, PICKS))
        token_ids = draw.integers(-2, 53, tokens)
    elif kind == "ties":
        logits, gate = logits.round(), gate._replace(normalize=False)
        logits[::2, ::3], logits[:1] = torch.nan, torch.nan
        padding = draw.floats(tokens) > 0.5
    else:
        gate = gate._replace(bias=draw.floats(experts))
    return Call(
        (logits, gate, token_ids, padding, torch.int64 if kind == "ties" else torch.int32),
        lambda got: {"weights": Observed(got[0], FLOAT32), "ids": Observed(got[1], EXACT)},
    )


def bank(draw: Draw, kind: str, size: int, width: int, inner: int, first: int = 0) -> Experts:
    gate_up = weight(draw, kind, size, 2 * inner, width)
    return Experts(gate_up, weight(draw, kind, size, width, inner), LIMIT, first)


def _ids(draw: Draw, tokens: int, size: int, first: int, picks: Picks) -> torch.Tensor:
    """Distinct experts for each token. On a later rank, some are foreign or -1."""
    among = size + 2 * first
    scores = draw.floats(tokens, among)
    # The first tokens cover every expert that they can, which fixes the weights read.
    covering = torch.arange(min(among, tokens * picks.each), device=draw.device)
    scores[covering // picks.each, draw.shuffled(among)[covering]] = torch.inf
    ids = scores.topk(min(picks.each, among)).indices.to(picks.dtype)
    return ids - 1 if first else ids


def experts(
    draw: Draw,
    kind: str,
    tokens: int,
    size: int,
    width: int,
    inner: int,
    first: int = 0,
    gain: float = 1,
    far: bool = False,
    picks: Picks = _USUAL,
    ranks: int = 1,
) -> Call:
    ids = _ids(draw, tokens, size, first, picks)
    here = (ids >= first) & (ids < first + size)
    x = draw.normal(tokens, width) * gain
    x[~here.any(1)] = torch.nan
    return Call(
        (
            draw.spaced(x, far),
            ids,
            bank(draw, kind, size, width, inner, first)._replace(ranks=ranks),
        ),
        lambda answers: {"answers": Observed(answers[here], BF16)},
    )


def batched_experts(
    draw: Draw,
    kind: str,
    counts: list[int],
    capacity: int,
    width: int,
    inner: int,
    dispatch: tuple[torch.dtype, float] | None = None,
    gain: float = 1,
    typical: int | None = None,
) -> Call:
    """`dispatch` is the FP8 type of the arriving rows, and the value that their peaks map to."""
    rows, scales = draw.normal(sum(counts), width) * gain, None
    received = draw.tensor(counts)
    arrived = torch.arange(capacity, device=draw.device) < received[:, None]
    if dispatch is not None:
        groups = rows.float().unflatten(1, (-1, quant.FP8_BLOCK))
        steps = groups.abs().amax(2) / dispatch[1]
        rows = (groups / steps[..., None]).flatten(1).to(dispatch[0])
        # DeepEP transposes the scales in memory.
        scales = steps.new_full((len(counts), steps.shape[1], capacity), torch.nan).mT
        scales[arrived] = steps
    x = rows.new_empty(len(counts), capacity, width)
    x.view(torch.uint8).fill_(0xFF)[arrived] = rows.view(torch.uint8)
    out = torch.zeros(x.shape, dtype=torch.bfloat16, device=draw.device)
    most = max(capacity * PICKS, sum(counts))
    inbox = Inbox(x, scales, received, most, typical or -(-sum(counts) // len(counts)))
    return Call(
        (inbox, bank(draw, kind, len(counts), width, inner), out),
        lambda _: {"answers": Observed(out[arrived], BF16)},
    )


def combine(
    draw: Draw,
    tokens: int,
    width: int,
    first: int = 0,
    shared: bool = True,
    picks: Picks = _USUAL,
    size: int = 8,
) -> Call:
    ids = _ids(draw, tokens, size, first, picks)
    answers = draw.normal(*ids.shape, width)
    answers[(ids < first) | (ids >= first + size)] = torch.nan
    extra = draw.normal(tokens, width) if shared else None
    rank = bank(draw, "bf16", size, 128, 128, first)
    return _result(BF16, answers, draw.floats(*ids.shape), ids, rank, extra)
