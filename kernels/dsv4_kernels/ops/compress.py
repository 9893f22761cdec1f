"""Pool every 4 or 128 tokens into one cached row: a KV row, or an index key.

Each token brings a value and a score for each channel. The row is the values' sum, weighted by a
softmax of the scores over the tokens. Tokens wait in a state cache until their row is complete.

With overlap, a row pools its own tokens and those of the row before. A token then brings two sets
of channels: the first serves it as one of the older tokens, and the second as one of the newer.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, rope
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.kv_cache import PagedCache, Pages
from dsv4_kernels.ops.rms_norm import unit_rms
from dsv4_kernels.tl_dims import SPAN_END, SPAN_OFFSET, SPAN_REQUEST, SPAN_SIZE

_REFERENCE_VALUES = 1 << 24
"""The reference works on this many at a time."""

# Timed on an H100 with 64 and 8,192 tokens.
_BLOCK_T, _BLOCK_D, _PROGRAMS_PER_CU = 16, 32, 2


class CompressorWeights(NamedTuple):
    ape: torch.Tensor
    """float32 [compress ratio, state dim]: a bias on the scores, by a token's place in its row."""
    norm: torch.Tensor
    """[head dim]."""
    eps: float


def compress_reference(
    kv_score: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    state: PagedCache,
    cache: PagedCache,
) -> None:
    """Save float32 [tokens, values then scores] to `state`, and cache each completed row."""
    count = min(len(kv_score), len(spans), len(state.slot_mapping))
    ratio, head_dim = len(weights.ape), len(weights.norm)
    num_sets = weights.ape.shape[1] // head_dim
    request, end = spans[:count, dims.SPAN_REQUEST], spans[:count, dims.SPAN_END].long()
    values, scores = kv_score[:count].chunk(2, 1)
    saved = torch.cat((values, scores + weights.ape[(end - 1) % ratio]), 1)
    kv_cache.scatter_rows(state.data, torch.where(end > 0, state.slot_mapping[:count], -1), saved)

    slots = cache.slot_mapping[:count]
    slots = torch.where((end > 0) & (end % ratio == 0) & (slots >= 0), slots // ratio, -1)
    tokens = torch.arange(count, device=end.device)
    if tokens.is_cpu:  # No device to wait for, so skip the tokens that complete nothing.
        tokens = tokens[slots >= 0]
    pooled = torch.arange(num_sets * ratio, device=end.device)
    for chunk in tokens.split(_REFERENCE_VALUES // (len(pooled) * saved.shape[1])):
        position = end[chunk, None] - len(pooled) + pooled
        source = state.slots_of(request[chunk, None], position)
        rows = state.data[source // state.page_size, source % state.page_size]
        rows = rows.unflatten(2, (2, num_sets, head_dim)).transpose(2, 3)
        values, scores = rows[:, pooled, pooled // ratio].unbind(2)
        absent = position[..., None] < 0
        p = scores.masked_fill(absent, -torch.inf).softmax(1)
        row = unit_rms((p * values.masked_fill(absent, 0)).sum(1), weights.eps) * weights.norm
        row = rope.rotate(row, (end[chunk] - ratio).clamp(min=0), cos_sin_cache)
        kv_cache.write_rows(cache, slots[chunk], row)


class _Inputs(NamedTuple):
    """This step's tokens, and the shape of what they are pooled into."""

    x_ptr: torch.Tensor
    """[tokens, 2 * NUM_SETS * DIM]: values, then scores."""
    x_stride: int
    ape_ptr: torch.Tensor
    RATIO: tl.constexpr
    DIM: tl.constexpr
    NUM_SETS: tl.constexpr
    """2 with overlap, and otherwise 1."""


class CompressJob(NamedTuple):
    inputs: _Inputs
    state: Pages
    cache: Pages
    pooled_ptr: torch.Tensor | None
    """[tokens, DIM], if `_pool_kernel` has filled it."""
    norm_ptr: torch.Tensor
    eps: float
    INDEX_KEYS: tl.constexpr
    FP8_CASTS: tl.constexpr
    BLOCK_T: tl.constexpr


class _Span(NamedTuple):
    """One token's row of `Batch.spans`."""

    request: tl.tensor
    offset: tl.tensor
    end: tl.tensor


@triton.jit
def _pool(inputs, x_ptr, state, table, span, channel, BLOCK_T: tl.constexpr):
    """Some channels [1, n] of the row that one token completes, by an online softmax.

    `x_ptr` points at that token's own row of x.
    """
    RATIO: tl.constexpr = inputs.RATIO
    NUM_SETS: tl.constexpr = inputs.NUM_SETS
    STATE_DIM: tl.constexpr = NUM_SETS * inputs.DIM
    state_table_ptr, state_table_stride = table
    state_table_ptr += span.request.to(tl.int64) * state_table_stride
    m_i = tl.full(channel.shape, -1e30, tl.float32)
    l_i = tl.zeros(channel.shape, tl.float32)
    acc = tl.zeros(channel.shape, tl.float32)
    for block_start in range(0, NUM_SETS * RATIO, BLOCK_T):
        i = block_start + tl.arange(0, BLOCK_T)[:, None]
        age = NUM_SETS * RATIO - 1 - i
        position = span.end - 1 - age
        column = i // RATIO * inputs.DIM + channel
        # This step's tokens come from the input: other programs are still saving them.
        is_new = age <= span.offset
        saved_ptrs = kv_cache.page_of(state, state_table_ptr, tl.maximum(position, 0))
        saved_ptrs += position % state.PAGE_SIZE * 2 * STATE_DIM
        # Masks would split the loads on AMD GPUs, so a row's absent tokens read this one's input.
        is_present = position >= 0
        new_ptrs = x_ptr - tl.where(is_new, age, 0).to(tl.int64) * inputs.x_stride
        # Triton 3.8 for AMD cannot select among pointers when only one storage is over 2 GiB.
        addresses = tl.where(is_new | ~is_present, new_ptrs.to(tl.int64), saved_ptrs.to(tl.int64))
        ptrs = tl.multiple_of(addresses.to(tl.pointer_type(tl.float32)), (16, 16)) + column
        ape = tl.load(inputs.ape_ptr + i % RATIO * STATE_DIM + column, is_new, 0.0)
        score, value = tl.load(ptrs + STATE_DIM), tl.load(ptrs)
        # Without this barrier, ptxas starts the loads above in more batches. C4 then takes 8 us on
        # an H100, against 5.5.
        tl.debug_barrier()
        score = tl.where(is_present, score + ape, -float("inf"))
        value = tl.where(is_present, value, 0.0)
        m_new = tl.maximum(m_i, tl.max(score, 0, keep_dims=True))
        alpha, p = tl.exp(m_i - m_new), tl.exp(score - m_new)
        l_i = l_i * alpha + tl.sum(p, 0, keep_dims=True)
        acc = acc * alpha + tl.sum(p * value, 0, keep_dims=True)
        m_i = m_new
    return acc / l_i


@triton.jit
def _load_span(spans_ptr, token):
    span_ptr = spans_ptr + token * SPAN_SIZE
    return _Span(
        request=tl.load(span_ptr + SPAN_REQUEST),
        offset=tl.load(span_ptr + SPAN_OFFSET),
        end=tl.load(span_ptr + SPAN_END),
    )


@triton.jit(
    do_not_specialize=["state_table_stride", "num_tokens", "tokens_per_program"],
    do_not_specialize_on_alignment=["state_table_ptr", "slot_mapping_ptr"],
)
def _pool_kernel(
    inputs,
    spans_ptr,
    state,
    state_table_ptr,
    state_table_stride,
    slot_mapping_ptr,
    pooled_ptr,
    num_tokens,
    tokens_per_program,
    BLOCK_D: tl.constexpr,
):
    """Fill the rows of pooled [tokens, DIM] whose tokens complete a row of the cache.

    Grid: (blocks of channels, groups of at most RATIO tokens). A program finds such tokens in
    its group, and pools its channels of each in one pass.
    """
    RATIO: tl.constexpr = inputs.RATIO
    POOLED_TOKENS: tl.constexpr = inputs.NUM_SETS * RATIO
    channel = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    first = tl.program_id(1) * tokens_per_program
    tokens = first + tl.arange(0, RATIO)
    mask = tokens < tl.minimum(first + tokens_per_program, num_tokens)
    ends = tl.load(spans_ptr + tokens * SPAN_SIZE + SPAN_END, mask, 0)
    slots = tl.load(slot_mapping_ptr + tokens, mask, -1)
    waiting = tl.where((ends > 0) & (ends % RATIO == 0) & (slots >= 0), tokens, -1)
    token = tl.max(waiting)
    while token >= 0:
        x_ptr = inputs.x_ptr + token.to(tl.int64) * inputs.x_stride
        span = _load_span(spans_ptr, token)
        table = state_table_ptr, state_table_stride
        row = _pool(inputs, x_ptr, state, table, span, channel, POOLED_TOKENS)
        tl.store(pooled_ptr + token.to(tl.int64) * inputs.DIM + channel, row)
        token = tl.max(tl.where(waiting < token, waiting, -1))


@triton.jit
def compress_token(job, token, spans_ptr, cos_sin_ptr, tables):
    """Save one token's state. `tables` has the values of `step_tables`.

    If the token completes a row, pool that row, unless `_pool_kernel` has, and then normalise,
    rotate, quantize and store it.
    """
    state_table_ptr, state_table_stride, state_slot_mapping_ptr, slot_mapping_ptr = tables
    RATIO: tl.constexpr = job.inputs.RATIO
    DIM: tl.constexpr = job.inputs.DIM
    STATE_DIM: tl.constexpr = job.inputs.NUM_SETS * DIM
    token = token.to(tl.int64)
    span = _load_span(spans_ptr, token)
    state_slot = tl.load(state_slot_mapping_ptr + token)
    slot = tl.load(slot_mapping_ptr + token)
    x_ptr = job.inputs.x_ptr + token * job.inputs.x_stride

    offs = tl.arange(0, STATE_DIM)
    values, scores = tl.load(x_ptr + offs), tl.load(x_ptr + STATE_DIM + offs)
    scores += tl.load(job.inputs.ape_ptr + tl.maximum(span.end - 1, 0) % RATIO * STATE_DIM + offs)
    out_ptr = job.state.ptr + state_slot // job.state.PAGE_SIZE * job.state.stride
    out_ptr += state_slot % job.state.PAGE_SIZE * 2 * STATE_DIM
    is_saved = (span.end > 0) & (state_slot >= 0)
    tl.store(out_ptr + offs, values, is_saved)
    tl.store(out_ptr + STATE_DIM + offs, scores, is_saved)

    if (span.end > 0) & (span.end % RATIO == 0) & (slot >= 0):
        channel = tl.arange(0, DIM)[None, :]
        norm = tl.load(job.norm_ptr + channel)
        if job.pooled_ptr is None:
            table = state_table_ptr, state_table_stride
            row = _pool(job.inputs, x_ptr, job.state, table, span, channel, job.BLOCK_T)
        else:
            row = tl.load(job.pooled_ptr + token * DIM + channel)
        # The norm's factor comes last, so that the rotation's loads need not wait for its sum.
        rotated = rope.rotate_tile(row * norm.to(tl.float32), cos_sin_ptr, span.end - RATIO)
        row = rotated * tl.rsqrt(tl.sum(row * row) / DIM + job.eps)
        if job.INDEX_KEYS:
            kv_cache.store_index_key(job.cache, slot // RATIO, row, job.FP8_CASTS)
        else:
            kv_cache.store_kv_row(job.cache, slot // RATIO, row, job.FP8_CASTS)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["table_ptr", "state_slots_ptr", "slots_ptr"],
)
def _compress_kernel(
    job, spans_ptr, cos_sin_ptr, table_ptr, table_stride, state_slots_ptr, slots_ptr
):
    """Grid: (tokens,)."""
    tables = table_ptr, table_stride, state_slots_ptr, slots_ptr
    compress_token(job, tl.program_id(0), spans_ptr, cos_sin_ptr, tables)


def step_tables(state: PagedCache, cache: PagedCache, prefix: str = "") -> dict[str, Any]:
    """These change with the step, so a kernel takes them apart from the job, unspecialised."""
    return {
        f"{prefix}table_ptr": state.block_table,
        f"{prefix}table_stride": state.block_table.stride(0),
        f"{prefix}state_slots_ptr": state.slot_mapping,
        f"{prefix}slots_ptr": cache.slot_mapping,
    }


def compress_job(
    gpu: Gpu,
    kv_score: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    state: PagedCache,
    cache: PagedCache,
) -> tuple[CompressJob, int]:
    """With its number of programs. For more than a few tokens, this launches C128's pooling."""
    (ratio, channels), head_dim = weights.ape.shape, len(weights.norm)
    checks.shaped("kv_score", kv_score, torch.float32, None, 2 * channels)
    checks.shaped("the state", state.data, torch.float32, None, None, 2 * channels)
    checks.contiguous_rows(kv_score=kv_score)
    checks.contiguous(ape=weights.ape, norm=weights.norm, spans=spans)
    state.check_layout()
    cache.check_layout()
    if any((rows.stride(0) | rows.storage_offset()) % 4 for rows in (kv_score, state.data)):
        raise ValueError("the rows of kv_score and of the state must start on 16 bytes")
    num_tokens = min(len(kv_score), len(spans), len(state.slot_mapping))
    inputs = _Inputs(
        x_ptr=kv_score,
        x_stride=kv_score.stride(0),
        ape_ptr=weights.ape,
        RATIO=constant(ratio),
        DIM=constant(head_dim),
        NUM_SETS=constant(channels // head_dim),
    )
    pooled, pooled_tokens = None, ratio * channels // head_dim
    if pooled_tokens > _BLOCK_T and num_tokens > gpu.tiles.thresholds.max_tokens_unpooled:
        pooled = kv_score.new_empty(num_tokens, head_dim)
        groups = dims.cdiv(_PROGRAMS_PER_CU * gpu.compute_units, head_dim // _BLOCK_D)
        tokens_per_program = min(ratio, dims.cdiv(num_tokens, groups))
        _pool_kernel[head_dim // _BLOCK_D, dims.cdiv(num_tokens, tokens_per_program)](
            inputs=inputs,
            spans_ptr=spans,
            state=state.pages,
            state_table_ptr=state.block_table,
            state_table_stride=state.block_table.stride(0),
            slot_mapping_ptr=cache.slot_mapping,
            pooled_ptr=pooled,
            num_tokens=num_tokens,
            tokens_per_program=tokens_per_program,
            BLOCK_D=_BLOCK_D,
            num_warps=4,
        )
    job = CompressJob(
        inputs=inputs,
        state=state.pages,
        cache=cache.pages,
        pooled_ptr=pooled,
        norm_ptr=weights.norm,
        eps=weights.eps,
        INDEX_KEYS=constant(cache.format.is_index),
        FP8_CASTS=constant(gpu.fp8_casts),
        BLOCK_T=constant(min(_BLOCK_T, pooled_tokens)),
    )
    return job, num_tokens


def compress_triton(
    gpu: Gpu,
    kv_score: torch.Tensor,
    weights: CompressorWeights,
    spans: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    state: PagedCache,
    cache: PagedCache,
) -> None:
    """float32 kv_score [tokens, 2 * state dim], whose rows may be strided."""
    checks.contiguous(cos_sin_cache=cos_sin_cache)
    job, programs = compress_job(gpu, kv_score, weights, spans, state, cache)
    num_warps = gpu.tiles.thresholds.writer_warps(len(kv_score)) if job.INDEX_KEYS else 4
    _compress_kernel[(programs,)](
        job, spans, cos_sin_cache, **step_tables(state, cache), num_warps=num_warps
    )
