"""All that a sublayer waits for, where the pre mix is delayed. Its own mixes can run beside it."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, tiles
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.mhc import post
from dsv4_kernels.ops.mhc.pre import store_input
from dsv4_kernels.ops.mhc.reference import Residual
from dsv4_kernels.tl_dims import HC_MULT


@triton.jit
def _input_kernel(
    y_ptr,
    states_ptr,
    post_mix_ptr,
    res_mix_ptr,
    pre_mix_ptr,
    norm_ptr,
    out_ptr,
    x_ptr,
    norm_eps,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """states [tokens, 4, hidden size] to the new ones, and to x. Grid: (tokens,)."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    mask, offs = channel < HIDDEN_SIZE, token * HC_MULT * HIDDEN_SIZE + channel
    old, norm = (), None
    for i in tl.static_range(HC_MULT):
        old += (tl.load(states_ptr + offs + i * HIDDEN_SIZE, mask, 0.0),)
    if y_ptr is not None:
        y = tl.load(y_ptr + token * HIDDEN_SIZE + channel, mask, 0.0)
        mixes = post.load_mixes(post_mix_ptr, res_mix_ptr, token, True)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + channel, mask, 0.0)
    pre_mix = post.load_pre_mix(pre_mix_ptr, token, True)
    x = tl.zeros((BLOCK_K,), tl.float32)
    for j in tl.static_range(HC_MULT):
        state = old[j]
        if y_ptr is not None:
            state = post.mix(y, old, mixes, j).to(tl.bfloat16)
            tl.store(out_ptr + offs + j * HIDDEN_SIZE, state, mask)
        x = tl.fma(pre_mix[j], state.to(tl.float32), x)
    store_input(x_ptr + token * HIDDEN_SIZE, x, norm, norm_eps, HIDDEN_SIZE)


def mhc_input_triton(
    gpu: Gpu,
    y: torch.Tensor | None,
    residual: Residual,
    pre_mix: torch.Tensor,
    norm: torch.Tensor | None,
    norm_eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Contiguous BF16 y [tokens, hidden size] to an x of that shape, and the states. One launch."""
    states, post_mix, res_mix = residual
    checks.shaped("states", states, torch.bfloat16, None, dims.HC_MULT, None)
    checks.contiguous(y=y, **residual._asdict(), pre_mix=pre_mix, norm=norm)
    num_tokens, _, hidden_size = states.shape
    x = states.new_empty(num_tokens, hidden_size)
    out = states if y is None else torch.empty_like(states)
    _input_kernel[(num_tokens,)](
        y_ptr=y,
        states_ptr=states,
        post_mix_ptr=post_mix,
        res_mix_ptr=res_mix,
        pre_mix_ptr=pre_mix,
        norm_ptr=norm,
        out_ptr=out,
        x_ptr=x,
        norm_eps=norm_eps,
        HIDDEN_SIZE=hidden_size,
        BLOCK_K=dims.next_power_of_2(hidden_size),
        # Those of `delayed_mhc_step`, so that both add a row's squares in the same order.
        num_warps=tiles.pick(gpu.tiles.mhc, num_tokens).gate_num_warps,
    )
    return x, out
