"""mHC's second launch: from the partial sums to the next sublayer's input and its mixes."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims
from dsv4_kernels.ops.mhc.post import MAX_SPLITS, PARTIAL_SIZE
from dsv4_kernels.ops.mhc.reference import MhcWeights, Residual
from dsv4_kernels.tl_dims import HC_MULT

_PRE, _POST, _RES = (tl.constexpr(kind) for kind in range(3))
# A long batch has few splits, which leaves the registers for Sinkhorn on several tokens at once.
_FEW_SPLITS, _SINKHORN_TOKENS = 8, 16


@triton.jit
def _load_partials(
    partials_ptrs, mask, num_splits, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK_S: tl.constexpr
):
    """[tokens, BLOCK_S, COUNT] of the partial sums."""
    split = tl.arange(0, BLOCK_S)[None, :, None]
    offs = split * PARTIAL_SIZE + FIRST + tl.arange(0, COUNT)[None, None, :]
    return tl.load(
        partials_ptrs[:, None, None] + offs, mask[:, None, None] & (split < num_splits), 0.0
    )


@triton.jit
def _logits(partials_ptrs, mask, num_splits, weights, KIND: tl.constexpr, BLOCK_S: tl.constexpr):
    """[tokens, 4 or 16] logits of one kind. The RMSNorm is applied after the projection."""
    scale_ptr, base_ptr, hidden_size, norm_eps = weights
    COUNT: tl.constexpr = HC_MULT * HC_MULT if KIND == _RES else HC_MULT
    products = _load_partials(partials_ptrs, mask, num_splits, KIND * HC_MULT, COUNT, BLOCK_S)
    squares = _load_partials(partials_ptrs, mask, num_splits, PARTIAL_SIZE - 1, 1, BLOCK_S)
    base = tl.load(base_ptr + KIND * HC_MULT + tl.arange(0, COUNT))[None, :]
    scale = tl.load(scale_ptr + KIND)
    rstd = tl.rsqrt(tl.sum(squares, 1) / (HC_MULT * hidden_size) + norm_eps)
    return tl.sum(products, 1) * rstd * scale + base


@triton.jit
def _normalize(matrix, eps, AXIS: tl.constexpr):
    # rsqrt is one instruction, where a division is a dozen, and forty of these run end to end.
    root = tl.rsqrt(tl.sum(matrix, AXIS, keep_dims=True) + eps)
    return matrix * root * root


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _gate_kernel(
    states_ptr,
    partials_ptr,
    scale_ptr,
    base_ptr,
    norm_ptr,
    norm_eps,
    eps,
    sinkhorn_iters,
    x_ptr,
    post_mix_ptr,
    res_mix_ptr,
    num_tokens,
    hidden_size,
    num_splits,
    BLOCK_K: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """partials [tokens, splits, 32] and states to x [tokens, hidden size] and the two mixes.

    Grid: (blocks of tokens + tokens,). Sinkhorn is a long serial chain, so it has the first
    programs to itself. Each later one sums a token's four states into x, and normalises that.
    """
    sinkhorn_programs = tl.num_programs(0) - num_tokens
    copy = tl.arange(0, HC_MULT)[None, :]
    weights = (scale_ptr, base_ptr, hidden_size, norm_eps)
    if tl.program_id(0) >= sinkhorn_programs:
        token = (tl.program_id(0) - sinkhorn_programs).to(tl.int64)
        channel = tl.arange(0, BLOCK_K)
        channel_mask = channel < hidden_size
        states_ptr += token * HC_MULT * hidden_size
        states = ()
        for i in tl.static_range(HC_MULT):
            states += (tl.load(states_ptr + i * hidden_size + channel, channel_mask, 0.0),)
        if norm_ptr is not None:
            norm = tl.load(norm_ptr + channel, channel_mask, 0.0)
        one = token + tl.arange(0, 1)
        own_ptrs = partials_ptr + one * num_splits * PARTIAL_SIZE
        pre_mix = _logits(own_ptrs, one < num_tokens, num_splits, weights, _PRE, BLOCK_S)
        pre_mix = tl.sigmoid(pre_mix) + eps
        x = tl.zeros((BLOCK_K,), tl.float32)
        for i in tl.static_range(HC_MULT):
            x += tl.sum(tl.where(copy == i, pre_mix, 0.0)) * states[i].to(tl.float32)
        if norm_ptr is not None:
            x = x.to(tl.bfloat16).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x) / hidden_size + norm_eps) * norm.to(tl.float32)
        tl.store(x_ptr + token * hidden_size + channel, x, channel_mask)
    elif post_mix_ptr is not None:
        offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        mask = offs_m < num_tokens
        partials_ptrs = partials_ptr + offs_m * num_splits * PARTIAL_SIZE
        post = _logits(partials_ptrs, mask, num_splits, weights, _POST, BLOCK_S)
        res = _logits(partials_ptrs, mask, num_splits, weights, _RES, BLOCK_S)
        matrix = tl.reshape(res, (BLOCK_M, HC_MULT, HC_MULT))
        matrix = tl.exp(matrix - tl.max(matrix, 2, keep_dims=True))
        matrix = _normalize(_normalize(matrix, 0.0, 2) + eps, eps, 1)
        for _ in range(sinkhorn_iters - 1):
            matrix = _normalize(_normalize(matrix, eps, 2), eps, 1)
        tl.store(
            post_mix_ptr + offs_m[:, None] * HC_MULT + copy, 2 * tl.sigmoid(post), mask[:, None]
        )
        offs = offs_m[:, None] * res.shape[1] + tl.arange(0, res.shape[1])[None, :]
        tl.store(res_mix_ptr + offs, tl.reshape(matrix, res.shape), mask[:, None])


def pre_and_sinkhorn(
    states: torch.Tensor, partials: torch.Tensor, weights: MhcWeights
) -> tuple[torch.Tensor, Residual]:
    """x [tokens, hidden size], from the two results of `post_and_project`."""
    (num_tokens, copies, hidden_size), num_splits = states.shape, partials.shape[1]
    has_few_splits = num_splits <= _FEW_SPLITS
    block_m = _SINKHORN_TOKENS if has_few_splits else 1
    x = states.new_empty(num_tokens, hidden_size)
    post_mix = res_mix = None
    sinkhorn_programs = 0
    if not weights.is_head:
        post_mix = partials.new_empty(num_tokens, copies)
        res_mix = partials.new_empty(num_tokens, copies, copies)
        sinkhorn_programs = dims.cdiv(num_tokens, block_m)
    _gate_kernel[(sinkhorn_programs + num_tokens,)](
        states_ptr=states,
        partials_ptr=partials,
        scale_ptr=weights.scale,
        base_ptr=weights.base,
        norm_ptr=weights.norm,
        norm_eps=weights.norm_eps,
        eps=weights.eps,
        sinkhorn_iters=weights.sinkhorn_iters,
        x_ptr=x,
        post_mix_ptr=post_mix,
        res_mix_ptr=res_mix,
        num_tokens=num_tokens,
        hidden_size=hidden_size,
        num_splits=num_splits,
        BLOCK_K=dims.next_power_of_2(hidden_size),
        BLOCK_S=_FEW_SPLITS if has_few_splits else MAX_SPLITS,
        BLOCK_M=block_m,
        num_warps=8,
    )
    return x, Residual(states, post_mix, res_mix)
