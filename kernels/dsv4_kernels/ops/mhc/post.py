"""mHC's first launch: mix a sublayer's output into the residual, and project the result."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant, tiles
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.mhc.reference import Residual
from dsv4_kernels.tl_dims import HC_MULT

PARTIAL_SIZE = tl.constexpr(32)
"""One split's sums for a token: up to 24 logits, and in the last place its sum of squares."""
MAX_SPLITS = 128

_PROGRAMS_PER_CU = 4  # Untuned.


@triton.jit(do_not_specialize=["num_tokens", "blocks_per_split"])
def _mix_kernel(
    y_ptr,
    states_ptr,
    post_mix_ptr,
    res_mix_ptr,
    out_ptr,
    fn_ptr,
    partials_ptr,
    num_tokens,
    hidden_size,
    blocks_per_split,
    NUM_LOGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """states [tokens, 4, hidden size] to the new ones, and to partials [tokens, splits, 32].

    Grid: (splits of the channels, blocks of tokens). While the new states are in registers, it
    does a split-K GEMM with `fn`, and sums their squares for the norm. Either half may be absent.
    """
    token = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    mask = token < num_tokens
    logit = tl.arange(0, PARTIAL_SIZE)[None, :]
    acc = tl.zeros((BLOCK_M, PARTIAL_SIZE), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    post_mix, res_mix = (), ()
    if y_ptr is not None:
        for i in tl.static_range(HC_MULT):
            post_mix += (tl.load(post_mix_ptr + token * HC_MULT + i, mask, 0.0),)
        for i in tl.static_range(HC_MULT * HC_MULT):
            res_mix += (tl.load(res_mix_ptr + token * (HC_MULT * HC_MULT) + i, mask, 0.0),)
    first = tl.program_id(0) * blocks_per_split
    for block in range(first, tl.minimum(first + blocks_per_split, hidden_size // BLOCK_K)):
        channel = block * BLOCK_K + tl.arange(0, BLOCK_K)
        offs = token * HC_MULT * hidden_size + channel[None, :]
        # Every load comes before the first store, as a compiler may not move a load past one.
        old, fn = (), ()
        for i in tl.static_range(HC_MULT):
            old += (tl.load(states_ptr + offs + i * hidden_size, mask, 0.0),)
            if fn_ptr is not None:
                fn_ptrs = fn_ptr + (logit * HC_MULT + i) * hidden_size + channel[:, None]
                fn += (tl.load(fn_ptrs, logit < NUM_LOGITS, 0.0),)
        if y_ptr is not None:
            y = tl.load(y_ptr + token * hidden_size + channel[None, :], mask, 0.0).to(tl.float32)
        for j in tl.static_range(HC_MULT):
            state = old[j]
            if y_ptr is not None:
                mixed = post_mix[j] * y
                for i in tl.static_range(HC_MULT):
                    mixed += res_mix[i * HC_MULT + j] * old[i].to(tl.float32)
                # Without this select, Triton 3.6 and 3.8 mix a second time in the dot's layout.
                # Remove it when that no longer lengthens this kernel's assembly.
                state = tl.where(mask, mixed, 0.0).to(tl.bfloat16)
                tl.store(out_ptr + offs + j * hidden_size, state, mask)
            if fn_ptr is not None:
                # Two BF16 dots keep 16 bits of the float32 weight, on any matrix unit.
                high = quant.truncate_to_bf16(fn[j])
                low = quant.truncate_to_bf16(fn[j] - high.to(tl.float32))
                acc = tl.dot(state, high, tl.dot(state, low, acc))
                squares += state.to(tl.float32) * state.to(tl.float32)
    if fn_ptr is not None:
        acc = tl.where(logit == PARTIAL_SIZE - 1, tl.sum(squares, 1)[:, None], acc)
        partial = token * tl.num_programs(0) + tl.program_id(0)
        tl.store(partials_ptr + partial * PARTIAL_SIZE + logit, acc, mask)


def post_and_project(
    gpu: Gpu, y: torch.Tensor | None, residual: Residual, fn: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new states, and their partial sums [tokens, splits, 32]. The splits fill the GPU."""
    states, post_mix, res_mix = residual
    checks.shaped("states", states, torch.bfloat16, None, dims.HC_MULT, None)
    checks.contiguous(y=y, states=states, post_mix=post_mix, res_mix=res_mix, fn=fn)
    num_tokens, _, hidden_size = states.shape
    if hidden_size % 128:
        raise ValueError(f"the hidden size must be a multiple of 128, not {hidden_size}")
    tile = tiles.pick(gpu.tiles.mhc, num_tokens)
    m_blocks, k_blocks = cdiv(num_tokens, tile.block_m), hidden_size // tile.block_k
    wanted_splits = min(MAX_SPLITS, cdiv(_PROGRAMS_PER_CU * gpu.compute_units, max(m_blocks, 1)))
    blocks_per_split = cdiv(k_blocks, wanted_splits)
    num_splits = cdiv(k_blocks, blocks_per_split)
    out = states if y is None else torch.empty_like(states)
    partials = states.new_empty(num_tokens, num_splits, PARTIAL_SIZE.value, dtype=torch.float32)
    _mix_kernel[num_splits, m_blocks](
        y_ptr=y,
        states_ptr=states,
        post_mix_ptr=post_mix,
        res_mix_ptr=res_mix,
        out_ptr=out,
        fn_ptr=fn,
        partials_ptr=partials,
        num_tokens=num_tokens,
        hidden_size=hidden_size,
        blocks_per_split=blocks_per_split,
        NUM_LOGITS=0 if fn is None else len(fn),
        BLOCK_M=tile.block_m,
        BLOCK_K=tile.block_k,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out, partials
