"""Manifold-constrained hyper-connections: how four residual streams meet a sublayer.

One step closes the previous sublayer (post), then prepares the next one (pre, Sinkhorn
and RMSNorm), in two launches: the second needs sums over the whole row from the first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, quant
from dsv4_kernels.device import Target
from dsv4_kernels.norm import unit_rms

STREAMS = tl.constexpr(4)
_ENTRIES = tl.constexpr(16)
# A partial sum: up to 24 projections, and in the last place the row's sum of squares.
_SUMS = tl.constexpr(32)
_FEW_SPLITS, _MOST_SPLITS = 8, 128


class MhcWeights(NamedTuple):
    projection: torch.Tensor
    """float32 [24, 4 * width], or [4, 4 * width] for the head."""
    scale: torch.Tensor
    base: torch.Tensor
    norm: torch.Tensor | None
    """The weight of the RMSNorm that follows, if one does."""
    norm_eps: float
    eps: float
    iterations: int


class Residual(NamedTuple):
    streams: torch.Tensor
    """BF16 [tokens, 4, width]."""
    post: torch.Tensor | None = None
    """float32 [tokens, 4], while a sublayer's output is still to be added: its weight in each."""
    matrix: torch.Tensor | None = None
    """float32 [tokens, 4, 4], along with `post`: how the streams then mix."""


def mhc_post_reference(y: torch.Tensor, residual: Residual) -> torch.Tensor:
    """The streams with a sublayer's output y mixed in."""
    streams, post, matrix = residual
    assert post is not None
    mixed = torch.einsum("tij,tid->tjd", matrix, streams.float())
    return (mixed + post[:, :, None] * y[:, None].float()).to(y.dtype)


def mhc_step_reference(
    y: torch.Tensor | None, residual: Residual, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    """Add y, if any, and give the next sublayer's normalised input. The head leaves no mix."""
    streams = residual.streams if y is None else mhc_post_reference(y, residual)
    logits = unit_rms(streams.flatten(1), weights.norm_eps) @ weights.projection.T
    part = (torch.arange(len(weights.base), device=logits.device) // 4).clamp(max=2)
    logits = logits * weights.scale[part] + weights.base
    pre = logits[:, :4].sigmoid() + weights.eps
    x = torch.einsum("ti,tid->td", pre, streams.float()).to(streams.dtype)
    if weights.norm is not None:
        x = (unit_rms(x, weights.norm_eps) * weights.norm.float()).to(streams.dtype)
    if len(weights.base) == STREAMS.value:
        return x, Residual(streams)
    matrix = logits[:, 8:].unflatten(1, (4, 4)).softmax(2) + weights.eps
    for axis in [1] + [2, 1] * (weights.iterations - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + weights.eps)
    return x, Residual(streams, 2 * logits[:, 4:8].sigmoid(), matrix)


@triton.jit(do_not_specialize=["tokens", "steps"])
def _mix_kernel(
    y_ptr, streams_ptr, post_ptr, matrix_ptr, out_ptr, projection_ptr, sums_ptr,
    tokens, width, steps, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    live = token < tokens
    output = tl.arange(0, _SUMS)[None, :]
    sums = tl.zeros((TOKENS, _SUMS), tl.float32)
    squares = tl.zeros((TOKENS, CHANNELS), tl.float32)
    post, matrix = (), ()
    if y_ptr is not None:
        for i in tl.static_range(STREAMS):
            post += (tl.load(post_ptr + token * STREAMS + i, live, 0.0),)
        for i in tl.static_range(_ENTRIES):
            matrix += (tl.load(matrix_ptr + token * _ENTRIES + i, live, 0.0),)
    first = tl.program_id(0) * steps
    for step in range(first, tl.minimum(first + steps, width // CHANNELS)):
        channel = step * CHANNELS + tl.arange(0, CHANNELS)
        at = token * STREAMS * width + channel[None, :]
        # Every load comes before the first store, which the compiler may not move them past.
        old, weights = (), ()
        for i in tl.static_range(STREAMS):
            old += (tl.load(streams_ptr + at + i * width, live, 0.0),)
            if projection_ptr is not None:
                weight_ptrs = projection_ptr + (output * STREAMS + i) * width + channel[:, None]
                weights += (tl.load(weight_ptrs, output < OUTPUTS, 0.0),)
        if y_ptr is not None:
            y = tl.load(y_ptr + token * width + channel[None, :], live, 0.0).to(tl.float32)
        for j in tl.static_range(STREAMS):
            stream = old[j]
            if y_ptr is not None:
                mixed = post[j] * y
                for i in tl.static_range(STREAMS):
                    mixed += matrix[i * STREAMS + j] * old[i].to(tl.float32)
                # The select stops Triton from doing all this again in the dot's layout.
                stream = tl.where(live, mixed, 0.0).to(tl.bfloat16)
                tl.store(out_ptr + at + j * width, stream, live)
            if projection_ptr is not None:
                # Two BF16 products keep 16 bits of the float32 weight, on any matrix unit.
                high = quant.exact_bf16(weights[j])
                low = quant.exact_bf16(weights[j] - high.to(tl.float32))
                sums = tl.dot(stream, high, tl.dot(stream, low, sums))
                squares += stream.to(tl.float32) * stream.to(tl.float32)
    if projection_ptr is not None:
        sums = tl.where(output == _SUMS - 1, tl.sum(squares, 1)[:, None], sums)
        part = token * tl.num_programs(0) + tl.program_id(0)
        tl.store(sums_ptr + part * _SUMS + output, sums, live)


@triton.jit
def _partials(
    sums_ptrs, live, splits, FIRST: tl.constexpr, COUNT: tl.constexpr, SPLITS: tl.constexpr
):
    """[tokens, splits, COUNT] of the partial sums."""
    split = tl.arange(0, SPLITS)[None, :, None]
    at = split * _SUMS + FIRST + tl.arange(0, COUNT)[None, None, :]
    return tl.load(sums_ptrs[:, None, None] + at, live[:, None, None] & (split < splits), 0.0)


@triton.jit
def _logits(
    sums_ptrs, live, splits, scale_ptr, base_ptr, width, eps,
    PART: tl.constexpr, COUNT: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """[tokens, COUNT] logits of the pre weights, the post weights or the matrix."""
    products = _partials(sums_ptrs, live, splits, PART * STREAMS, COUNT, SPLITS)
    squares = _partials(sums_ptrs, live, splits, _SUMS - 1, 1, SPLITS)
    base = tl.load(base_ptr + PART * STREAMS + tl.arange(0, COUNT))[None, :]
    scale = tl.load(scale_ptr + PART)
    gain = tl.rsqrt(tl.sum(squares, 1) / (STREAMS * width) + eps)
    return tl.sum(products, 1) * gain * scale + base


@triton.jit
def _normalize(matrix, eps, AXIS: tl.constexpr):
    # One instruction, where a division is a dozen, and forty of these run end to end.
    root = tl.rsqrt(tl.sum(matrix, AXIS, keep_dims=True) + eps)
    return matrix * root * root


@triton.jit(do_not_specialize=["tokens", "splits"])
def _gate_kernel(
    streams_ptr, sums_ptr, scale_ptr, base_ptr, norm_ptr, norm_eps, eps, iterations,
    x_ptr, post_ptr, matrix_ptr, tokens, width, splits,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    # Sinkhorn is a long serial chain, so it runs in programs of its own, which start first.
    chains = tl.num_programs(0) - tokens
    stream = tl.arange(0, STREAMS)[None, :]
    if tl.program_id(0) >= chains:
        token = (tl.program_id(0) - chains).to(tl.int64)
        channel = tl.arange(0, BLOCK)
        inside = channel < width
        streams_ptr += token * STREAMS * width
        values = ()
        for i in tl.static_range(STREAMS):
            values += (tl.load(streams_ptr + i * width + channel, inside, 0.0),)
        if norm_ptr is not None:
            norm = tl.load(norm_ptr + channel, inside, 0.0)
        one = token + tl.arange(0, 1)
        pre = _logits(
            sums_ptr + one * splits * _SUMS, one < tokens, splits, scale_ptr, base_ptr,
            width, norm_eps, 0, STREAMS, SPLITS,
        )  # fmt: skip
        pre = tl.sigmoid(pre) + eps
        x = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(STREAMS):
            x += tl.sum(tl.where(stream == i, pre, 0.0)) * values[i].to(tl.float32)
        if norm_ptr is not None:
            x = x.to(tl.bfloat16).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x) / width + norm_eps) * norm.to(tl.float32)
        tl.store(x_ptr + token * width + channel, x, inside)
    elif post_ptr is not None:
        some = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
        live, sums_ptrs = some < tokens, sums_ptr + some * splits * _SUMS
        post = _logits(sums_ptrs, live, splits, scale_ptr, base_ptr, width, norm_eps, 1, 4, SPLITS)
        flat = _logits(sums_ptrs, live, splits, scale_ptr, base_ptr, width, norm_eps, 2, 16, SPLITS)
        matrix = tl.reshape(flat, (TOKENS, STREAMS, STREAMS))
        matrix = tl.exp(matrix - tl.max(matrix, 2, keep_dims=True))
        matrix = _normalize(_normalize(matrix, 0.0, 2) + eps, eps, 1)
        for _ in range(iterations - 1):
            matrix = _normalize(_normalize(matrix, eps, 2), eps, 1)
        tl.store(post_ptr + some[:, None] * STREAMS + stream, 2 * tl.sigmoid(post), live[:, None])
        entry = some[:, None] * _ENTRIES + tl.arange(0, _ENTRIES)[None, :]
        tl.store(matrix_ptr + entry, tl.reshape(matrix, flat.shape), live[:, None])


def _mix(
    y: torch.Tensor | None, residual: Residual, projection: torch.Tensor | None, target: Target
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new streams, and their partial sums [tokens, splits, 32]."""
    streams, post, matrix = residual
    checks.shaped("streams", streams, torch.bfloat16, None, STREAMS.value, None)
    checks.dense(y=y, streams=streams, post=post, matrix=matrix, projection=projection)
    tokens, _, width = streams.shape
    if width % 128:
        raise ValueError(f"the width must be a multiple of 128, not {width}")
    tile = target.tile("mhc", tokens)
    blocks, chunks = triton.cdiv(tokens, tile["TOKENS"]), width // tile["CHANNELS"]
    wanted = min(_MOST_SPLITS, triton.cdiv(4 * target.compute_units, max(blocks, 1)))
    steps = triton.cdiv(chunks, wanted)
    splits = triton.cdiv(chunks, steps)
    out = streams if y is None else torch.empty_like(streams)
    sums = streams.new_empty(tokens, splits, _SUMS.value, dtype=torch.float32)
    _mix_kernel[splits, blocks](
        y, *residual, out, projection, sums, tokens, width, steps,
        0 if projection is None else len(projection), **tile,
    )  # fmt: skip
    return out, sums


def mhc_post(y: torch.Tensor, residual: Residual, *, target: Target) -> torch.Tensor:
    return _mix(y, residual, None, target)[0]


def mhc_step(
    y: torch.Tensor | None, residual: Residual, weights: MhcWeights, *, target: Target
) -> tuple[torch.Tensor, Residual]:
    streams, sums = _mix(y, residual, weights.projection, target)
    tokens, _, width = streams.shape
    x = streams.new_empty(tokens, width)
    post = matrix = None
    if len(weights.base) > STREAMS.value:
        post, matrix = sums.new_empty(tokens, 4), sums.new_empty(tokens, 4, 4)
    most, together = (_FEW_SPLITS, 16) if sums.shape[1] <= _FEW_SPLITS else (_MOST_SPLITS, 1)
    chains = 0 if post is None else triton.cdiv(tokens, together)
    _gate_kernel[(chains + tokens,)](
        streams, sums, *weights[1:], x, post, matrix, tokens, width, sums.shape[1],
        triton.next_power_of_2(width), most, together, num_warps=8,
    )  # fmt: skip
    return x, Residual(streams, post, matrix)
