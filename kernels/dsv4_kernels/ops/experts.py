"""The routed experts, for tokens that each name several. `combine` sums their outputs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.grouped_gemm import grouped_gemm, staging, store_staged_row
from dsv4_kernels.swiglu import swiglu_reference
from dsv4_kernels.weights import Weight

_BLOCK = tl.constexpr(1024)  # Untuned.


class ExpertWeights(NamedTuple):
    """The experts of one rank."""

    w13: Weight
    """[experts, 2 * intermediate size, hidden size]: the gate's rows, then the up projection's."""
    w2: Weight
    """[experts, hidden size, intermediate size]: the down projection."""
    swiglu_limit: float
    first_expert: int = 0
    """The global id of this rank's first expert. Ids outside this rank, and -1, are skipped."""
    ep_size: int = 1
    """How many ranks share the experts. It affects only the choice of tiles."""

    @property
    def num_local_experts(self) -> int:
        return self.w2.values.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.w2.values.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.w13.values.shape[1] // 2

    def apply(self, x: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
        """The reference output of the local expert whose index is in the tensor `expert` [1]."""
        w13, w2 = self.w13.of_expert(expert).dequantize(), self.w2.of_expert(expert).dequantize()
        return (swiglu_reference(x.float() @ w13.T, self.swiglu_limit) @ w2.T).bfloat16()


def experts_reference(
    x: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertWeights
) -> torch.Tensor:
    """Each chosen expert's output, [tokens, top_k, hidden size]. Skipped ones are undefined."""
    out = x.new_zeros(*topk_ids.shape, x.shape[1])
    local_ids = topk_ids.long() - weights.first_expert
    if topk_ids.numel() <= weights.num_local_experts:
        experts = local_ids.flatten().clamp(0, weights.num_local_experts - 1)
    else:
        experts = torch.arange(weights.num_local_experts, device=x.device)
    for expert in experts[:, None]:
        chosen = local_ids == expert
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            # Selecting rows would wait for the device.
            out = torch.where(chosen[:, :, None], weights.apply(x, expert)[:, None], out)
        elif chosen.any():
            out[chosen] = weights.apply(x[chosen.nonzero()[:, 0]], expert)
    return out


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def _sort_kernel(
    x_ptr,
    x_stride,
    topk_ids_ptr,
    staged_ptr,
    counts_ptr,
    source_ptr,
    destination_ptr,
    num_pairs,
    num_experts,
    first_expert,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Sort the (token, choice) pairs by expert, and stage x [tokens, K]. Grid: (experts + tokens,).

    An expert's program counts the pairs of lower experts, which gives its place, and then lists
    its own in order. So there are no atomics. Each later program stages one token.
    """
    expert = tl.program_id(0)
    if expert < num_experts:
        num_lower = tl.zeros((_BLOCK,), tl.int32)
        for block_start in range(0, num_pairs, _BLOCK):
            pair = block_start + tl.arange(0, _BLOCK)
            local_id = tl.load(topk_ids_ptr + pair, pair < num_pairs, -1) - first_expert
            num_lower += ((local_id >= 0) & (local_id < expert)).to(tl.int32)
        start = tl.sum(num_lower)
        count = 0
        for block_start in range(0, num_pairs, _BLOCK):
            pair = block_start + tl.arange(0, _BLOCK)
            is_mine = tl.load(topk_ids_ptr + pair, pair < num_pairs, -1) - first_expert == expert
            place = start + count + tl.cumsum(is_mine.to(tl.int32), 0) - 1
            tl.store(source_ptr + place, pair // TOP_K, is_mine)
            tl.store(destination_ptr + place, pair, is_mine)
            count += tl.sum(is_mine.to(tl.int32))
        tl.store(counts_ptr + expert, count)
    else:
        token = (expert - num_experts).to(tl.int64)
        channel = tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + token * x_stride + channel, channel < K, 0.0).to(tl.float32)
        store_staged_row(x, staged_ptr + token * K, K, PLANES)


def run_sorted(
    gpu: Gpu,
    staged: torch.Tensor,
    weights: ExpertWeights,
    out: torch.Tensor,
    *,
    counts: torch.Tensor,
    source: torch.Tensor | None,
    destination: torch.Tensor,
    expected_m: int,
) -> None:
    """Both GEMMs, for rows that are staged and sorted. `grouped_gemm` explains the keywords."""
    checks.contiguous(w13=weights.w13.values, w2=weights.w2.values, out=out)
    hidden = staged.new_empty(len(destination), weights.intermediate_size)
    if hidden.shape[1] % 128 or staged.shape[1] % 128:
        raise ValueError(f"widths must be multiples of 128: {staged.shape[1]}, {hidden.shape[1]}")
    grouped_gemm(
        gpu,
        staged,
        weights.w13,
        hidden,
        counts,
        expected_m,
        source=source,
        swiglu_limit=weights.swiglu_limit,
    )
    grouped_gemm(gpu, hidden, weights.w2, out, counts, expected_m, destination=destination)


def experts_triton(
    gpu: Gpu, x: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertWeights
) -> torch.Tensor:
    """BF16 x [tokens, hidden size], whose rows may be strided. A sort, and two grouped GEMMs."""
    (num_tokens, top_k), hidden_size = topk_ids.shape, weights.hidden_size
    checks.shaped("x", x, torch.bfloat16, num_tokens, hidden_size)
    checks.contiguous_rows(x=x)
    checks.contiguous(topk_ids=topk_ids)
    form = staging(gpu, weights.w13)
    num_pairs = topk_ids.numel()
    num_experts = weights.num_local_experts
    staged = x.new_empty(num_tokens, hidden_size, dtype=form.dtype)
    counts = x.new_empty(num_experts, dtype=torch.int32)
    source, destination = counts.new_empty(num_pairs), counts.new_empty(num_pairs)
    _sort_kernel[(num_experts + num_tokens,)](
        x_ptr=x,
        x_stride=x.stride(0),
        topk_ids_ptr=topk_ids,
        staged_ptr=staged,
        counts_ptr=counts,
        source_ptr=source,
        destination_ptr=destination,
        num_pairs=num_pairs,
        num_experts=num_experts,
        first_expert=weights.first_expert,
        TOP_K=top_k,
        K=hidden_size,
        PLANES=form.planes,
        BLOCK_K=dims.next_power_of_2(hidden_size),
    )
    out = x.new_empty(num_tokens, top_k, hidden_size)
    expected_m = dims.cdiv(num_pairs, num_experts * weights.ep_size)
    run_sorted(
        gpu,
        staged,
        weights,
        out,
        counts=counts,
        source=source,
        destination=destination,
        expected_m=expected_m,
    )
    return out
