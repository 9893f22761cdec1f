"""Choose each token's experts, by score or from a table of token ids, and weigh them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.device import Target

_TINY = tl.constexpr(1e-20)


class Gate(NamedTuple):
    picks: int
    """Experts a token."""
    scale: float
    normalize: bool
    bias: torch.Tensor | None = None
    """float32 [experts]. It sways the choice, but not the weights."""
    table: torch.Tensor | None = None
    """int32 [vocabulary, picks], in a hash-routed layer."""


def route_reference(
    logits: torch.Tensor,
    gate: Gate,
    token_ids: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
    dtype: torch.dtype = torch.int32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 weights and expert ids, both [tokens, picks].

    The lower id wins a tie, a NaN logit scores zero, and `padding` rows get the id -1.
    They also get no weight, since some transports turn that id into a real one.
    """
    scores = torch.nn.functional.softplus(logits).sqrt().nan_to_num(0.0)
    if gate.table is not None:
        assert token_ids is not None
        ids = gate.table[token_ids.clamp(0, len(gate.table) - 1)].long()
    else:
        swayed = scores if gate.bias is None else scores + gate.bias
        ids = swayed.sort(dim=1, descending=True, stable=True).indices[:, : gate.picks]
    weights = scores.gather(1, ids)
    if gate.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + _TINY.value)
    if padding is not None:
        ids = ids.masked_fill(padding[:, None], -1)
        weights = weights.masked_fill(padding[:, None], 0)
    return weights * gate.scale, ids.to(dtype).contiguous()


@triton.jit
def _score(logits):
    # log(1 + small) loses its digits, and the series has converged by then.
    small = tl.exp(-tl.abs(logits))
    tail = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(logits == logits, tl.sqrt(tl.maximum(logits, 0.0) + tail), 0.0)


@triton.jit(do_not_specialize_on_alignment=["token_ids_ptr", "padding_ptr"])
def _route_kernel(
    logits_ptr, bias_ptr, table_ptr, token_ids_ptr, padding_ptr, weights_ptr, ids_ptr,
    experts, vocabulary, scale,
    COUNT: tl.constexpr, NORMALIZE: tl.constexpr, PICKS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * experts
    pick = tl.arange(0, PICKS)
    used = pick < COUNT
    if table_ptr is not None:
        row = tl.minimum(tl.maximum(tl.load(token_ids_ptr + token), 0), vocabulary - 1)
        ids = tl.load(table_ptr + row * COUNT + pick, used, 0)
    else:
        expert = tl.arange(0, EXPERTS)
        swayed = _score(tl.load(logits_ptr + expert, expert < experts, 0.0))
        if bias_ptr is not None:
            swayed += tl.load(bias_ptr + expert, expert < experts, 0.0)
        swayed = tl.where(expert < experts, swayed, -float("inf"))
        ids = tl.zeros((PICKS,), tl.int32)
        for i in tl.static_range(COUNT):
            best = tl.argmax(swayed, 0)
            ids = tl.where(pick == i, best, ids)
            swayed = tl.where(expert == best, -float("inf"), swayed)
    weights = _score(tl.load(logits_ptr + ids, used & (ids < experts), -float("inf")))
    if NORMALIZE:
        weights /= tl.sum(weights) + _TINY
    if padding_ptr is not None:
        padded = tl.load(padding_ptr + token)
        ids, weights = tl.where(padded, -1, ids), tl.where(padded, 0.0, weights)
    tl.store(weights_ptr + token * COUNT + pick, weights * scale, used)
    tl.store(ids_ptr + token * COUNT + pick, ids, used)


def route(
    logits: torch.Tensor,
    gate: Gate,
    token_ids: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
    dtype: torch.dtype = torch.int32,
    *,
    target: Target,
) -> tuple[torch.Tensor, torch.Tensor]:
    checks.shaped("logits", logits, torch.float32, None, None)
    checks.dense(logits=logits, table=gate.table, token_ids=token_ids, padding=padding)
    if gate.table is not None and token_ids is None:
        raise ValueError("a hash-routed layer needs token ids")
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, gate.picks)
    ids = logits.new_empty(tokens, gate.picks, dtype=dtype)
    table, vocabulary = gate.table, 0 if gate.table is None else len(gate.table)
    _route_kernel[(tokens,)](
        logits, gate.bias, table, token_ids if vocabulary else None, padding, weights, ids,
        experts, vocabulary, gate.scale, gate.picks, gate.normalize,
        triton.next_power_of_2(gate.picks), triton.next_power_of_2(experts), num_warps=1,
    )  # fmt: skip
    return weights, ids
