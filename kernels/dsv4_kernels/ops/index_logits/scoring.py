"""What both logits kernels do with a block of keys.

A step is a GEMM of BLOCK_N keys by every head of a few tokens, and then a weighted sum over the
heads. The keys are its first operand, so that a lane holds and adds many heads of one key.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, kv_cache, quant
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.groups import constants
from dsv4_kernels.tiles.attention import LogitsTile
from dsv4_kernels.tl_dims import INDEX_HEAD_DIM


class Constants(NamedTuple):
    """A `LogitsTile`, and what the GPU can do with FP8."""

    BLOCK_M: tl.constexpr
    DOTS: tl.constexpr
    BLOCK_H: tl.constexpr
    BLOCK_N: tl.constexpr
    NUM_STAGES: tl.constexpr
    FP8_DOT: tl.constexpr
    FP8_CASTS: tl.constexpr


def fitted(gpu: Gpu, tile: LogitsTile, block_m: int, num_heads: int) -> Constants:
    """`block_m` is at most the tile's."""
    return constants(
        Constants,
        BLOCK_M=block_m,
        DOTS=max(1, tile.dots * block_m // tile.block_m),
        BLOCK_H=max(16, dims.next_power_of_2(num_heads)),
        BLOCK_N=tile.block_n,
        NUM_STAGES=tile.num_stages,
        FP8_DOT=gpu.fp8_dot,
        FP8_CASTS=gpu.fp8_casts,
    )


class Logits(NamedTuple):
    """float32 [tokens, stride], as a kernel takes it."""

    ptr: torch.Tensor
    stride: int


@triton.jit
def dot_operand(codes, tile):
    """OCP bytes in a type that the matrix unit multiplies. As fnuz they have half their value."""
    if tile.FP8_DOT == "ocp":
        values = codes.to(tl.float8e4nv, bitcast=True)
    elif tile.FP8_DOT == "fnuz":
        values = codes.to(tl.float8e4b8, bitcast=True)
    else:
        values = quant.fp8_to_fp16(codes, tile.FP8_CASTS)
    return values


@triton.jit
def load_keys(row_ptrs, tile, HAS_NEGATIVE_ZEROS: tl.constexpr, TILED: tl.constexpr = False):
    """[keys, 128], as `dot_operand` gives them."""
    if tile.FP8_DOT == "fnuz" and HAS_NEGATIVE_ZEROS:
        keys = quant.words_as_fnuz(kv_cache.load_index_words(row_ptrs, TILED))
    elif tile.FP8_CASTS or tile.FP8_DOT is not None:
        keys = dot_operand(tl.load(row_ptrs[:, None] + kv_cache.index_key_offsets(TILED)), tile)
    else:
        # Through words, so that the keys are widened once, and not again by every wave.
        codes = quant.words_as_bytes(kv_cache.load_index_words(row_ptrs, TILED))
        keys = dot_operand(codes, tile)
    return keys


@triton.jit
def load_queries(q_ptr, weights_ptr, first_token, stop, num_heads, tile):
    """For each dot, q [128, tokens * heads] and its weights. Tokens from `stop` on are zeros."""
    TOKENS: tl.constexpr = tile.BLOCK_M // tile.DOTS
    lane, channel = tl.arange(0, TOKENS * tile.BLOCK_H), tl.arange(0, INDEX_HEAD_DIM)
    queries = ()
    for dot in tl.static_range(tile.DOTS):
        token = first_token + dot * TOKENS + lane // tile.BLOCK_H
        mask = (token < stop) & (lane % tile.BLOCK_H < num_heads)
        row = token * num_heads + lane % tile.BLOCK_H
        q = tl.load(q_ptr + row[None, :] * INDEX_HEAD_DIM + channel[:, None], mask[None, :], 0)
        weights = tl.load(weights_ptr + row, mask, 0.0)
        if tile.FP8_DOT == "fnuz":
            weights *= 4.0  # Both operands are read at half their value.
        queries += ((dot_operand(q, tile), weights),)
    return queries


@triton.jit
def store_logits(out, first_token, wanted, key, num_keys, k, scale, queries, tile):
    """Score the keys k [BLOCK_N, 128]. `wanted` bounds the tokens, counted from `first_token`."""
    TOKENS: tl.constexpr = tile.BLOCK_M // tile.DOTS
    start, stop = wanted
    for dot in tl.static_range(tile.DOTS):
        q, weights = queries[dot]
        scores = tl.maximum(tl.dot(k, q), 0.0) * weights[None, :]
        logits = tl.sum(tl.reshape(scores, (tile.BLOCK_N, TOKENS, tile.BLOCK_H)), 2)
        token = dot * TOKENS + tl.arange(0, TOKENS)[None, :]
        mask = (key[:, None] < num_keys) & (token >= start) & (token < stop)
        ptrs = out.ptr + (first_token + token) * out.stride + key[:, None]
        tl.store(ptrs, logits * scale[:, None], mask)
