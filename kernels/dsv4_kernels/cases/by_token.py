"""Cases of the two ops that serve the experts of a token or two."""

import torch

from dsv4_kernels.cases.case import (
    BF16,
    Case,
    Inputs,
    Observed,
    Served,
    one_result,
    tensor_case,
)
from dsv4_kernels.cases.dense import weight
from dsv4_kernels.cases.moe import (
    TOP_K,
    choices,
    expert_weights,
    middle_rank,
    route,
    served_route,
    sizes,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.dims import GEMM_BLOCK
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.experts.by_token import Routed
from dsv4_kernels.ops.route import Gate
from dsv4_kernels.weights import Weight, WeightFormat


def route_up(
    rng: Rng,
    format: WeightFormat,
    num_tokens: int,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    kind: str = "bias",
    *,
    first_expert: int = 0,
) -> Inputs:
    """`kind` is `route`'s. A later rank has `first_expert` foreign experts on each side."""
    routing = route(rng, num_tokens, num_experts + 2 * first_expert, kind)
    logits, gate, token_ids, is_padding, _ = routing.args
    x = rng.strided(rng.normal(num_tokens, hidden_size) * 4)
    weights = expert_weights(rng, format, num_experts, hidden_size, intermediate_size, first_expert)

    def observe(routed: Routed) -> dict[str, Observed]:
        ids = routed.topk_ids[:, :, None] - first_expert
        hidden = torch.where((ids >= 0) & (ids < num_experts), routed.hidden, 0)
        return routing.observe(routed[1:]) | {"hidden": Observed(hidden, BF16)}

    return Inputs((x, logits, gate, weights, token_ids, is_padding), observe)


def down_combine(
    rng: Rng,
    format: WeightFormat,
    num_tokens: int,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    *,
    first_expert: int = 0,
    top_k: int = TOP_K,
    gain: float = 1,
    shared: bool = True,
    shared_w2: tuple[WeightFormat, int] | None = None,
    scale_block: int = GEMM_BLOCK,
) -> Inputs:
    """`shared_w2` is the format and the width of the shared expert's down projection."""
    ids = choices(rng, num_tokens, num_experts, first_expert, top_k).int()
    hidden = rng.normal(*ids.shape, intermediate_size).float() * gain
    hidden[(ids < first_expert) | (ids >= first_expert + num_experts)] = torch.nan
    weights = expert_weights(rng, format, num_experts, hidden_size, intermediate_size, first_expert)
    routed = Routed(hidden, rng.floats(*ids.shape), ids)
    if shared_w2 is not None:
        shared_format, size = shared_w2
        w2 = weight(rng, shared_format, hidden_size, size, scale_block=scale_block)
        return one_result(BF16, routed, weights, rng.normal(num_tokens, size), w2)
    return one_result(
        BF16, routed, weights, rng.normal(num_tokens, hidden_size) if shared else None, None
    )


CASES = [
    tensor_case(route_up, "fp4", "fp4", 2, 9, 1024, 128, quick=True),
    tensor_case(route_up, "fp8, hash, a later rank", "fp8", 2, 4, 256, 128, "hash", first_expert=2),
    tensor_case(route_up, "bf16, ties, NaN and padding", "bf16", 4, 8, 384, 128, "ties"),
    tensor_case(route_up, "empty", "fp4", 0, 8, 128, 128),
    tensor_case(down_combine, "fp4", "fp4", 2, 9, 256, 384, shared_w2=("fp8", 1152), quick=True),
    tensor_case(
        down_combine, "blocks of 32", "fp4", 1, 7, 128, 128, shared_w2=("fp8", 384), scale_block=32
    ),
    tensor_case(down_combine, "small activations", "fp4", 1, 7, 128, 128, gain=3e-5, shared=False),
    tensor_case(down_combine, "a finished shared output", "fp4", 1, 7, 128, 128),
    tensor_case(
        down_combine, "fp8, a later rank", "fp8", 2, 4, 128, 640, first_expert=3, shared=False
    ),
    tensor_case(
        down_combine,
        "bf16, three choices",
        "bf16",
        1,
        4,
        256,
        128,
        top_k=3,
        shared_w2=("bf16", 128),
    ),
    tensor_case(down_combine, "empty", "fp4", 0, 8, 128, 128),
]


def _served_route_up(
    x: torch.Tensor,
    logits: torch.Tensor,
    gate: Gate,
    weights: ExpertWeights,
    token_ids: torch.Tensor,
    is_padding: torch.Tensor | None,
) -> Case:
    routing = served_route(logits, gate, token_ids, is_padding, torch.int32)
    format, first_expert = weights.w2.format, middle_rank(weights)

    def make(rng: Rng) -> Inputs:
        inputs = route_up(rng, format, len(x), *sizes(weights), first_expert=first_expert)
        random_logits, random_gate, random_ids, padding, _ = routing.make(rng).args
        if padding is not None:
            padding[0] = False
        random_x, _, _, random_weights, *_ = inputs.args
        args = (random_x, random_logits, random_gate, random_weights, random_ids, padding)
        return inputs._replace(args=args)

    return Case("route_up", f"{format}, {routing.name}", make)


def _served_down_combine(
    routed: Routed, weights: ExpertWeights, shared: torch.Tensor | None, shared_w2: Weight | None
) -> Case:
    (num_tokens, top_k), format = routed.topk_ids.shape, weights.w2.format
    return tensor_case(
        down_combine,
        format,
        format,
        num_tokens,
        *sizes(weights),
        first_expert=middle_rank(weights),
        top_k=top_k,
        shared=shared is not None,
        shared_w2=shared_w2 and (shared_w2.format, shared_w2.values.shape[1]),
        scale_block=shared_w2.scale_block if shared_w2 else GEMM_BLOCK,
    )


SERVED: Served = {
    "route_up": _served_route_up,
    "down_combine": _served_down_combine,
}
