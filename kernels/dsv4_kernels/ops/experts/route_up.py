"""Route a token or two, and run their experts' gate and up projections. See `by_token`."""

import math

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops import route
from dsv4_kernels.ops.experts import by_token, gemm_step, plan
from dsv4_kernels.ops.experts.by_token import Routed, RoutedPtrs
from dsv4_kernels.ops.experts.reference import ExpertWeights
from dsv4_kernels.ops.route import Gate
from dsv4_kernels.swiglu import swiglu_reference, swiglu_tile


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
    for pair, expert in enumerate(by_token.local_ids(topk_ids, weights)[0]):
        y = weights.w13.of_expert(expert).dequantize() @ x[pair // gate.top_k].float()
        hidden[pair] = swiglu_reference(y, weights.swiglu_limit)
    return Routed(hidden.unflatten(0, topk_ids.shape), topk_weights, topk_ids)


@triton.jit(
    do_not_specialize=["first_expert"],
    do_not_specialize_on_alignment=["token_ids_ptr", "is_padding_ptr"],
)
def _route_up_kernel(
    x_ptr,
    x_stride,
    logits_ptr,
    gate,
    token_ids_ptr,
    is_padding_ptr,
    weight,
    out,
    num_local_experts,
    first_expert,
    swiglu_limit,
    method,
    tile,
):
    """x [tokens, K] by w [experts, 2 * N, K] to hidden [tokens, TOP_K, N].

    Grid: (blocks of N + 1, TOP_K, tokens). Every program routes its token, as far as its own
    choice. That costs less than a launch. One more program of the last choice stores the routing.
    """
    N: tl.constexpr = weight.N
    SLICES: tl.constexpr = tile.SLICES
    OUT_N: tl.constexpr = tile.BLOCK_N // SLICES // 2
    block, choice, token = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    logits_ptr += token * gate.num_experts
    ids = route.choose(gate, logits_ptr, token_ids_ptr, token, choice + 1)
    expert = tl.sum(tl.where(tl.arange(0, gate.BLOCK_TOP_K) == choice, ids, 0)) - first_expert
    if block == N // OUT_N:
        if choice == gate.TOP_K - 1:
            route.store_choices(
                gate, ids, logits_ptr, is_padding_ptr, out.topk_weights_ptr, out.topk_ids_ptr, token
            )
    elif (expert >= 0) & (expert < num_local_experts):
        # The tile takes gate and up rows in turn, each in SLICES slices of K.
        i = tl.arange(0, tile.BLOCK_N)[:, None]
        row = (2 * expert.to(tl.int64) + i // SLICES % 2) * N + block * OUT_N + i // SLICES // 2
        first_k = i % SLICES * (weight.K // SLICES)
        y = by_token.multiply(weight, row, first_k, x_ptr + token * x_stride, SLICES, method, tile)
        y = swiglu_tile(by_token.sum_parts(y, True, SLICES), swiglu_limit)
        column = block * OUT_N + tl.arange(0, OUT_N)[None, :]
        tl.store(out.hidden_ptr + (token * gate.TOP_K + choice) * N + column, y)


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
    w13.check_layout()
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
        gate=route.kernel_gate(gate, num_experts),
        token_ids_ptr=None if gate.tid2eid is None else token_ids,
        is_padding_ptr=is_padding,
        weight=gemm_step.matrices(w13, n, k),
        out=RoutedPtrs(*out),
        num_local_experts=weights.num_local_experts,
        first_expert=weights.first_expert,
        swiglu_limit=weights.swiglu_limit,
        method=gemm.method,
        tile=gemm.fitted(tile, block_n),
        **gpu.launch_options(tile),
    )
    return out
