"""The routed experts for a token or two, from the gate's logits to their sum, in two launches.

So few tokens rarely share an expert, so nothing is sorted, and a program serves one token. Its
product has one useful column, and the others take slices of K, or the token's other choices.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops import route
from dsv4_kernels.ops.experts import plan, product, staging
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.ops.route import Gate
from dsv4_kernels.swiglu import swiglu_reference, swiglu_tile

_MAX_TOKENS = 2
"""On an H100, at Pro's TP8, sorting first takes as long for two tokens, and less for four."""
_MAX_TOP_K = 8
"""The columns of the narrowest tile."""


class Routed(NamedTuple):
    hidden: torch.Tensor
    """float32 [tokens, top_k, intermediate size]. The rows of skipped experts are undefined."""
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor


def goes_by_token(num_tokens: int, top_k: int) -> bool:
    return num_tokens <= _MAX_TOKENS and top_k <= _MAX_TOP_K


def _local_ids(topk_ids: torch.Tensor, weights: ExpertWeights) -> tuple[torch.Tensor, torch.Tensor]:
    """[pairs, 1], where a skipped pair gets some local expert; and which pairs are not skipped."""
    ids = topk_ids.long() - weights.first_expert
    clamped = ids.clamp(0, weights.num_local_experts - 1)
    return clamped.view(-1, 1), ids == clamped


def route_up_reference(
    x: torch.Tensor,
    logits: torch.Tensor,
    gate: Gate,
    weights: ExpertWeights,
    token_ids: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> Routed:
    """`route`, and then each chosen expert's gate and up projections and SwiGLU."""
    topk_weights, topk_ids = route.route_reference(logits, gate, token_ids, is_padding)
    hidden = logits.new_empty(topk_ids.numel(), weights.intermediate_size)
    for pair, expert in enumerate(_local_ids(topk_ids, weights)[0]):
        y = weights.w13.of_expert(expert).dequantize() @ x[pair // gate.top_k].float()
        hidden[pair] = swiglu_reference(y, weights.swiglu_limit)
    return Routed(hidden.unflatten(0, topk_ids.shape), topk_weights, topk_ids)


def down_combine_reference(
    routed: Routed, weights: ExpertWeights, shared_output: torch.Tensor | None = None
) -> torch.Tensor:
    """BF16 [tokens, hidden size]: the weighted sum of this rank's down projections."""
    hidden, topk_weights, topk_ids = routed
    experts, is_local = _local_ids(topk_ids, weights)
    outputs = hidden.new_empty(len(experts), weights.hidden_size)
    for pair, expert in enumerate(experts):
        outputs[pair] = weights.w2.of_expert(expert).dequantize() @ hidden.flatten(0, 1)[pair]
    outputs = outputs.unflatten(0, topk_ids.shape) * topk_weights[:, :, None]
    total = torch.where(is_local[:, :, None], outputs, 0).sum(1)
    return (total if shared_output is None else total + shared_output).bfloat16()


@triton.jit
def _stage(x, METHOD: tl.constexpr):
    """float32 [columns, BLOCK_K] in the form of `product.load_rows`."""
    # Without this select, Triton converts in the dot's layout, where every warp repeats the work.
    x = tl.where(tl.program_id(0) >= 0, x, tl.zeros_like(x))
    x = staging.saturate(x, tl.bfloat16 if METHOD == "plain" else tl.float16)
    if METHOD == "fp4_words" or METHOD == "fp4_halves":
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        planes = (tl.trans(first), tl.trans(second), tl.trans(third), tl.trans(fourth))
    else:
        planes = (tl.trans(x),)
    return planes


@triton.jit
def _multiply(
    weight,
    row,
    first_k,
    x_ptr,
    K: tl.constexpr,
    COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """DEPTH channels of weight rows [BLOCK_N, 1], from `first_k` on, by x [COUNT, DEPTH]."""
    column = tl.arange(0, BLOCK_M)[:, None]
    x_ptrs = x_ptr + column * DEPTH + tl.arange(0, BLOCK_K)[None, :]
    max_scale = product.load_max_scale(weight, row)
    acc = tl.zeros((row.shape[0], BLOCK_M), tl.float32)
    UNROLL: tl.constexpr = DEPTH // BLOCK_K if NUM_STAGES == 1 else 1
    for k in tl.range(0, DEPTH, BLOCK_K, num_stages=NUM_STAGES, loop_unroll_factor=UNROLL):
        x = _stage(tl.load(x_ptrs + k, column < COUNT, 0.0).to(tl.float32), METHOD)
        acc = product.accumulate(acc, weight, row, first_k + k, max_scale, x, K, METHOD)
    return product.rescale(acc, weight, max_scale, METHOD)


@triton.jit
def _sum_parts(y, counts, PARTS: tl.constexpr):
    """[1, rows / PARTS] from the rows of y that count. Row i belongs with column i % PARTS."""
    is_own = tl.arange(0, y.shape[0])[:, None] % PARTS == tl.arange(0, y.shape[1])[None, :]
    own = tl.sum(tl.where(is_own & counts, y, 0.0), 1)
    return tl.sum(tl.reshape(own, (1, y.shape[0] // PARTS, PARTS)), 2)


@triton.jit(
    do_not_specialize=["first_expert"],
    do_not_specialize_on_alignment=["token_ids_ptr", "is_padding_ptr"],
)
def _route_up_kernel(
    x_ptr,
    x_stride,
    logits_ptr,
    bias_ptr,
    tid2eid_ptr,
    token_ids_ptr,
    is_padding_ptr,
    w_ptr,
    scale_ptr,
    max_scale_ptr,
    hidden_ptr,
    topk_weights_ptr,
    topk_ids_ptr,
    num_experts,
    num_local_experts,
    first_expert,
    vocab_size,
    scaling_factor,
    swiglu_limit,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """x [tokens, K] by w [experts, 2 * N, K] to hidden [tokens, TOP_K, N].

    Grid: (blocks of N + 1, TOP_K, tokens). Every program routes its token, as far as its own
    choice. That costs less than a launch. One more program of the last choice stores the routing.
    """
    OUT_N: tl.constexpr = BLOCK_N // SLICES // 2
    block, choice, token = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    logits_ptr += token * num_experts
    ids = route.choose(
        logits_ptr,
        bias_ptr,
        tid2eid_ptr,
        token_ids_ptr,
        token,
        num_experts,
        vocab_size,
        choice + 1,
        TOP_K,
        BLOCK_TOP_K,
        BLOCK_E,
    )
    expert = tl.sum(tl.where(tl.arange(0, BLOCK_TOP_K) == choice, ids, 0)) - first_expert
    if block == N // OUT_N:
        if choice == TOP_K - 1:
            route.store_choices(
                ids,
                logits_ptr,
                is_padding_ptr,
                topk_weights_ptr,
                topk_ids_ptr,
                token,
                num_experts,
                scaling_factor,
                TOP_K,
                RENORMALIZE,
            )
    elif (expert >= 0) & (expert < num_local_experts):
        # Gate and up rows in turn, each in SLICES slices.
        i = tl.arange(0, BLOCK_N)[:, None]
        row = (2 * expert.to(tl.int64) + i // SLICES % 2) * N + block * OUT_N + i // SLICES // 2
        DEPTH: tl.constexpr = K // SLICES
        y = _multiply(
            (w_ptr, scale_ptr, max_scale_ptr),
            row,
            i % SLICES * DEPTH,
            x_ptr + token * x_stride,
            K,
            SLICES,
            DEPTH,
            METHOD,
            BLOCK_M,
            BLOCK_K,
            NUM_STAGES,
        )
        y = swiglu_tile(_sum_parts(y, True, SLICES), swiglu_limit)
        column = block * OUT_N + tl.arange(0, OUT_N)[None, :]
        tl.store(hidden_ptr + (token * TOP_K + choice) * N + column, y)


@triton.jit(do_not_specialize=["first_expert"])
def _down_combine_kernel(
    hidden_ptr,
    topk_weights_ptr,
    topk_ids_ptr,
    shared_ptr,
    w_ptr,
    scale_ptr,
    max_scale_ptr,
    out_ptr,
    num_local_experts,
    first_expert,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    METHOD: tl.constexpr,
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
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * N + column).to(tl.float32)
    row = (
        tl.where(is_local, expert, 0).to(tl.int64) * N + tl.program_id(0) * OUT_N + i // BLOCK_TOP_K
    )
    y = _multiply(
        (w_ptr, scale_ptr, max_scale_ptr),
        row,
        0,
        hidden_ptr + token * TOP_K * K,
        K,
        TOP_K,
        K,
        METHOD,
        BLOCK_M,
        BLOCK_K,
        NUM_STAGES,
    )
    total += _sum_parts(y * factor, is_local & (i % BLOCK_TOP_K < TOP_K), BLOCK_TOP_K)
    tl.store(out_ptr + token * N + column, total)


def route_up_triton(
    gpu: Gpu,
    x: torch.Tensor,
    logits: torch.Tensor,
    gate: Gate,
    weights: ExpertWeights,
    token_ids: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> Routed:
    """BF16 x [tokens, hidden size], whose rows may be strided, and float32 logits. One launch."""
    route.check_arguments(logits, gate, token_ids, is_padding)
    (num_tokens, num_experts), w13 = logits.shape, weights.w13
    n, k = weights.intermediate_size, weights.hidden_size
    checks.shaped("x", x, torch.bfloat16, num_tokens, k)
    checks.contiguous_rows(x=x)
    checks.contiguous(w13=w13.values)
    tile = tiles.pick(gpu.tiles.experts_token_up, k)
    gemm = plan.gemm(gpu, w13.format, k, tile, tile.slices)
    block_n = math.gcd(tile.block_n, 2 * n * gemm.slices)
    out = Routed(
        logits.new_empty(num_tokens, gate.top_k, n),
        logits.new_empty(num_tokens, gate.top_k),
        logits.new_empty(num_tokens, gate.top_k, dtype=torch.int32),
    )
    _route_up_kernel[2 * n * gemm.slices // block_n + 1, gate.top_k, num_tokens](
        x_ptr=x,
        x_stride=x.stride(0),
        logits_ptr=logits,
        bias_ptr=gate.bias,
        tid2eid_ptr=gate.tid2eid,
        token_ids_ptr=None if gate.tid2eid is None else token_ids,
        is_padding_ptr=is_padding,
        w_ptr=w13.values,
        scale_ptr=w13.scales,
        max_scale_ptr=w13.max_scales,
        hidden_ptr=out.hidden,
        topk_weights_ptr=out.topk_weights,
        topk_ids_ptr=out.topk_ids,
        num_experts=num_experts,
        num_local_experts=weights.num_local_experts,
        first_expert=weights.first_expert,
        vocab_size=0 if gate.tid2eid is None else len(gate.tid2eid),
        scaling_factor=gate.routed_scaling_factor,
        swiglu_limit=weights.swiglu_limit,
        N=n,
        K=k,
        TOP_K=gate.top_k,
        RENORMALIZE=gate.renormalize,
        METHOD=gemm.method,
        BLOCK_TOP_K=dims.next_power_of_2(gate.top_k),
        BLOCK_E=dims.next_power_of_2(num_experts),
        BLOCK_M=tile.block_m,
        BLOCK_N=block_n,
        BLOCK_K=gemm.block_k,
        SLICES=gemm.slices,
        NUM_STAGES=tile.num_stages,
        num_warps=tile.num_warps,
    )
    return out


def down_combine_triton(
    gpu: Gpu, routed: Routed, weights: ExpertWeights, shared_output: torch.Tensor | None = None
) -> torch.Tensor:
    """Contiguous inputs, with up to eight choices a token. One launch."""
    (num_tokens, top_k), w2 = routed.topk_ids.shape, weights.w2
    n, k = weights.hidden_size, weights.intermediate_size
    checks.shaped("hidden", routed.hidden, torch.float32, num_tokens, top_k, k)
    checks.contiguous(**routed._asdict(), shared_output=shared_output, w2=w2.values)
    if top_k > _MAX_TOP_K:
        raise ValueError(f"a token may have up to {_MAX_TOP_K} choices, not {top_k}")
    tile = tiles.pick(gpu.tiles.experts_token_down, k)
    gemm, block_top_k = plan.gemm(gpu, w2.format, k, tile), dims.next_power_of_2(top_k)
    block_n = math.gcd(tile.block_n, n * block_top_k)
    out = routed.hidden.new_empty(num_tokens, n, dtype=torch.bfloat16)
    _down_combine_kernel[n * block_top_k // block_n, num_tokens](
        hidden_ptr=routed.hidden,
        topk_weights_ptr=routed.topk_weights,
        topk_ids_ptr=routed.topk_ids,
        shared_ptr=shared_output,
        w_ptr=w2.values,
        scale_ptr=w2.scales,
        max_scale_ptr=w2.max_scales,
        out_ptr=out,
        num_local_experts=weights.num_local_experts,
        first_expert=weights.first_expert,
        N=n,
        K=k,
        TOP_K=top_k,
        METHOD=gemm.method,
        BLOCK_TOP_K=block_top_k,
        BLOCK_M=tile.block_m,
        BLOCK_N=block_n,
        BLOCK_K=gemm.block_k,
        NUM_STAGES=tile.num_stages,
        num_warps=tile.num_warps,
    )
    return out
