"""mHC's first launch: mix a sublayer's output into the residual, and project the result."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant
from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.mhc.reference import Residual
from dsv4_kernels.tiles.mhc import MhcTile
from dsv4_kernels.tl_dims import HC_MULT

PARTIAL_SIZE = constant(32)
"""One split's sums for a token: up to 24 logits, and in the last place its sum of squares."""

_START_STEPS = 1  # What a program costs besides its loop, in steps of that loop. Untuned.


class Collapse(NamedTuple):
    """With a pre mix that is already known, the states are summed while they are in registers."""

    pre_mix: torch.Tensor
    """float32 [tokens, 4]."""
    x: torch.Tensor
    """BF16 [tokens, hidden size], to be written."""


@triton.jit
def load_pre_mix(pre_mix_ptr, token, mask):
    pre_mix = ()
    for i in tl.static_range(HC_MULT):
        pre_mix += (tl.load(pre_mix_ptr + token * HC_MULT + i, mask, 0.0),)
    return pre_mix


@triton.jit
def load_mixes(post_mix_ptr, res_mix_ptr, token, mask):
    """Tuples of 4 and of 16 weights, each with the shape of `token`."""
    post_mix, res_mix = (), ()
    for i in tl.static_range(HC_MULT):
        post_mix += (tl.load(post_mix_ptr + token * HC_MULT + i, mask, 0.0),)
    for i in tl.static_range(HC_MULT * HC_MULT):
        res_mix += (tl.load(res_mix_ptr + token * (HC_MULT * HC_MULT) + i, mask, 0.0),)
    return post_mix, res_mix


@triton.jit
def mix(y, old, mixes, COPY: tl.constexpr):
    """One of the four new states, in float32. Explicit FMAs round alike in every kernel."""
    post_mix, res_mix = mixes
    mixed = post_mix[COPY] * y.to(tl.float32)
    for i in tl.static_range(HC_MULT):
        mixed = tl.fma(res_mix[i * HC_MULT + COPY], old[i].to(tl.float32), mixed)
    return mixed


@triton.jit
def _side_by_side(states):
    """Four [m, k] tiles as one [m, 4 * k]."""
    joined = tl.join(tl.join(states[0], states[2]), tl.join(states[1], states[3]))
    return tl.reshape(tl.permute(joined, (0, 2, 3, 1)), (joined.shape[0], 4 * joined.shape[1]))


@triton.jit(do_not_specialize=["num_tokens"])
def _mix_kernel(
    y_ptr,
    states_ptr,
    post_mix_ptr,
    res_mix_ptr,
    out_ptr,
    fn_ptr,
    partials_ptr,
    pre_mix_ptr,
    x_ptr,
    num_tokens,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
):
    """states [tokens, 4, hidden size] to the new ones, and to partials [tokens, splits, 32].

    Grid: (splits of the channels, blocks of tokens). While the new states are in registers, it
    does a split-K GEMM with `fn`, and sums their squares for the norm. Either half may be absent.
    The splits take blocks of channels in turn, so that together they read whole rows.
    """
    split, num_splits = tl.program_id(0), tl.num_programs(0)
    first = tl.program_id(1).to(tl.int64) * BLOCK_M
    row = tl.arange(0, BLOCK_M)[:, None]
    mask = row < num_tokens - tl.program_id(1) * BLOCK_M
    states_ptr += first * HC_MULT * HIDDEN_SIZE
    out_ptr += first * HC_MULT * HIDDEN_SIZE
    if y_ptr is not None:
        y_ptr += first * HIDDEN_SIZE
        mixes = load_mixes(post_mix_ptr, res_mix_ptr, first + row, mask)
    if x_ptr is not None:
        x_ptr += first * HIDDEN_SIZE
        pre_mix = load_pre_mix(pre_mix_ptr, first + row, mask)
    logit = tl.arange(0, PARTIAL_SIZE)[None, :]
    acc_high = tl.zeros((BLOCK_M, PARTIAL_SIZE), tl.float32)
    acc_low = tl.zeros((BLOCK_M, PARTIAL_SIZE), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for step in range(1 if ONE_BLOCK else tl.cdiv(HIDDEN_SIZE // BLOCK_K - split, num_splits)):
        start = (step * num_splits + split) * BLOCK_K
        channel = start + tl.arange(0, BLOCK_K)[None, :]
        offs = row * HC_MULT * HIDDEN_SIZE + channel
        # Every load comes before the first store, as a compiler may not move a load past one.
        if fn_ptr is not None:
            k = tl.arange(0, HC_MULT * BLOCK_K)[:, None]
            fn_offs = (logit * HC_MULT + k // BLOCK_K) * HIDDEN_SIZE + start + k % BLOCK_K
            fn = tl.load(fn_ptr + fn_offs, logit < NUM_LOGITS, 0.0)
        states = ()
        for i in tl.static_range(HC_MULT):
            states += (tl.load(states_ptr + offs + i * HIDDEN_SIZE, mask, 0.0),)
        if y_ptr is not None:
            y = tl.load(y_ptr + row * HIDDEN_SIZE + channel, mask, 0.0)
            old, states = states, ()
            for j in tl.static_range(HC_MULT):
                # Without this select, Triton 3.6 and 3.8 mix a second time in the dot's layout.
                # Remove it when that no longer lengthens this kernel's assembly.
                states += (tl.where(mask, mix(y, old, mixes, j), 0.0).to(tl.bfloat16),)
                tl.store(out_ptr + offs + j * HIDDEN_SIZE, states[j], mask)
        if x_ptr is not None:
            total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
            for j in tl.static_range(HC_MULT):
                total = tl.fma(pre_mix[j], states[j].to(tl.float32), total)
            tl.store(x_ptr + row * HIDDEN_SIZE + channel, total, mask)
        if fn_ptr is not None:
            for j in tl.static_range(HC_MULT):
                squares += states[j].to(tl.float32) * states[j].to(tl.float32)
            # Two BF16 dots keep 16 bits of the float32 weight, on any matrix unit. These selects
            # likewise keep every wave from splitting all of `fn` for itself.
            high = quant.truncate_to_bf16(fn)
            low = quant.truncate_to_bf16(fn - high.to(tl.float32))
            high = tl.where(logit < NUM_LOGITS, high, tl.zeros_like(high))
            low = tl.where(logit < NUM_LOGITS, low, tl.zeros_like(low))
            x = _side_by_side(states)
            acc_high, acc_low = tl.dot(x, high, acc_high), tl.dot(x, low, acc_low)
    if fn_ptr is not None:
        sums = tl.where(logit == PARTIAL_SIZE - 1, tl.sum(squares, 1)[:, None], acc_high + acc_low)
        partial = (first + row) * num_splits + split
        tl.store(partials_ptr + partial * PARTIAL_SIZE + logit, sums, mask)


@triton.jit
def _mix_token_kernel(
    y_ptr,
    states_ptr,
    post_mix_ptr,
    res_mix_ptr,
    out_ptr,
    fn_ptr,
    partials_ptr,
    pre_mix_ptr,
    x_ptr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`_mix_kernel` for very few tokens, with no matrix unit and so no trip through LDS.

    Grid: (blocks of channels, fours of logits, tokens). Splitting the logits too fills the GPU
    with few partials. Each four mixes the states again, and only the first stores them.
    """
    token = tl.program_id(2).to(tl.int64)
    logit = tl.program_id(1) * HC_MULT + tl.arange(0, HC_MULT)
    channel = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    # A row for each logit, in vectors of four, gives the states the same layout as `fn`.
    channel = tl.max_contiguous(channel + tl.zeros((HC_MULT, 1), tl.int32), (1, 4))
    mask = channel < HIDDEN_SIZE
    offs = token * HC_MULT * HIDDEN_SIZE + channel
    fn, old = (), ()
    for i in tl.static_range(HC_MULT):
        fn += (tl.load(fn_ptr + (logit[:, None] * HC_MULT + i) * HIDDEN_SIZE + channel, mask, 0.0),)
    for i in tl.static_range(HC_MULT):
        old += (tl.load(states_ptr + offs + i * HIDDEN_SIZE, mask, 0.0),)
    if y_ptr is not None:
        y = tl.load(y_ptr + token * HIDDEN_SIZE + channel, mask, 0.0)
        mixes = load_mixes(post_mix_ptr, res_mix_ptr, token, True)
    if x_ptr is not None:
        pre_mix = load_pre_mix(pre_mix_ptr, token, True)
    total = tl.zeros((HC_MULT, BLOCK_K), tl.float32)
    products = tl.zeros((HC_MULT, BLOCK_K), tl.float32)
    squares = tl.zeros((HC_MULT, BLOCK_K), tl.float32)
    for j in tl.static_range(HC_MULT):
        state = old[j]
        if y_ptr is not None:
            state = mix(y, old, mixes, j).to(tl.bfloat16)
            tl.store(out_ptr + offs + j * HIDDEN_SIZE, state, mask & (logit[:, None] == j))
        products += state.to(tl.float32) * fn[j]
        squares += state.to(tl.float32) * state.to(tl.float32)
        if x_ptr is not None:
            total = tl.fma(pre_mix[j], state.to(tl.float32), total)
    if x_ptr is not None:
        tl.store(x_ptr + token * HIDDEN_SIZE + channel, total, mask & (logit[:, None] == 0))
    partials_ptr += (token * tl.num_programs(0) + tl.program_id(0)) * PARTIAL_SIZE
    tl.store(partials_ptr + logit, tl.sum(products, 1))
    if tl.program_id(1) == 0:
        tl.store(partials_ptr + PARTIAL_SIZE - 1 + logit, tl.sum(squares, 1), logit == 0)


@functools.cache
def _best_splits(m_blocks: int, k_blocks: int, slots: int, max_splits: int) -> int:
    """The number that ends soonest, if the GPU runs `slots` programs at a time."""

    def steps(num_splits: int) -> int:
        return cdiv(m_blocks * num_splits, slots) * (_START_STEPS + cdiv(k_blocks, num_splits))

    return min(range(1, min(k_blocks, max_splits) + 1), key=steps)


def post_and_project(
    gpu: Gpu,
    tile: MhcTile,
    y: torch.Tensor | None,
    residual: Residual,
    fn: torch.Tensor | None,
    collapse: Collapse | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new states, and their partial sums [tokens, splits, 32]. The splits fill the GPU."""
    states, post_mix, res_mix = residual
    checks.shaped("states", states, torch.bfloat16, None, dims.HC_MULT, None)
    checks.contiguous(y=y, states=states, post_mix=post_mix, res_mix=res_mix, fn=fn)
    num_tokens, _, hidden_size = states.shape
    if hidden_size % 128:
        raise ValueError(f"the hidden size must be a multiple of 128, not {hidden_size}")
    pre_mix, x = collapse or (None, None)
    checks.contiguous(pre_mix=pre_mix)
    out = states if y is None else torch.empty_like(states)
    arguments = {
        "y_ptr": y,
        "states_ptr": states,
        "post_mix_ptr": post_mix,
        "res_mix_ptr": res_mix,
        "out_ptr": out,
        "fn_ptr": fn,
        "pre_mix_ptr": pre_mix,
        "x_ptr": x,
        "HIDDEN_SIZE": hidden_size,
        "num_stages": tile.num_stages,
        **gpu.launch_options(tile),
    }

    def new_partials(num_splits: int) -> torch.Tensor:
        return states.new_empty(num_tokens, num_splits, PARTIAL_SIZE.value, dtype=torch.float32)

    if tile.block_m == 1:
        assert fn is not None
        block_k = max(tile.block_k, dims.next_power_of_2(cdiv(hidden_size, tile.max_splits)))
        partials = new_partials(cdiv(hidden_size, block_k))
        grid = (partials.shape[1], len(fn) // dims.HC_MULT, num_tokens)
        _mix_token_kernel[grid](**arguments, partials_ptr=partials, BLOCK_K=block_k)
        return out, partials
    m_blocks, k_blocks = cdiv(num_tokens, tile.block_m), hidden_size // tile.block_k
    has_one_block = tile.programs_per_cu is None and k_blocks <= tile.max_splits
    num_splits = k_blocks
    if not has_one_block:
        slots = (tile.programs_per_cu or 1) * gpu.compute_units
        num_splits = _best_splits(m_blocks, k_blocks, slots, tile.max_splits)
    partials = new_partials(num_splits)
    _mix_kernel[num_splits, m_blocks](
        **arguments,
        partials_ptr=partials,
        num_tokens=num_tokens,
        NUM_LOGITS=0 if fn is None else len(fn),
        BLOCK_M=tile.block_m,
        BLOCK_K=tile.block_k,
        ONE_BLOCK=has_one_block,
    )
    return out, partials
