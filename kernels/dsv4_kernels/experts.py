"""Routed experts for tokens that each name several, and the sum of their answers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, quant
from dsv4_kernels.device import Target
from dsv4_kernels.grouped_matmul import grouped_matmul, saturate, staging
from dsv4_kernels.linear import Weight
from dsv4_kernels.swiglu import swiglu_reference

_BLOCK = tl.constexpr(1024)


class Experts(NamedTuple):
    """The experts of one rank."""

    gate_up: Weight
    """[experts, 2 * intermediate, width], gate rows first."""
    down: Weight
    """[experts, width, intermediate]."""
    limit: float
    first: int = 0
    """The id of expert 0. Ids outside this rank, and -1, are skipped."""
    ranks: int = 1
    """How many ranks share the experts. It only sways the choice of tiles."""

    @property
    def size(self) -> int:
        return len(self.down.values)

    def apply(self, x: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
        """The reference output of the expert whose index is in the tensor `expert` [1]."""
        gate_up, down = (
            quant.dequantize(values[expert][0], None if scales is None else scales[expert][0])
            for values, scales, _ in (self.gate_up, self.down)
        )
        return (swiglu_reference(x.float() @ gate_up.T, self.limit) @ down.T).bfloat16()


def experts_reference(x: torch.Tensor, ids: torch.Tensor, bank: Experts) -> torch.Tensor:
    """Each chosen expert's answer, [tokens, picks, width]. Skipped picks are undefined."""
    out = x.new_zeros(*ids.shape, x.shape[1])
    local = ids.long() - bank.first
    if ids.numel() <= bank.size:
        chosen = local.flatten().clamp(0, bank.size - 1)
    else:
        chosen = torch.arange(bank.size, device=x.device)
    for expert in chosen[:, None]:
        picked = local == expert
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            # Selecting rows would wait for the device.
            out = torch.where(picked[:, :, None], bank.apply(x, expert)[:, None], out)
        elif picked.any():
            out[picked] = bank.apply(x[picked.nonzero()[:, 0]], expert)
    return out


def combine_reference(
    answers: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    bank: Experts,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted sum of this rank's answers, plus the shared expert's."""
    here = (ids >= bank.first) & (ids < bank.first + bank.size)
    total = torch.where(here[:, :, None], answers * weights[:, :, None], 0).sum(1)
    return (total if shared is None else total + shared).to(answers.dtype)


@triton.jit
def stage_tile(values, out_ptr, WIDTH: tl.constexpr, PLANES: tl.constexpr):
    """Store one float32 row, which may be padded, in the form that `Staging` names."""
    COUNT: tl.constexpr = values.shape[0] // PLANES
    place = tl.arange(0, COUNT)[:, None]
    values = saturate(tl.reshape(values, (COUNT, PLANES)), out_ptr.dtype.element_ty)
    at = tl.arange(0, PLANES)[None, :] * (WIDTH // PLANES) + place
    tl.store(out_ptr + at, values, place < WIDTH // PLANES)


@triton.jit(do_not_specialize=["pairs", "first"])
def _sort_kernel(
    x_ptr, x_stride, ids_ptr, staged_ptr, counts_ptr, source_ptr, destination_ptr,
    pairs, experts, first,
    PICKS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    # The first programs each list one expert's picks, in order. The rest each stage a token.
    expert = tl.program_id(0)
    if expert < experts:
        lower = tl.zeros((_BLOCK,), tl.int32)
        for done in range(0, pairs, _BLOCK):
            pair = done + tl.arange(0, _BLOCK)
            local = tl.load(ids_ptr + pair, pair < pairs, -1) - first
            lower += ((local >= 0) & (local < expert)).to(tl.int32)
        start = tl.sum(lower)
        count = 0
        for done in range(0, pairs, _BLOCK):
            pair = done + tl.arange(0, _BLOCK)
            mine = tl.load(ids_ptr + pair, pair < pairs, -1) - first == expert
            place = start + count + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(source_ptr + place, pair // PICKS, mine)
            tl.store(destination_ptr + place, pair, mine)
            count += tl.sum(mine.to(tl.int32))
        tl.store(counts_ptr + expert, count)
    else:
        token = (expert - experts).to(tl.int64)
        channel = tl.arange(0, PADDED)
        x = tl.load(x_ptr + token * x_stride + channel, channel < WIDTH, 0.0).to(tl.float32)
        stage_tile(x, staged_ptr + token * WIDTH, WIDTH, PLANES)


def run_sorted(
    staged: torch.Tensor,
    counts: torch.Tensor,
    source: torch.Tensor | None,
    destination: torch.Tensor,
    bank: Experts,
    out: torch.Tensor,
    typical: int,
    target: Target,
) -> None:
    """Both products, for rows that are staged and sorted."""
    checks.dense(gate_up=bank.gate_up.values, down=bank.down.values, out=out)
    hidden = staged.new_empty(len(destination), bank.gate_up.values.shape[1] // 2)
    if hidden.shape[1] % 128 or staged.shape[1] % 128:
        raise ValueError(f"widths must be multiples of 128: {staged.shape[1]}, {hidden.shape[1]}")
    grouped_matmul(
        staged, bank.gate_up, hidden, counts, typical, target, source=source, limit=bank.limit
    )
    grouped_matmul(hidden, bank.down, out, counts, typical, target, destination=destination)


def experts(x: torch.Tensor, ids: torch.Tensor, bank: Experts, *, target: Target) -> torch.Tensor:
    (tokens, picks), width = ids.shape, bank.down.values.shape[1]
    checks.shaped("x", x, torch.bfloat16, tokens, width)
    checks.dense_rows(x=x)
    checks.dense(ids=ids)
    form, pairs = staging(bank.gate_up, target), ids.numel()
    staged = x.new_empty(tokens, width, dtype=form.dtype)
    counts, source, destination = (
        x.new_empty(size, dtype=torch.int32) for size in (bank.size, pairs, pairs)
    )
    _sort_kernel[(bank.size + tokens,)](
        x, x.stride(0), ids, staged, counts, source, destination, pairs, bank.size, bank.first,
        picks, width, form.planes, triton.next_power_of_2(width),
    )  # fmt: skip
    out = x.new_empty(tokens, picks, width)
    typical = triton.cdiv(pairs, bank.size * bank.ranks)
    run_sorted(staged, counts, source, destination, bank, out, typical, target)
    return out


@triton.jit(do_not_specialize=["first"])
def _combine_kernel(
    answers_ptr, weights_ptr, ids_ptr, shared_ptr, out_ptr, width, experts, first,
    PICKS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside = channel < width
    total = tl.zeros((_BLOCK,), tl.float32)
    for pick in tl.static_range(PICKS):
        pair = token * PICKS + pick
        local = tl.load(ids_ptr + pair) - first
        answer = tl.load(answers_ptr + pair * width + channel, inside, 0.0).to(tl.float32)
        total += tl.where((local >= 0) & (local < experts), answer * tl.load(weights_ptr + pair), 0)
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * width + channel, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * width + channel, total, inside)


def combine(
    answers: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    bank: Experts,
    shared: torch.Tensor | None = None,
    *,
    target: Target,
) -> torch.Tensor:
    checks.dense(answers=answers, weights=weights, ids=ids, shared=shared)
    tokens, picks, width = answers.shape
    out = answers.new_empty(tokens, width)
    _combine_kernel[tokens, triton.cdiv(width, _BLOCK.value)](
        answers, weights, ids, shared, out, width, bank.size, bank.first, picks
    )
    return out
