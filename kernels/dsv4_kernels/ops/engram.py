"""Engram: look a token's latest n-grams up in a table, and gate the result into the residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.tl_dims import HC_MULT, SPAN_END, SPAN_OFFSET, SPAN_REQUEST, SPAN_SIZE

SCALE_GROUP = 32
"""The channels of a table's row that share one scale."""
MIN_SCORE = constant(1e-6)
_BLOCK_H = 8  # Untuned.


class History(NamedTuple):
    """The tokens of a step, and those before it."""

    token_ids: torch.Tensor
    spans: torch.Tensor
    """There may be fewer than tokens."""
    lookback: torch.Tensor
    """int32 [requests, longest n-gram - 1]: the ids before each one's first token, newest first."""


class Hashing(NamedTuple):
    classes: torch.Tensor
    """int32 [vocabulary]. Tokens whose normalised text is the same have one class."""
    pad_class: int
    """It stands for whatever lies before a request's start."""
    multipliers: torch.Tensor
    """int64 [longest n-gram], for the newest token first."""
    heads: torch.Tensor
    """int64 [heads, 3]: the tokens that a head hashes, its rows (a prime), and its first row."""


class Table(NamedTuple):
    """It may lie in host memory that the GPU can read."""

    codes: torch.Tensor
    """uint8 [rows, width]: OCP FP8."""
    scales: torch.Tensor
    """uint8 [rows, width / 32]: UE8M0."""


def engram_lookup_reference(history: History, hashing: Hashing, table: Table) -> torch.Tensor:
    """BF16 [tokens, heads * width]. A token with no span reads as one with no history."""
    token_ids, lookback = history.token_ids, history.lookback
    spans = torch.nn.functional.pad(history.spans, (0, 0, 0, len(token_ids) - len(history.spans)))
    token = torch.arange(len(token_ids), device=spans.device)[:, None]
    back = torch.arange(len(hashing.multipliers), device=spans.device)
    before_step = back - spans[:, dims.SPAN_OFFSET, None] - 1
    earlier = lookback[spans[:, dims.SPAN_REQUEST, None], before_step.clamp(min=0)]
    ids = torch.where(before_step < 0, token_ids[(token - back).clamp(min=0)], earlier)
    exists = (back < spans[:, dims.SPAN_END, None]) & (ids >= 0) & (ids < len(hashing.classes))
    classes = torch.where(exists, hashing.classes[ids * exists], hashing.pad_class)
    lengths, primes, first_rows = hashing.heads.unbind(1)
    hashes = torch.zeros_like(token * primes)
    for age, term in enumerate((classes * hashing.multipliers).unbind(1)):
        hashes ^= term[:, None] * (age < lengths)
    rows = first_rows + hashes % primes
    scales = quant.decode_ue8m0(table.scales[rows]).repeat_interleave(SCALE_GROUP, -1)
    return (quant.decode_fp8(table.codes[rows]) * scales).flatten(1).bfloat16()


def engram_gate_reference(
    states: torch.Tensor,
    keys_and_value: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    """states [tokens, 4, hidden size], each of which gains the value as far as it matches its key.

    `keys_and_value` is [tokens, 5 * hidden size], and both weights are [4, hidden size].
    """
    x = states.float()
    parts = keys_and_value.float().unflatten(1, (dims.HC_MULT + 1, -1))
    keys, value = parts[:, :-1], parts[:, -1:]
    score = (x * q_weight.float() * k_weight.float() * keys).sum(2) * x.shape[2] ** -0.5
    score = score * (x.square().mean(2) + eps).rsqrt() * (keys.square().mean(2) + eps).rsqrt()
    gate = score.abs().clamp(min=MIN_SCORE.value).sqrt().copysign(score).sigmoid()
    return (x + gate[:, :, None] * value).to(states.dtype)


class _Hashing(NamedTuple):
    classes_ptr: torch.Tensor
    pad_class: int
    multipliers_ptr: torch.Tensor
    heads_ptr: torch.Tensor
    vocab_size: int
    num_heads: int


@triton.jit(
    do_not_specialize=["num_spans"],
    do_not_specialize_on_alignment=["token_ids_ptr", "lookback_ptr"],
)
def _lookup_kernel(
    token_ids_ptr,
    spans_ptr,
    num_spans,
    lookback_ptr,
    hashing,
    table,
    out_ptr,
    LONGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    FP8_CASTS: tl.constexpr,
):
    """To out [tokens, heads, WIDTH]. Grid: (tokens, blocks of heads)."""
    token = tl.program_id(0).to(tl.int64)
    span_ptr, has_span = spans_ptr + token * SPAN_SIZE, token < num_spans
    end = tl.load(span_ptr + SPAN_END, has_span, 0)
    offset = tl.load(span_ptr + SPAN_OFFSET, has_span, 0)
    lookback_ptr += tl.load(span_ptr + SPAN_REQUEST, has_span, 0) * (LONGEST - 1)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    is_head = head < hashing.num_heads
    length = tl.load(hashing.heads_ptr + 3 * head, is_head, 0)
    hashes = tl.zeros((BLOCK_H,), tl.int64)
    for age in tl.static_range(LONGEST):
        in_step = tl.load(token_ids_ptr + token - age, (age < end) & (age <= offset), -1)
        earlier = tl.load(lookback_ptr + age - offset - 1, (age < end) & (age > offset), -1)
        token_id = tl.maximum(in_step, earlier)
        exists = (token_id >= 0) & (token_id < hashing.vocab_size)
        token_class = tl.load(hashing.classes_ptr + token_id, exists, hashing.pad_class)
        hashes ^= tl.where(age < length, token_class * tl.load(hashing.multipliers_ptr + age), 0)
    prime = tl.load(hashing.heads_ptr + 3 * head + 1, is_head, 1)
    row = tl.load(hashing.heads_ptr + 3 * head + 2, is_head, 0) + hashes % prime
    row, mask = row[:, None, None], is_head[:, None, None]
    group = tl.arange(0, WIDTH // GROUP)[None, :, None]
    channel = group * GROUP + tl.arange(0, GROUP)[None, None, :]
    values = quant.fp8_to_fp32(tl.load(table.codes + row * WIDTH + channel, mask, 0), FP8_CASTS)
    values *= quant.ue8m0_to_fp32(tl.load(table.scales + row * (WIDTH // GROUP) + group, mask, 0))
    out_ptr += (token * hashing.num_heads + head[:, None, None]) * WIDTH
    tl.store(out_ptr + channel, values, mask)


@triton.jit
def _engram_gate_kernel(
    states_ptr,
    kv_ptr,
    q_weight_ptr,
    k_weight_ptr,
    out_ptr,
    eps,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """states and out [tokens, 4, hidden size], kv [tokens, 5, hidden size]. Grid: (4 * tokens,)."""
    row = tl.program_id(0).to(tl.int64)
    token, copy, channel = row // HC_MULT, row % HC_MULT, tl.arange(0, BLOCK)
    mask, offs = channel < HIDDEN_SIZE, copy * HIDDEN_SIZE + channel
    kv_ptr += token * (HC_MULT + 1) * HIDDEN_SIZE
    x = tl.load(states_ptr + row * HIDDEN_SIZE + channel, mask, 0.0).to(tl.float32)
    key = tl.load(kv_ptr + offs, mask, 0.0).to(tl.float32)
    weight = tl.load(q_weight_ptr + offs, mask, 0.0).to(tl.float32)
    weight *= tl.load(k_weight_ptr + offs, mask, 0.0).to(tl.float32)
    value = tl.load(kv_ptr + HC_MULT * HIDDEN_SIZE + channel, mask, 0.0)
    score = tl.sum(x * weight * key) * HIDDEN_SIZE**-0.5
    score *= tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps)
    score *= tl.rsqrt(tl.sum(key * key) / HIDDEN_SIZE + eps)
    root = tl.sqrt(tl.maximum(tl.abs(score), MIN_SCORE))
    gate = tl.sigmoid(tl.where(score < 0, -root, root))
    tl.store(out_ptr + row * HIDDEN_SIZE + channel, x + gate * value.to(tl.float32), mask)


def engram_lookup_triton(
    gpu: Gpu, history: History, hashing: Hashing, table: Table
) -> torch.Tensor:
    """Contiguous inputs, and a table whose width is a power of two. One launch."""
    (token_ids, spans, lookback), width = history, table.codes.shape[1]
    num_heads, longest = len(hashing.heads), len(hashing.multipliers)
    checks.shaped("the lookback", lookback, torch.int32, None, longest - 1)
    checks.shaped("the scales", table.scales, torch.uint8, len(table.codes), width // SCALE_GROUP)
    checks.contiguous(token_ids=token_ids, spans=spans, lookback=lookback, heads=hashing.heads)
    checks.contiguous(classes=hashing.classes, multipliers=hashing.multipliers, **table._asdict())
    out = spans.new_empty(len(token_ids), num_heads * width, dtype=torch.bfloat16)
    _lookup_kernel[len(token_ids), dims.cdiv(num_heads, _BLOCK_H)](
        token_ids_ptr=token_ids,
        spans_ptr=spans,
        num_spans=len(spans),
        lookback_ptr=lookback,
        hashing=_Hashing(*hashing, len(hashing.classes), num_heads),
        table=table,
        out_ptr=out,
        LONGEST=longest,
        WIDTH=width,
        GROUP=SCALE_GROUP,
        BLOCK_H=_BLOCK_H,
        FP8_CASTS=gpu.fp8_casts,
    )
    return out


def engram_gate_triton(
    gpu: Gpu,
    states: torch.Tensor,
    keys_and_value: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    """Contiguous BF16 inputs. One launch."""
    checks.shaped("states", states, torch.bfloat16, None, dims.HC_MULT, None)
    num_tokens, copies, hidden_size = states.shape
    width = (copies + 1) * hidden_size
    checks.shaped("the keys and value", keys_and_value, torch.bfloat16, num_tokens, width)
    checks.contiguous(states=states, kv=keys_and_value, q_weight=q_weight, k_weight=k_weight)
    out = torch.empty_like(states)
    _engram_gate_kernel[(num_tokens * copies,)](
        states_ptr=states,
        kv_ptr=keys_and_value,
        q_weight_ptr=q_weight,
        k_weight_ptr=k_weight,
        out_ptr=out,
        eps=eps,
        HIDDEN_SIZE=hidden_size,
        BLOCK=dims.next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out
