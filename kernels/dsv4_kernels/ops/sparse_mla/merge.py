"""The second launch of split-KV decode: reduce the splits' partial outputs."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, rope
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.reference import Queries
from dsv4_kernels.tl_dims import HEAD_DIM

MAX_SPLITS = 64
_TILES = {4: (512, 1), 8: (512, 4), 32: (128, 4), MAX_SPLITS: (64, 4)}
"""From the most splits to a program's channels and warps. Timed on an H100, at 1 to 64 tokens."""


@triton.jit(
    do_not_specialize=["first_token", "num_splits"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _merge_kernel(
    partial_out_ptr,
    partial_stats_ptr,
    sinks_ptr,
    positions_ptr,
    cos_sin_ptr,
    out_ptr,
    out_stride,
    first_token,
    num_splits,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """partial_out [tokens, heads, splits, 512] to out. Grid: (tokens, heads, blocks of channels).

    Each split is rescaled to the largest m_i. The sink and the inverse RoPE come last.
    """
    token_in_run, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split = tl.arange(0, BLOCK_S)
    partial = (token_in_run * tl.num_programs(1) + head) * num_splits + split
    m_splits = tl.load(partial_stats_ptr + 2 * partial, split < num_splits, softmax.INITIAL_M)
    l_splits = tl.load(partial_stats_ptr + 2 * partial + 1, split < num_splits, 0.0)
    channel = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    acc_ptrs = partial_out_ptr + partial[:, None] * HEAD_DIM + channel
    acc = tl.load(acc_ptrs, (split < num_splits)[:, None], 0.0)
    position, sink = tl.load(positions_ptr + first_token + token_in_run), tl.load(sinks_ptr + head)
    m_i = tl.max(m_splits)
    alpha = tl.exp2(m_splits - m_i)
    scale = softmax.output_scale(m_i, tl.sum(l_splits * alpha), sink)
    # A split with no keys wrote no output.
    y = tl.sum(tl.where(l_splits[:, None] > 0, acc * alpha[:, None], 0.0), 0)[None, :] * scale
    if tl.program_id(2) == HEAD_DIM // BLOCK_D - 1:
        y = rope.rotate_tile(y, cos_sin_ptr, position, INVERSE=True)
    tl.store(out_ptr + (first_token + token_in_run) * out_stride + head * HEAD_DIM + channel, y)


def merge_splits(
    partial_out: torch.Tensor,
    partial_stats: torch.Tensor,
    queries: Queries,
    first_token: int,
    out: torch.Tensor,
) -> None:
    """From [tokens, heads, splits, 512] and each split's m_i and l_i, to `out[first_token:]`."""
    num_tokens, num_heads, num_splits, _ = partial_out.shape
    block_s = next(size for size in _TILES if num_splits <= size)
    block_d, num_warps = _TILES[block_s]
    _merge_kernel[num_tokens, num_heads, dims.HEAD_DIM // block_d](
        partial_out_ptr=partial_out,
        partial_stats_ptr=partial_stats,
        sinks_ptr=queries.sinks,
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        out_ptr=out,
        out_stride=out.stride(0),
        first_token=first_token,
        num_splits=num_splits,
        BLOCK_S=block_s,
        BLOCK_D=block_d,
        num_warps=num_warps,
    )
