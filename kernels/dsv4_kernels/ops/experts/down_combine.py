"""The down projections of a token or two, and their weighted sum. See `by_token`."""

import math

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.experts import by_token, plan
from dsv4_kernels.ops.experts.by_token import Routed
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.tl_dims import FP8_BLOCK
from dsv4_kernels.weights import Weight

_MAX_SHARED_BLOCKS = 8  # Untuned.


def down_combine_reference(
    routed: Routed,
    weights: ExpertWeights,
    shared: torch.Tensor | None = None,
    shared_w2: Weight | None = None,
) -> torch.Tensor:
    """BF16 [tokens, hidden size]: the weighted sum of this rank's down projections, and `shared`.

    That is the shared expert's output, or with `shared_w2` the input of its down projection.
    """
    hidden, topk_weights, topk_ids = routed
    experts, is_local = by_token.local_ids(topk_ids, weights)
    outputs = hidden.new_empty(len(experts), weights.hidden_size)
    for pair, expert in enumerate(experts):
        outputs[pair] = weights.w2.of_expert(expert).dequantize() @ hidden.flatten(0, 1)[pair]
    outputs = outputs.unflatten(0, topk_ids.shape) * topk_weights[:, :, None]
    total = torch.where(is_local[:, :, None], outputs, 0).sum(1)
    if shared is not None:
        total += shared if shared_w2 is None else shared.float() @ shared_w2.dequantize().T
    return total.bfloat16()


@triton.jit
def _project_shared(
    x_ptr, w_ptr, scale_ptr, row, K: tl.constexpr, BLOCKS: tl.constexpr, FP8_CASTS: tl.constexpr
):
    """A few rows [rows, 1] of an FP8 or BF16 matrix by one x. They are too few for a dot.

    A step makes all of its loads first, since none can pass the barrier of a reduction.
    """
    ROWS: tl.constexpr = row.shape[0]
    acc = tl.zeros((ROWS, BLOCKS), tl.float32)
    for first in range(0, K // FP8_BLOCK, BLOCKS):
        block = first + tl.arange(0, BLOCKS)[None, :]
        channel = first * FP8_BLOCK + tl.arange(0, BLOCKS * FP8_BLOCK)[None, :]
        scale = 1.0
        if scale_ptr is not None:
            scale_ptrs = scale_ptr + row // FP8_BLOCK * (K // FP8_BLOCK) + block
            scale = tl.load(scale_ptrs, block < K // FP8_BLOCK, 0.0)
        w = tl.load(w_ptr + row * K + channel, channel < K, 0)
        x = tl.load(x_ptr + tl.broadcast_to(channel, w.shape), channel < K, 0.0)
        if scale_ptr is not None:
            w = quant.fp8_to_fp32(w, FP8_CASTS)
        products = w.to(tl.float32) * x.to(tl.float32)
        acc += tl.sum(tl.reshape(products, (ROWS, BLOCKS, FP8_BLOCK)), 2) * scale
    return tl.sum(acc, 1)


@triton.jit(do_not_specialize=["first_expert"])
def _down_combine_kernel(
    hidden_ptr,
    topk_weights_ptr,
    topk_ids_ptr,
    shared_ptr,
    shared_w_ptr,
    shared_scale_ptr,
    w_ptr,
    scale_ptr,
    max_scale_ptr,
    out_ptr,
    num_local_experts,
    first_expert,
    N: tl.constexpr,
    K: tl.constexpr,
    SHARED_K: tl.constexpr,
    SHARED_BLOCKS: tl.constexpr,
    TOP_K: tl.constexpr,
    how,
    FP8_CASTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """hidden [tokens, TOP_K, K] by w [experts, N, K] to out [tokens, N].

    Grid: (blocks of N, tokens). A tile holds the same few rows of every chosen expert.
    """
    OUT_N: tl.constexpr = BLOCK_N // BLOCK_TOP_K
    token, i = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_N)[:, None]
    # Spare rows repeat the last choice, and skipped ones read expert 0. Neither then counts.
    pair = token * TOP_K + tl.minimum(i % BLOCK_TOP_K, TOP_K - 1)
    expert = tl.load(topk_ids_ptr + pair) - first_expert
    is_local = (expert >= 0) & (expert < num_local_experts)
    factor = tl.load(topk_weights_ptr + pair)
    column = tl.program_id(0) * OUT_N + tl.arange(0, OUT_N)[None, :]
    total = tl.zeros((1, OUT_N), tl.float32)
    if shared_w_ptr is not None:
        x_ptr = shared_ptr + token * SHARED_K
        total += _project_shared(
            x_ptr,
            shared_w_ptr,
            shared_scale_ptr,
            tl.trans(column),
            SHARED_K,
            SHARED_BLOCKS,
            FP8_CASTS,
        )[None, :]
    elif shared_ptr is not None:
        total += tl.load(shared_ptr + token * N + column).to(tl.float32)
    row = (
        tl.where(is_local, expert, 0).to(tl.int64) * N + tl.program_id(0) * OUT_N + i // BLOCK_TOP_K
    )
    y = by_token.multiply(
        (w_ptr, scale_ptr, max_scale_ptr),
        row,
        0,
        hidden_ptr + token * TOP_K * K,
        K,
        TOP_K,
        K,
        how,
        BLOCK_M,
        BLOCK_K,
        NUM_STAGES,
    )
    total += by_token.sum_parts(y * factor, is_local & (i % BLOCK_TOP_K < TOP_K), BLOCK_TOP_K)
    tl.store(out_ptr + token * N + column, total)


def down_combine_triton(
    gpu: Gpu,
    routed: Routed,
    weights: ExpertWeights,
    shared: torch.Tensor | None = None,
    shared_w2: Weight | None = None,
) -> torch.Tensor:
    """Contiguous inputs, with up to eight choices a token. One launch."""
    (num_tokens, top_k), w2 = routed.topk_ids.shape, weights.w2
    n, k = weights.hidden_size, weights.intermediate_size
    checks.shaped("hidden", routed.hidden, torch.float32, num_tokens, top_k, k)
    checks.contiguous(**routed._asdict(), shared=shared)
    w2.check_layout()
    if shared_w2 is not None:
        shared_w2.check_layout()
    shared_k = n if shared_w2 is None else shared_w2.values.shape[1]
    if shared is not None:
        checks.shaped("shared", shared, torch.bfloat16, num_tokens, shared_k)
    if top_k > by_token.MAX_TOP_K:
        raise ValueError(f"a token may have up to {by_token.MAX_TOP_K} choices, not {top_k}")
    tile = tiles.pick(gpu.tiles.experts_token_down, k)
    gemm, block_top_k = plan.down_gemm(gpu, weights, tile), dims.next_power_of_2(top_k)
    block_n = math.gcd(tile.block_n, n * block_top_k)
    out = routed.hidden.new_empty(num_tokens, n, dtype=torch.bfloat16)
    _down_combine_kernel[n * block_top_k // block_n, num_tokens](
        hidden_ptr=routed.hidden,
        topk_weights_ptr=routed.topk_weights,
        topk_ids_ptr=routed.topk_ids,
        shared_ptr=shared,
        shared_w_ptr=shared_w2 and shared_w2.values,
        shared_scale_ptr=shared_w2 and shared_w2.scales,
        w_ptr=w2.values,
        scale_ptr=w2.scales,
        max_scale_ptr=w2.max_scales,
        out_ptr=out,
        num_local_experts=weights.num_local_experts,
        first_expert=weights.first_expert,
        N=n,
        K=k,
        SHARED_K=shared_k,
        SHARED_BLOCKS=min(_MAX_SHARED_BLOCKS, dims.next_power_of_2(shared_k // dims.FP8_BLOCK)),
        TOP_K=top_k,
        how=gemm.product,
        FP8_CASTS=gpu.fp8_casts,
        BLOCK_TOP_K=block_top_k,
        BLOCK_M=tile.block_m,
        BLOCK_N=block_n,
        BLOCK_K=gemm.block_k,
        NUM_STAGES=tile.num_stages,
        **gpu.launch_options(tile),
    )
    return out
