"""The clamped SwiGLU of V4's experts: silu(min(gate, limit)) * clamp(up, -limit, limit)."""

import torch
import triton
import triton.language as tl

from dsv4_kernels.dims import cdiv

_BLOCK = 1024  # Untuned.


def swiglu_reference(x: torch.Tensor, limit: float) -> torch.Tensor:
    """[..., 2 * N], gate first, to [..., N]."""
    gate, up = x.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).to(x.dtype)


@triton.jit
def _activate(gate, up, limit):
    gate = tl.minimum(gate, limit)
    return gate * tl.sigmoid(gate) * tl.minimum(tl.maximum(up, -limit), limit)


@triton.jit
def swiglu_tile(x, limit):
    """Halve a float32 tile whose columns alternate between gate and up."""
    gate, up = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return _activate(gate, up, limit)


@triton.jit
def _swiglu_kernel(x_ptr, out_ptr, N, limit, BLOCK: tl.constexpr):
    """x [tokens, 2 * N] to out [tokens, N], element by element. Grid: (tokens, blocks of N)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptr += token * 2 * N
    gate = tl.load(x_ptr + column, column < N).to(tl.float32)
    up = tl.load(x_ptr + N + column, column < N).to(tl.float32)
    tl.store(out_ptr + token * N + column, _activate(gate, up, limit), column < N)


def swiglu(x: torch.Tensor, limit: float) -> torch.Tensor:
    """`swiglu_reference` for a contiguous matrix, in one launch."""
    size = x.shape[1] // 2
    out = x.new_empty(len(x), size)
    _swiglu_kernel[len(x), cdiv(size, _BLOCK)](x, out, N=size, limit=limit, BLOCK=_BLOCK)
    return out
