"""Choose each token's experts, by score or from a table of token ids, and weigh them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.dims import next_power_of_2
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant

_EPS = constant(1e-20)
_MAX_LOGIT = constant(torch.finfo(torch.float32).max)
_NO_RANK = constant(-(2**31) + 1)


class Gate(NamedTuple):
    top_k: int
    routed_scaling_factor: float
    renormalize: bool
    bias: torch.Tensor | None = None
    """float32 [experts]. It is added to the scores for the choice, but not for the weights."""
    tid2eid: torch.Tensor | None = None
    """int32 [vocabulary, top_k]: each token id's experts, in a hash-routed layer."""


class KernelGate(NamedTuple):
    """A `Gate`, as the kernels take it."""

    bias_ptr: torch.Tensor | None
    tid2eid_ptr: torch.Tensor | None
    num_experts: int
    vocab_size: int
    scaling_factor: float
    TOP_K: tl.constexpr
    RENORMALIZE: tl.constexpr
    BLOCK_TOP_K: tl.constexpr
    BLOCK_E: tl.constexpr
    """These two blocks hold a token's choices, and its logits."""


def kernel_gate(gate: Gate, num_experts: int) -> KernelGate:
    return KernelGate(
        bias_ptr=gate.bias,
        tid2eid_ptr=gate.tid2eid,
        num_experts=num_experts,
        vocab_size=0 if gate.tid2eid is None else len(gate.tid2eid),
        scaling_factor=gate.routed_scaling_factor,
        TOP_K=constant(gate.top_k),
        RENORMALIZE=constant(gate.renormalize),
        BLOCK_TOP_K=constant(next_power_of_2(gate.top_k)),
        BLOCK_E=constant(next_power_of_2(num_experts)),
    )


def route_reference(
    logits: torch.Tensor,
    gate: Gate,
    token_ids: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    id_dtype: torch.dtype = torch.int32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 topk_weights and topk_ids, both [tokens, top_k]. A score is sqrt(softplus(logit)).

    The lower id wins a tie, a NaN logit scores zero, and infinity counts as the largest float.
    Padding gets the id -1. It also gets no weight, since some transports turn that id into a real
    one.
    """
    scores = torch.nn.functional.softplus(logits.clamp(max=_MAX_LOGIT.value)).sqrt().nan_to_num(0.0)
    if gate.tid2eid is not None:
        assert token_ids is not None
        topk_ids = gate.tid2eid[token_ids.clamp(0, len(gate.tid2eid) - 1)].long()
    else:
        biased = scores if gate.bias is None else scores + gate.bias
        topk_ids = biased.sort(dim=1, descending=True, stable=True).indices[:, : gate.top_k]
    topk_weights = scores.gather(1, topk_ids)
    if gate.renormalize:
        topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + _EPS.value)
    if is_padding is not None:
        topk_ids = topk_ids.masked_fill(is_padding[:, None], -1)
        topk_weights = topk_weights.masked_fill(is_padding[:, None], 0)
    return topk_weights * gate.routed_scaling_factor, topk_ids.to(id_dtype).contiguous()


@triton.jit
def _score(logits):
    """sqrt(softplus(x)), where softplus(x) = max(x, 0) + log(1 + exp(-|x|))."""
    small = tl.exp(-tl.abs(logits))
    # Under 0.01 the sum with 1 loses digits, and three terms of log's series are good to 3e-7.
    tail = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    head = tl.minimum(tl.maximum(logits, 0.0), _MAX_LOGIT)
    return tl.where(logits == logits, tl.sqrt(head + tail), 0.0)


@triton.jit
def choose(gate, logits_ptr, token_ids_ptr, token, count):
    """A token's ids [BLOCK_TOP_K], from its own row of logits. The first `count` are right."""
    choice = tl.arange(0, gate.BLOCK_TOP_K)
    if gate.tid2eid_ptr is not None:
        token_id = tl.minimum(tl.maximum(tl.load(token_ids_ptr + token), 0), gate.vocab_size - 1)
        ids = tl.load(gate.tid2eid_ptr + token_id * gate.TOP_K + choice, choice < gate.TOP_K, 0)
    else:
        expert = tl.arange(0, gate.BLOCK_E)
        biased = _score(tl.load(logits_ptr + expert, expert < gate.num_experts, 0.0))
        if gate.bias_ptr is not None:
            biased += tl.load(gate.bias_ptr + expert, expert < gate.num_experts, 0.0)
        # Rank the scores as integers in the same order: on an H100, a warp reduces those in one
        # instruction.
        bits = biased.to(tl.int32, bitcast=True)
        ranks = tl.where(
            expert < gate.num_experts, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _NO_RANK
        )
        ids = tl.zeros((gate.BLOCK_TOP_K,), tl.int32)
        for i in range(count):
            best = tl.min(tl.where(ranks == tl.max(ranks), expert, gate.BLOCK_E))
            ids = tl.where(choice == i, best, ids)
            ranks = tl.where(expert == best, _NO_RANK, ranks)
    return ids


@triton.jit
def store_choices(gate, ids, logits_ptr, is_padding_ptr, topk_weights_ptr, topk_ids_ptr, token):
    """Weigh the ids of `choose`, and store both."""
    choice = tl.arange(0, ids.shape[0])
    mask = choice < gate.TOP_K
    weights = _score(tl.load(logits_ptr + ids, mask & (ids < gate.num_experts), -float("inf")))
    if gate.RENORMALIZE:
        weights /= tl.sum(weights) + _EPS
    if is_padding_ptr is not None:
        is_padding = tl.load(is_padding_ptr + token)
        ids, weights = tl.where(is_padding, -1, ids), tl.where(is_padding, 0.0, weights)
    tl.store(topk_weights_ptr + token * gate.TOP_K + choice, weights * gate.scaling_factor, mask)
    tl.store(topk_ids_ptr + token * gate.TOP_K + choice, ids, mask)


@triton.jit(do_not_specialize_on_alignment=["token_ids_ptr", "is_padding_ptr"])
def _route_kernel(logits_ptr, gate, token_ids_ptr, is_padding_ptr, topk_weights_ptr, topk_ids_ptr):
    """logits [tokens, experts] to [tokens, TOP_K]. Grid: (tokens,). It repeats an argmax."""
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * gate.num_experts
    ids = choose(gate, logits_ptr, token_ids_ptr, token, gate.TOP_K)
    store_choices(gate, ids, logits_ptr, is_padding_ptr, topk_weights_ptr, topk_ids_ptr, token)


def check_arguments(
    logits: torch.Tensor,
    gate: Gate,
    token_ids: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    checks.shaped("logits", logits, torch.float32, None, None)
    checks.contiguous(logits=logits, token_ids=token_ids, is_padding=is_padding)
    checks.contiguous(bias=gate.bias, tid2eid=gate.tid2eid)
    if gate.tid2eid is not None and token_ids is None:
        raise ValueError("a hash-routed layer needs token ids")


def route_triton(
    gpu: Gpu,
    logits: torch.Tensor,
    gate: Gate,
    token_ids: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    id_dtype: torch.dtype = torch.int32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Contiguous float32 logits [tokens, experts]. One launch, with one warp a token."""
    check_arguments(logits, gate, token_ids, is_padding)
    num_tokens, num_experts = logits.shape
    topk_weights = logits.new_empty(num_tokens, gate.top_k)
    topk_ids = logits.new_empty(num_tokens, gate.top_k, dtype=id_dtype)
    _route_kernel[(num_tokens,)](
        logits_ptr=logits,
        gate=kernel_gate(gate, num_experts),
        token_ids_ptr=None if gate.tid2eid is None else token_ids,
        is_padding_ptr=is_padding,
        topk_weights_ptr=topk_weights,
        topk_ids_ptr=topk_ids,
        num_warps=1,
    )
    return topk_weights, topk_ids
