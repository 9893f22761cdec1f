"""The second launch of split-KV decode: reduce the splits' partial outputs."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, rope
from dsv4_kernels.batch import Run
from dsv4_kernels.ops.sparse_mla import softmax
from dsv4_kernels.ops.sparse_mla.reference import Queries
from dsv4_kernels.tl_dims import HEAD_DIM

MAX_SPLITS = 64
_TILES = {4: (512, 1), 8: (512, 4), 16: (512, 4), 32: (128, 4), MAX_SPLITS: (64, 4)}
"""From the most splits to a program's channels and warps. Timed on an H100, at 1 to 64 tokens."""
_BY_LENGTH_BLOCK_S = 4
"""Most tokens then need no merge, so there must be few programs."""


@triton.jit(
    do_not_specialize=["first_token", "num_splits"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _merge_kernel(
    partial_out_ptr,
    partial_stats_ptr,
    splits_ptr,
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
    With a `splits_ptr`, each token has its own number of splits, and one with one is done.
    """
    token_in_run, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first_split = token_in_run * num_splits
    if splits_ptr is not None:
        first_split = tl.load(splits_ptr + 2 * token_in_run).to(tl.int64)
        num_splits = tl.load(splits_ptr + 2 * token_in_run + 1)
        if num_splits == 1:
            return
    position, sink = tl.load(positions_ptr + first_token + token_in_run), tl.load(sinks_ptr + head)
    channel = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    m_i, l_i = tl.full((), softmax.INITIAL_M, tl.float32), tl.zeros((), tl.float32)
    y = tl.zeros((1, BLOCK_D), tl.float32)
    for first in range(0, BLOCK_S if splits_ptr is None else num_splits, BLOCK_S):
        split = first + tl.arange(0, BLOCK_S)
        partial = first_split * tl.num_programs(1) + head * num_splits + split
        m_splits = tl.load(partial_stats_ptr + 2 * partial, split < num_splits, softmax.INITIAL_M)
        l_splits = tl.load(partial_stats_ptr + 2 * partial + 1, split < num_splits, 0.0)
        acc_ptrs = partial_out_ptr + partial[:, None] * HEAD_DIM + channel
        acc = tl.load(acc_ptrs, (split < num_splits)[:, None], 0.0)
        m_next = tl.maximum(m_i, tl.max(m_splits))
        alpha, earlier = tl.exp2(m_splits - m_next), tl.exp2(m_i - m_next)
        m_i, l_i = m_next, l_i * earlier + tl.sum(l_splits * alpha)
        # A split with no keys wrote no output.
        terms = tl.where(l_splits[:, None] > 0, acc * alpha[:, None], 0.0)
        y = y * earlier + tl.sum(terms, 0)[None, :]
    y *= softmax.output_scale(m_i, l_i, sink)
    if tl.program_id(2) == HEAD_DIM // BLOCK_D - 1:
        y = rope.rotate_tile(y, cos_sin_ptr, position, INVERSE=True)
    tl.store(out_ptr + (first_token + token_in_run) * out_stride + head * HEAD_DIM + channel, y)


def merge_splits(
    partial_out: torch.Tensor,
    partial_stats: torch.Tensor,
    splits: int | torch.Tensor,
    queries: Queries,
    run: Run,
    out: torch.Tensor,
) -> None:
    """From each split's output, m_i and l_i to the run's rows of `out`.

    `splits` is how many every token has, or else `_Outputs.splits_ptr`.
    """
    num_tokens, num_heads = run.stop - run.start, len(queries.sinks)
    num_splits, table = (splits, None) if isinstance(splits, int) else (_BY_LENGTH_BLOCK_S, splits)
    block_s = next(size for size in _TILES if num_splits <= size)
    block_d, num_warps = _TILES[block_s]
    _merge_kernel[num_tokens, num_heads, dims.HEAD_DIM // block_d](
        partial_out_ptr=partial_out,
        partial_stats_ptr=partial_stats,
        splits_ptr=table,
        sinks_ptr=queries.sinks,
        positions_ptr=queries.positions,
        cos_sin_ptr=queries.cos_sin_cache,
        out_ptr=out,
        out_stride=out.stride(0),
        first_token=run.start,
        num_splits=num_splits,
        BLOCK_S=block_s,
        BLOCK_D=block_d,
        num_warps=num_warps,
    )
