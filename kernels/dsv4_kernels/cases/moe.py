"""Cases of the routing and the experts."""

import torch

from dsv4_kernels import dims, quant
from dsv4_kernels.cases.case import (
    BF16,
    EXACT,
    FLOAT32,
    Case,
    Inputs,
    Observed,
    Served,
    one_result,
    tensor_case,
)
from dsv4_kernels.cases.dense import SWIGLU_LIMIT, weight
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.ops.batched_experts import ReceiveBuffer
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.linear import linear_reference
from dsv4_kernels.ops.route import Gate
from dsv4_kernels.released import FLASH
from dsv4_kernels.weights import Weight, WeightFormat, fp4_scale_range

TOP_K = FLASH.num_experts_per_tok
_MAX_COMBINED_TOKENS = 64
_SWIGLU_ERROR = 2**-19
"""Sixteen steps of float32, for a GPU's approximate exponential and reciprocal."""


def route(rng: Rng, num_tokens: int, num_experts: int, kind: str = "bias") -> Inputs:
    logits = rng.floats(num_tokens, num_experts) * 4 - 4
    gate, token_ids, is_padding = Gate(TOP_K, 1.5, renormalize=True), None, None
    if kind == "hash":
        gate = gate._replace(tid2eid=rng.integers(0, num_experts, 50, TOP_K))
        token_ids = rng.integers(-2, 53, num_tokens)
    elif kind == "ties":
        logits, gate = logits.round(), gate._replace(renormalize=False)
        logits[::2, ::3], logits[:1] = torch.nan, torch.nan
        is_padding = rng.floats(num_tokens) > 0.5
    else:
        gate = gate._replace(bias=rng.floats(num_experts))
    if kind == "infinities":
        logits[:, 5], logits[::2, 9], logits[:, 2] = torch.inf, torch.inf, -torch.inf
    return Inputs(
        (logits, gate, token_ids, is_padding, torch.int64 if kind == "ties" else torch.int32),
        lambda got: {"weights": Observed(got[0], FLOAT32), "ids": Observed(got[1], EXACT)},
    )


def expert_weights(
    rng: Rng,
    format: WeightFormat,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    first_expert: int = 0,
) -> ExpertWeights:
    w13 = weight(rng, format, num_experts, 2 * intermediate_size, hidden_size)
    w2 = weight(rng, format, num_experts, hidden_size, intermediate_size)
    return ExpertWeights(w13, w2, SWIGLU_LIMIT, first_expert)


def choices(
    rng: Rng, num_tokens: int, num_local: int, first_expert: int, top_k: int
) -> torch.Tensor:
    """Distinct experts for each token. On a later rank, some are foreign or -1."""
    num_global = num_local + 2 * first_expert
    scores = rng.floats(num_tokens, num_global)
    # The first tokens cover every expert that they can, which fixes the weights read.
    covering = torch.arange(min(num_global, num_tokens * top_k), device=rng.device)
    scores[covering // top_k, rng.permutation(num_global)[covering]] = torch.inf
    ids = scores.topk(min(top_k, num_global)).indices
    return ids - 1 if first_expert else ids


def _with_exact_sums(rng: Rng, x: torch.Tensor, w13: Weight) -> torch.Tensor:
    """Change x and the weights so that even a matrix unit with 14-bit sums adds them exactly.

    Its errors would otherwise flip some FP8 roundings in every row of the down projection's input.
    """
    if w13.format == "fp8":
        assert w13.scales is not None
        # The exponent field becomes 10xx, so the values span four octaves.
        w13.values.bitwise_and_(0b1_0011_111).bitwise_or_(0b0_1000_000)
        w13.scales.mul_(8)
    unit = 2.0 ** rng.integers(-1, 2, len(x), 1)
    # Rounding to FP8 takes the hundredth away again.
    return (x.float().round().clamp(-2, 2) * unit * 1.01).bfloat16()


def _rounding_slack(x: torch.Tensor, ids: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    """How far each output can move where the SwiGLU's last bits decide a rounding to FP8."""
    slack, x = x.new_zeros(*ids.shape, x.shape[1]), quant.round_to_fp8(x)
    for expert in torch.arange(weights.num_local_experts, device=x.device)[:, None]:
        chosen = ids - weights.first_expert == expert
        hidden = weights.hidden(x[chosen.nonzero()[:, 0]], expert)
        low, high = (quant.round_to_fp8(hidden * (1 + e)) for e in (-_SWIGLU_ERROR, _SWIGLU_ERROR))
        w2 = weights.w2.of_expert(expert).dequantize()
        slack[chosen] = ((high - low).abs() @ w2.abs().T).to(slack.dtype)
    return slack


def experts(
    rng: Rng,
    format: WeightFormat,
    num_tokens: int,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    *,
    first_expert: int = 0,
    ep_size: int = 1,
    top_k: int = TOP_K,
    id_dtype: torch.dtype = torch.int32,
    gain: float = 1,
    fp8_activations: bool = False,
    past_4_gib: bool = False,
) -> Inputs:
    ids = choices(rng, num_tokens, num_experts, first_expert, top_k).to(id_dtype)
    is_local = (ids >= first_expert) & (ids < first_expert + num_experts)
    x = rng.normal(num_tokens, hidden_size) * gain
    x[~is_local.any(1)] = torch.nan
    weights = expert_weights(rng, format, num_experts, hidden_size, intermediate_size, first_expert)
    if fp8_activations:
        x = _with_exact_sums(rng, x, weights.w13)

    def observe(outputs: torch.Tensor) -> dict[str, Observed]:
        def scale() -> torch.Tensor:
            rms = outputs[is_local].float().square().mean(1, keepdim=True).sqrt()
            return rms + _rounding_slack(x, ids, weights)[is_local] / BF16

        observed = Observed(outputs[is_local], BF16, scale=scale if fp8_activations else None)
        return {"outputs": observed}

    args = (rng.strided(x, past_4_gib), ids, weights._replace(ep_size=ep_size), fp8_activations)
    return Inputs(args, observe)


def experts_with_odd_scales(rng: Rng) -> Inputs:
    """A group of zeros may carry any scale, and 2**-24 of a row's largest scale still counts."""
    inputs = experts(rng, "fp4", 3, 2, 256, 128)
    x, _, weights, _ = inputs.args
    x[:, -dims.FP4_BLOCK :] = 0
    weights.w13.scales[..., -1] = weights.w13.scales.amin(-1) + 24
    for _, values, scales, max_scales in (weights.w13, weights.w2):
        # Both signs of zero.
        values[..., : dims.FP4_BLOCK], scales[..., 0], scales[..., 1] = 0x80, 254, 0
        max_scales.copy_(fp4_scale_range(values, scales)[1])
    return inputs


def batched_experts(
    rng: Rng,
    format: WeightFormat,
    counts: list[int],
    capacity: int,
    hidden_size: int,
    intermediate_size: int,
    *,
    dispatch: tuple[torch.dtype, float] | None = None,
    expected_m: int | None = None,
    gain: float = 1,
) -> Inputs:
    """`dispatch` is the FP8 type of the arriving rows, and what a group's largest value becomes."""
    rows, scales = rng.normal(sum(counts), hidden_size) * gain, None
    arrived = torch.arange(capacity, device=rng.device) < rng.tensor(counts)[:, None]
    if dispatch is not None:
        dtype, fp8_max = dispatch
        groups = rows.float().unflatten(1, (-1, dims.GEMM_BLOCK))
        row_scales = groups.abs().amax(2) / fp8_max
        rows = (groups / row_scales[..., None]).flatten(1).to(dtype)
        # DeepEP transposes the scales in memory.
        scales = row_scales.new_full((len(counts), row_scales.shape[1], capacity), torch.nan).mT
        scales[arrived] = row_scales
    x = rows.new_empty(len(counts), capacity, hidden_size)
    x.view(torch.uint8).fill_(0xFF)[arrived] = rows.view(torch.uint8)
    out = torch.zeros(x.shape, dtype=torch.bfloat16, device=rng.device)
    received = ReceiveBuffer(
        x,
        scales,
        rng.tensor(counts),
        max_rows=max(capacity * TOP_K, sum(counts)),
        expected_m=expected_m or dims.cdiv(sum(counts), len(counts)),
    )
    weights = expert_weights(rng, format, len(counts), hidden_size, intermediate_size)
    return Inputs((received, weights, out), lambda _: {"outputs": Observed(out[arrived], BF16)})


def combine(
    rng: Rng,
    num_tokens: int,
    hidden_size: int,
    *,
    num_experts: int = 8,
    first_expert: int = 0,
    top_k: int = TOP_K,
    id_dtype: torch.dtype = torch.int32,
    shared: bool = True,
    shared_w2: tuple[WeightFormat, int] | None = None,
    scale_block: int = dims.GEMM_BLOCK,
) -> Inputs:
    """`shared_w2` is the format and the width of the shared expert's down projection."""
    ids = choices(rng, num_tokens, num_experts, first_expert, top_k).to(id_dtype)
    outputs = rng.normal(*ids.shape, hidden_size)
    outputs[(ids < first_expert) | (ids >= first_expert + num_experts)] = torch.nan
    size, w2 = hidden_size, None
    if shared_w2 is not None:
        format, size = shared_w2
        w2 = weight(rng, format, hidden_size, size, scale_block=scale_block)
    x = rng.normal(num_tokens, size) if shared else None
    weights = expert_weights(rng, "bf16", num_experts, 128, 128, first_expert)
    args = (outputs, rng.floats(*ids.shape), ids, weights, x, w2)
    if x is None or w2 is None:
        return one_result(BF16, *args)

    def observe(y: torch.Tensor) -> dict[str, Observed]:
        # The projection is rounded before it is added, and the sum may cancel most of it.
        def scale() -> torch.Tensor:
            rms = y.float().square().mean(-1, keepdim=True).sqrt()
            return torch.maximum(rms, linear_reference(x, w2).abs())

        return {"result": Observed(y, BF16, scale=scale)}

    return Inputs(args, observe)


CASES = [
    tensor_case(route, "160 experts", 9, 160, quick=True),
    tensor_case(route, "hash", 9, 384, "hash", quick=True),
    tensor_case(route, "ties, NaN and padding", 9, 256, "ties"),
    tensor_case(route, "infinities", 4, 256, "infinities"),
    tensor_case(route, "empty", 0, 256),
    *(
        case
        for format in ("fp4", "fp8", "bf16")
        for case in (
            tensor_case(experts, f"{format}, one token", format, 1, 10, 512, 128),
            tensor_case(
                experts,
                f"{format}, clamped",
                format,
                5,
                6,
                128,
                384,
                gain=16,
                quick=format != "bf16",
            ),
            tensor_case(
                experts,
                f"{format}, a later rank",
                format,
                200,
                3,
                256,
                128,
                first_expert=4,
                quick=format == "fp4",
            ),
        )
    ),
    # The products of gate and up are then subnormal in FP16, which gfx90a would flush.
    tensor_case(experts, "small activations", "fp4", 20, 2, 256, 128, gain=0.008),
    Case("experts", "odd scales", experts_with_odd_scales, quick=True),
    tensor_case(experts, "tails of every length", "fp4", 150, 7, 256, 128),
    *(
        tensor_case(
            experts,
            f"{format}, FP8 activations",
            format,
            140,
            2,
            256,
            128,
            gain=4,
            fp8_activations=True,
            quick=format == "fp4",
        )
        for format in ("fp4", "fp8")
    ),
    tensor_case(
        experts,
        "FP8 activations, a later rank",
        "fp4",
        *(90, 3, 128, 640),
        first_expert=4,
        fp8_activations=True,
    ),
    tensor_case(experts, "past 4 GiB", "fp4", 4, 2, 128, 128, past_4_gib=True),
    tensor_case(experts, "empty", "fp4", 0, 4, 128, 128),
    tensor_case(
        batched_experts, "fp4, clamped", "fp4", [3, 0, 40, 1], 40, 256, 128, gain=16, quick=True
    ),
    tensor_case(batched_experts, "bf16", "bf16", [0, 17], 24, 128, 128),
    tensor_case(batched_experts, "an idle rank", "fp8", [0, 0], 8, 128, 128),
    *(
        tensor_case(
            batched_experts,
            f"{format}, dispatched to {fp8_max}",
            format,
            [2, 5],
            8,
            384,
            128,
            dispatch=(dtype, fp8_max),
        )
        for format, dtype, fp8_max in (
            ("fp8", torch.float8_e4m3fn, 448),
            ("fp8", torch.float8_e4m3fn, 240),
            ("fp8", torch.float8_e4m3fnuz, 240),
            ("fp4", torch.float8_e4m3fnuz, 224),
        )
    ),
    tensor_case(combine, "with the shared expert", 5, 1152, quick=True),
    tensor_case(combine, "a later rank", 9, 128, first_expert=4, shared=False),
    tensor_case(combine, "with its down projection", 7, 256, shared_w2=("fp8", 384), quick=True),
    tensor_case(combine, "with a BF16 one", 21, 128, first_expert=4, shared_w2=("bf16", 128)),
    tensor_case(combine, "with a deep one", 3, 128, shared_w2=("fp8", 4096), scale_block=32),
    tensor_case(combine, "empty", 0, 128),
]


def middle_rank(weights: ExpertWeights) -> int:
    """The first expert of a rank that sees the ids of others on both sides."""
    return weights.num_local_experts * (weights.ep_size - 1) // 2


def served_route(
    logits: torch.Tensor,
    gate: Gate,
    token_ids: torch.Tensor,
    is_padding: torch.Tensor | None,
    id_dtype: torch.dtype,
) -> Case:
    def make(rng: Rng) -> Inputs:
        num_tokens, num_experts = logits.shape
        inputs = route(rng, num_tokens, num_experts)
        random_logits, with_bias, *_ = inputs.args
        random_gate, random_ids = gate._replace(bias=with_bias.bias), None
        if gate.tid2eid is not None:
            random_gate = gate._replace(tid2eid=rng.integers(0, num_experts, *gate.tid2eid.shape))
            random_ids = rng.integers(0, len(gate.tid2eid), num_tokens, dtype=token_ids.dtype)
        padding = None if is_padding is None else rng.floats(num_tokens) > 0.5
        return inputs._replace(args=(random_logits, random_gate, random_ids, padding, id_dtype))

    name = "bias" if gate.tid2eid is None else "hash"
    return Case("route", name if is_padding is None else f"{name}, padded", make)


def sizes(weights: ExpertWeights) -> tuple[int, int, int]:
    return weights.num_local_experts, weights.hidden_size, weights.intermediate_size


def _served_experts(
    x: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertWeights, fp8_activations: bool
) -> Case:
    format = weights.w2.format
    return tensor_case(
        experts,
        f"{format}, FP8 activations" if fp8_activations else format,
        format,
        len(x),
        *sizes(weights),
        first_expert=middle_rank(weights),
        ep_size=weights.ep_size,
        top_k=topk_ids.shape[1],
        id_dtype=topk_ids.dtype,
        gain=4,
        fp8_activations=fp8_activations,
    )


def _served_batched_experts(
    received: ReceiveBuffer, weights: ExpertWeights, _: torch.Tensor
) -> Case:
    format = weights.w2.format
    dtype = received.rows.dtype
    num_experts, capacity, hidden_size = received.rows.shape
    # Experts that get nothing, the expected rows, and twice that.
    counts = [min((i + 1) % 3 * received.expected_m, capacity) for i in range(num_experts)]
    return tensor_case(
        batched_experts,
        format,
        format,
        counts,
        capacity,
        hidden_size,
        weights.intermediate_size,
        dispatch=None if received.scales is None else (dtype, torch.finfo(dtype).max),
        expected_m=received.expected_m,
        gain=4,
    )


def _served_combine(
    outputs: torch.Tensor,
    _: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: ExpertWeights,
    shared: torch.Tensor | None,
    shared_w2: Weight | None,
) -> Case:
    num_tokens, top_k, hidden_size = outputs.shape
    name = "alone" if shared is None else "with the shared expert"
    return tensor_case(
        combine,
        f"{name}'s down projection" if shared_w2 else name,
        num_tokens if shared_w2 else min(num_tokens, _MAX_COMBINED_TOKENS),
        hidden_size,
        num_experts=weights.num_local_experts,
        first_expert=middle_rank(weights),
        top_k=top_k,
        id_dtype=topk_ids.dtype,
        shared=shared is not None,
        shared_w2=shared_w2 and (shared_w2.format, shared_w2.values.shape[1]),
        scale_block=shared_w2.scale_block if shared_w2 else dims.GEMM_BLOCK,
    )


SERVED: Served = {
    "route": served_route,
    "experts": _served_experts,
    "batched_experts": _served_batched_experts,
    "combine": _served_combine,
}
