"""The routed experts for a token or two, from the gate's logits to their sum, in two launches.

`route_up` and `down_combine` are the two ops, and this module has what they share.

So few tokens rarely share an expert, so nothing is sorted, and a program serves one token. Its
GEMM has one useful column, and the others take slices of K, or the token's other choices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constant
from dsv4_kernels.ops.experts import gemm_step, staging
from dsv4_kernels.ops.experts.reference import ExpertWeights

MAX_TOP_K = 8
"""The columns of the narrowest tile."""
_COLUMNS = constant(MAX_TOP_K)


class Routed(NamedTuple):
    hidden: torch.Tensor
    """float32 [tokens, top_k, intermediate size]. The rows of skipped experts are undefined."""
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor


class RoutedPtrs(NamedTuple):
    """`Routed`, as the kernels take it."""

    hidden_ptr: torch.Tensor
    topk_weights_ptr: torch.Tensor
    topk_ids_ptr: torch.Tensor


def goes_by_token(gpu: Gpu, num_tokens: int, top_k: int) -> bool:
    return num_tokens <= gpu.tiles.thresholds.max_tokens_by_token and top_k <= MAX_TOP_K


def local_ids(topk_ids: torch.Tensor, weights: ExpertWeights) -> tuple[torch.Tensor, torch.Tensor]:
    """[pairs, 1], where a skipped pair gets some local expert; and which pairs are not skipped."""
    ids = topk_ids.long() - weights.first_expert
    clamped = ids.clamp(0, weights.num_local_experts - 1)
    return clamped.view(-1, 1), ids == clamped


@triton.jit
def _stage(x, method, BLOCK_M: tl.constexpr):
    """float32 [columns, BLOCK_K] in the form of `gemm_step.load_rows`. Spare columns are copies."""
    # Without this select, Triton converts in the dot's layout, where every warp repeats the work.
    x = tl.where(tl.program_id(0) >= 0, x, tl.zeros_like(x))
    x = staging.saturate(x * method.ROW_GAIN, method.ROW_TYPE)
    if x.shape[0] < BLOCK_M:
        copies = tl.broadcast_to(x[None], (BLOCK_M // x.shape[0], x.shape[0], x.shape[1]))
        x = tl.reshape(copies, (BLOCK_M, x.shape[1]))
    if method.NAME == "fp4_words" or method.NAME == "fp4_halves":
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        planes = (tl.trans(first), tl.trans(second), tl.trans(third), tl.trans(fourth))
    else:
        planes = (tl.trans(x),)
    return planes


@triton.jit
def multiply(weight, row, first_k, x_ptr, COUNT: tl.constexpr, method, tile):
    """One slice of K of weight rows [BLOCK_N, 1], from `first_k` on, by x [COUNT, K / SLICES]."""
    BLOCK_K: tl.constexpr = tile.BLOCK_K
    DEPTH: tl.constexpr = weight.K // tile.SLICES
    column = tl.arange(0, _COLUMNS)[:, None]
    x_ptrs = x_ptr + column * DEPTH + tl.arange(0, BLOCK_K)[None, :]
    max_scale = gemm_step.load_max_scale(weight, row)
    acc = tl.zeros((row.shape[0], tile.BLOCK_M), tl.float32)
    next_scales = gemm_step.prefetch_scales(weight, row, first_k, method, BLOCK_K)
    for k in tl.range(0, DEPTH, BLOCK_K, num_stages=tile.NUM_STAGES):
        next_k, scales = first_k + tl.minimum(k + BLOCK_K, DEPTH - BLOCK_K), next_scales
        next_scales = gemm_step.prefetch_scales(weight, row, next_k, method, BLOCK_K)
        x = _stage(tl.load(x_ptrs + k, column < COUNT, 0.0).to(tl.float32), method, tile.BLOCK_M)
        acc = gemm_step.accumulate(acc, weight, row, first_k + k, max_scale, scales, x, method)
    return gemm_step.rescale(acc, weight, max_scale, method)


@triton.jit
def sum_parts(y, counts, PARTS: tl.constexpr):
    """[1, rows / PARTS] from the rows of y that count. Row i belongs with column i % PARTS."""
    is_own = tl.arange(0, y.shape[0])[:, None] % PARTS == tl.arange(0, y.shape[1])[None, :]
    own = tl.sum(tl.where(is_own & counts, y, 0.0), 1)
    return tl.sum(tl.reshape(own, (1, y.shape[0] // PARTS, PARTS)), 2)
