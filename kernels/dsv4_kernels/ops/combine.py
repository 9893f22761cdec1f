"""The weighted sum of a token's expert outputs, with the shared expert's."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops import linear
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.linear import streamed
from dsv4_kernels.weights import Weight

_BLOCK = 1024  # Untuned.


def combine_reference(
    expert_outputs: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertWeights,
    shared: torch.Tensor | None = None,
    shared_w2: Weight | None = None,
) -> torch.Tensor:
    """[tokens, top_k, hidden size] to [tokens, hidden size]. Only this rank's experts count.

    `shared` is the shared expert's output, or with `shared_w2` the input of its down projection.
    """
    local_ids = topk_ids - weights.first_expert
    is_local = (local_ids >= 0) & (local_ids < weights.num_local_experts)
    total = torch.where(is_local[:, :, None], expert_outputs * topk_weights[:, :, None], 0).sum(1)
    if shared is not None:
        total += shared if shared_w2 is None else linear.linear_reference(shared, shared_w2)
    return total.to(expert_outputs.dtype)


class _Routed(NamedTuple):
    outputs_ptr: torch.Tensor
    """[tokens, TOP_K, hidden size]."""
    topk_weights_ptr: torch.Tensor
    topk_ids_ptr: torch.Tensor
    hidden_size: int
    num_experts: int
    TOP_K: tl.constexpr


@triton.jit
def _weighted_sum(routed, first_expert, token, channel, mask):
    acc = tl.zeros(mask.shape, tl.float32)
    for choice in tl.static_range(routed.TOP_K):
        pair = token * routed.TOP_K + choice
        local_id = tl.load(routed.topk_ids_ptr + pair) - first_expert
        y = tl.load(routed.outputs_ptr + pair * routed.hidden_size + channel, mask, 0.0)
        # Another rank's row was never written, and may hold NaN.
        is_local = (local_id >= 0) & (local_id < routed.num_experts)
        acc += tl.where(is_local, y.to(tl.float32) * tl.load(routed.topk_weights_ptr + pair), 0)
    return acc


@triton.jit(do_not_specialize=["first_expert"])
def _combine_kernel(routed, first_expert, shared_ptr, out_ptr, BLOCK: tl.constexpr):
    """Grid: (tokens, blocks of channels)."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, offs = channel < routed.hidden_size, token * routed.hidden_size + channel
    acc = _weighted_sum(routed, first_expert, token, channel, mask)
    if shared_ptr is not None:
        acc += tl.load(shared_ptr + offs, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + offs, acc, mask)


@triton.jit(do_not_specialize=["first_expert", "M"])
def _project_combine_kernel(routed, first_expert, x_ptr, x_stride, job, tile, M, K):
    """With the shared expert's down projection of x [M, K]. Grid: (blocks of M, of channels)."""
    start_n = tl.program_id(1) * tile.BLOCK_N
    token = tl.program_id(0).to(tl.int64) * tile.BLOCK_M + tl.arange(0, tile.BLOCK_M)[:, None]
    channel = start_n + tl.arange(0, tile.BLOCK_N)[None, :]
    mask = (token < M) & (channel < job.N)
    acc = _weighted_sum(routed, first_expert, tl.minimum(token, M - 1), channel, mask)
    shared = streamed.multiply_tile(job, tile, start_n, x_ptr, x_stride, None, M, K)
    # Rounded as by a launch of its own, so that the race of the streams changes no bit.
    acc += tl.trans(shared).to(tl.bfloat16).to(tl.float32)
    tl.store(job.out_ptr + token * job.N + channel, acc, mask)


def combine_triton(
    gpu: Gpu,
    expert_outputs: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertWeights,
    shared: torch.Tensor | None = None,
    shared_w2: Weight | None = None,
) -> torch.Tensor:
    """Contiguous inputs. One launch, unless `shared_w2` needs BLAS or split-K."""
    checks.contiguous(
        expert_outputs=expert_outputs, topk_weights=topk_weights, topk_ids=topk_ids, shared=shared
    )
    num_tokens, top_k, hidden_size = expert_outputs.shape
    sizes = hidden_size, weights.num_local_experts, constant(top_k)
    routed = _Routed(expert_outputs, topk_weights, topk_ids, *sizes)
    if shared is not None and shared_w2 is not None:
        linear.check_arguments(shared, shared_w2)
        tile = linear.tile_for(gpu, num_tokens, shared_w2)
        if tile and (gemm := streamed.unsplit(gpu, tile, shared, shared_w2)):
            _project_combine_kernel[gemm.grid](
                routed=routed,
                first_expert=weights.first_expert,
                x_ptr=shared,
                x_stride=shared.stride(0),
                job=gemm.job,
                tile=gemm.constants,
                M=num_tokens,
                K=shared.shape[1],
                num_stages=tile.num_stages,
                **gpu.launch_options(tile),
            )
            return gemm.job.out_ptr
        shared = linear.linear_triton(gpu, shared, shared_w2)
    out = expert_outputs.new_empty(num_tokens, hidden_size)
    _combine_kernel[num_tokens, cdiv(hidden_size, _BLOCK)](
        routed, weights.first_expert, shared, out, BLOCK=_BLOCK
    )
    return out
