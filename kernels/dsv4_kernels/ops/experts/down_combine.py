"""The down projections of a token or two, and their weighted sum. See `by_token`."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.experts import by_token, gemm_step, plan
from dsv4_kernels.ops.experts.by_token import Routed, RoutedPtrs
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.weights import Weight

_MAX_SHARED_STEP = 1024  # Untuned.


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


class _Shared(NamedTuple):
    """The shared expert. With no `w_ptr`, x is its output, and with no `x_ptr` there is none."""

    x_ptr: torch.Tensor | None
    """[tokens, K]."""
    w_ptr: torch.Tensor | None
    """[N, K]: its down projection."""
    scale_ptr: torch.Tensor | None
    K: tl.constexpr
    SCALE_BLOCK: tl.constexpr
    BLOCKS: tl.constexpr
    """How many of those a step takes."""
    FP8_CASTS: tl.constexpr


@triton.jit
def _project_shared(shared, x_ptr, row):
    """A few rows [rows, 1] of an FP8 or BF16 matrix by one x. They are too few for a dot.

    A step makes all of its loads first, since none can pass the barrier of a reduction.
    """
    K: tl.constexpr = shared.K
    SCALE_BLOCK: tl.constexpr = shared.SCALE_BLOCK
    BLOCKS: tl.constexpr = shared.BLOCKS
    ROWS: tl.constexpr = row.shape[0]
    acc = tl.zeros((ROWS, BLOCKS), tl.float32)
    for first in range(0, K // SCALE_BLOCK, BLOCKS):
        block = first + tl.arange(0, BLOCKS)[None, :]
        channel = first * SCALE_BLOCK + tl.arange(0, BLOCKS * SCALE_BLOCK)[None, :]
        scale = 1.0
        if shared.scale_ptr is not None:
            scale_ptrs = shared.scale_ptr + row // SCALE_BLOCK * (K // SCALE_BLOCK) + block
            scale = tl.load(scale_ptrs, block < K // SCALE_BLOCK, 0.0)
        w = tl.load(shared.w_ptr + row * K + channel, channel < K, 0)
        x = tl.load(x_ptr + tl.broadcast_to(channel, w.shape), channel < K, 0.0)
        if shared.scale_ptr is not None:
            w = quant.fp8_to_fp32(w, shared.FP8_CASTS)
        products = w.to(tl.float32) * x.to(tl.float32)
        acc += tl.sum(tl.reshape(products, (ROWS, BLOCKS, SCALE_BLOCK)), 2) * scale
    return tl.sum(acc, 1)


@triton.jit(do_not_specialize=["first_expert"])
def _down_combine_kernel(
    routed,
    shared,
    weight,
    out_ptr,
    num_local_experts,
    first_expert,
    method,
    tile,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
):
    """hidden [tokens, TOP_K, K] by w [experts, N, K] to out [tokens, N].

    Grid: (blocks of N, tokens). A tile holds the same few rows of every chosen expert.
    """
    N: tl.constexpr = weight.N
    OUT_N: tl.constexpr = tile.BLOCK_N // BLOCK_TOP_K
    token, i = tl.program_id(1).to(tl.int64), tl.arange(0, tile.BLOCK_N)[:, None]
    # Spare rows repeat the last choice, and skipped ones read expert 0. Neither then counts.
    pair = token * TOP_K + tl.minimum(i % BLOCK_TOP_K, TOP_K - 1)
    expert = tl.load(routed.topk_ids_ptr + pair) - first_expert
    is_local = (expert >= 0) & (expert < num_local_experts)
    factor = tl.load(routed.topk_weights_ptr + pair)
    column = tl.program_id(0) * OUT_N + tl.arange(0, OUT_N)[None, :]
    total = tl.zeros((1, OUT_N), tl.float32)
    if shared.w_ptr is not None:
        x_ptr = shared.x_ptr + token * shared.K
        total += _project_shared(shared, x_ptr, tl.trans(column))[None, :]
    elif shared.x_ptr is not None:
        total += tl.load(shared.x_ptr + token * N + column).to(tl.float32)
    row = (
        tl.where(is_local, expert, 0).to(tl.int64) * N + tl.program_id(0) * OUT_N + i // BLOCK_TOP_K
    )
    hidden_ptr = routed.hidden_ptr + token * TOP_K * weight.K
    y = by_token.multiply(weight, row, 0, hidden_ptr, TOP_K, method, tile)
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
    scale_block = dims.GEMM_BLOCK if shared_w2 is None else shared_w2.scale_block
    shared_blocks = min(_MAX_SHARED_STEP, dims.next_power_of_2(shared_k)) // scale_block
    out = routed.hidden.new_empty(num_tokens, n, dtype=torch.bfloat16)
    _down_combine_kernel[n * block_top_k // block_n, num_tokens](
        routed=RoutedPtrs(*routed),
        shared=_Shared(
            x_ptr=shared,
            w_ptr=None if shared_w2 is None else shared_w2.values,
            scale_ptr=None if shared_w2 is None else shared_w2.scales,
            K=constant(shared_k),
            SCALE_BLOCK=constant(scale_block),
            BLOCKS=constant(shared_blocks),
            FP8_CASTS=constant(gpu.fp8_casts),
        ),
        weight=gemm_step.matrices(w2, n, k),
        out_ptr=out,
        num_local_experts=weights.num_local_experts,
        first_expert=weights.first_expert,
        method=gemm.method,
        tile=gemm.fitted(tile, block_n),
        TOP_K=top_k,
        BLOCK_TOP_K=block_top_k,
        **gpu.launch_options(tile),
    )
    return out
