"""The block-scale FP8 GEMM in Triton, which is compiled for each number of tiles."""

import torch

from aiter import _gpu
from aiter.ops.gemm_op_a8w8 import multiply

_TILE_ROWS = 64


@_gpu.launch
def triton_gemm_a8w8_blockscale(x, w, x_scale, w_scale, dtype=torch.bfloat16):
    tiles = -(-len(x) // _TILE_ROWS)
    _gpu.build("Triton block-scale GEMM", *w.shape, "tiles", tiles, _gpu.integer_class(len(x)))
    return multiply(x, w, x_scale, w_scale, dtype)


gemm_a8w8_blockscale = triton_gemm_a8w8_blockscale
