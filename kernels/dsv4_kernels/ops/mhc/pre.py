"""mHC's second launch: from the partial sums to the next sublayer's input and its mixes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims
from dsv4_kernels.ops.mhc.post import PARTIAL_SIZE
from dsv4_kernels.ops.mhc.reference import MhcWeights, Residual
from dsv4_kernels.ops.mhc.sinkhorn import store_sinkhorn
from dsv4_kernels.tiles.mhc import MhcTile
from dsv4_kernels.tl_dims import HC_MULT


class _Weights(NamedTuple):
    """`MhcWeights` without `fn`, which the first launch has applied."""

    scale_ptr: torch.Tensor
    base_ptr: torch.Tensor
    norm_ptr: torch.Tensor | None
    norm_eps: float
    eps: float
    sinkhorn_iters: int


class _Outputs(NamedTuple):
    x_ptr: torch.Tensor | None
    """None where `mhc_input` has made x."""
    post_mix_ptr: torch.Tensor | None
    res_mix_ptr: torch.Tensor | None
    """The model's head has neither mix."""
    pre_mix_ptr: torch.Tensor | None
    """Where the pre mix is delayed. x then already holds the states' sum."""


@triton.jit
def _load_terms(
    sources, token, mask, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK_S: tl.constexpr
):
    """What COUNT logits of some tokens are made of. Other loads can follow before `_logits`."""
    partials_ptr, num_splits, scale_ptr, base_ptr = sources
    logit = FIRST + tl.arange(0, COUNT)[None, :]
    split = tl.arange(0, BLOCK_S)[None, :, None]
    ptrs = partials_ptr + (token[:, None, None] * num_splits + split) * PARTIAL_SIZE
    present = mask[:, None, None] & (split < num_splits)
    products = tl.load(ptrs + logit[None, :, :], present, 0.0)
    squares = tl.load(ptrs + PARTIAL_SIZE - 1, present, 0.0)
    base = tl.load(base_ptr + logit)
    return products, squares, tl.load(scale_ptr + tl.minimum(logit // HC_MULT, 2)), base


@triton.jit
def _logits(terms, norm_eps, HIDDEN_SIZE: tl.constexpr):
    """[tokens, logits]. The RMSNorm is applied after the projection."""
    products, squares, scale, base = terms
    rstd = tl.rsqrt(tl.sum(squares, 1) / (HC_MULT * HIDDEN_SIZE) + norm_eps)
    return tl.sum(products, 1) * rstd * scale + base


@triton.jit
def store_input(x_ptr, x, norm, norm_eps, HIDDEN_SIZE: tl.constexpr):
    """A token's summed states, padded with zeros, through the norm's weights if there are any."""
    if norm is not None:
        x = x.to(tl.bfloat16).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + norm_eps) * norm.to(tl.float32)
    channel = tl.arange(0, x.shape[0])
    tl.store(x_ptr + channel, x, channel < HIDDEN_SIZE)


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _gate_kernel(
    states_ptr,
    partials_ptr,
    weights,
    out,
    num_tokens,
    num_splits,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """partials [tokens, splits, 32] and states to x [tokens, hidden size] and the two mixes.

    Grid: (blocks of tokens + tokens,). Sinkhorn is a long serial chain, so it has the first
    programs to itself. Each later one sums a token's four states into x, unless the first
    launch has, and normalises that.
    """
    sinkhorn_programs = tl.num_programs(0) - num_tokens
    sources = (partials_ptr, num_splits, weights.scale_ptr, weights.base_ptr)
    if tl.program_id(0) >= sinkhorn_programs:
        # The last tokens come first, while their states are still in the last-level cache.
        token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
        one = token + tl.arange(0, 1)
        NUM_GATES: tl.constexpr = HC_MULT if out.post_mix_ptr is None else 2 * HC_MULT
        terms = _load_terms(sources, one, one < num_tokens, 0, NUM_GATES, BLOCK_S)
        channel = tl.arange(0, BLOCK_K)
        channel_mask = channel < HIDDEN_SIZE
        states_ptr += token * HC_MULT * HIDDEN_SIZE
        if out.pre_mix_ptr is None:
            states = ()
            for i in tl.static_range(HC_MULT):
                states += (tl.load(states_ptr + i * HIDDEN_SIZE + channel, channel_mask, 0.0),)
        elif out.x_ptr is not None:
            x = tl.load(out.x_ptr + token * HIDDEN_SIZE + channel, channel_mask, 0.0)
        norm = None
        if weights.norm_ptr is not None and out.x_ptr is not None:
            norm = tl.load(weights.norm_ptr + channel, channel_mask, 0.0)
        gates = tl.sigmoid(_logits(terms, weights.norm_eps, HIDDEN_SIZE))
        gate = tl.arange(0, NUM_GATES)[None, :]
        if out.post_mix_ptr is not None:
            tl.store(out.post_mix_ptr + (token - 1) * HC_MULT + gate, 2 * gates, gate >= HC_MULT)
        if out.pre_mix_ptr is None:
            x = tl.zeros((BLOCK_K,), tl.float32)
            for i in tl.static_range(HC_MULT):
                weight = tl.sum(tl.where(gate == i, gates, 0.0)) + weights.eps
                x += weight * states[i].to(tl.float32)
        else:
            tl.store(out.pre_mix_ptr + token * HC_MULT + gate, gates + weights.eps, gate < HC_MULT)
        if out.x_ptr is not None:
            store_input(out.x_ptr + token * HIDDEN_SIZE, x, norm, weights.norm_eps, HIDDEN_SIZE)
    elif out.post_mix_ptr is not None:
        tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        mask = tokens < num_tokens
        res_terms = _load_terms(sources, tokens, mask, 2 * HC_MULT, HC_MULT * HC_MULT, BLOCK_S)
        logits = _logits(res_terms, weights.norm_eps, HIDDEN_SIZE)
        res_mix_ptrs = out.res_mix_ptr + tokens * logits.shape[1]
        store_sinkhorn(res_mix_ptrs, mask, logits, weights.eps, weights.sinkhorn_iters)


def pre_and_sinkhorn(
    tile: MhcTile,
    states: torch.Tensor,
    partials: torch.Tensor,
    weights: MhcWeights,
    x: torch.Tensor | None,
    pre_mix: torch.Tensor | None = None,
) -> Residual:
    """Write x [tokens, hidden size], from the two results of `post_and_project`.

    A delayed step has its `pre_mix` written too. Its x, if any, only lacks the norm.
    """
    num_tokens, copies, hidden_size = states.shape
    post_mix = res_mix = None
    sinkhorn_programs = 0
    if not weights.is_head:
        post_mix = partials.new_empty(num_tokens, copies)
        res_mix = partials.new_empty(num_tokens, copies, copies)
        sinkhorn_programs = dims.cdiv(num_tokens, tile.block_sinkhorn)
    _gate_kernel[(sinkhorn_programs + num_tokens,)](
        states_ptr=states,
        partials_ptr=partials,
        weights=_Weights(
            scale_ptr=weights.scale,
            base_ptr=weights.base,
            norm_ptr=weights.norm,
            norm_eps=weights.norm_eps,
            eps=weights.eps,
            sinkhorn_iters=weights.sinkhorn_iters,
        ),
        out=_Outputs(x, post_mix, res_mix, pre_mix),
        num_tokens=num_tokens,
        num_splits=partials.shape[1],
        HIDDEN_SIZE=hidden_size,
        BLOCK_K=dims.next_power_of_2(hidden_size),
        BLOCK_S=tile.max_splits,
        BLOCK_M=tile.block_sinkhorn,
        num_warps=tile.gate_num_warps,
    )
    return Residual(states, post_mix, res_mix)
