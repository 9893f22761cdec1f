"""Long batches: dequantize the weight, and use the BF16 GEMM that the GPU's vendor has tuned."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims, quant
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.linear.scales import load_scales, spread
from dsv4_kernels.tl_dims import GEMM_BLOCK
from dsv4_kernels.weights import Weight

_BLOCK_N = 64  # Untuned.


@triton.jit
def _dequantize_kernel(
    w_ptr,
    scale_ptr,
    out_ptr,
    K,
    FP8_CASTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
):
    """FP8 w [N, K] to BF16. Grid: (blocks of K, blocks of N)."""
    row = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.program_id(0) * GEMM_BLOCK
    offs = row * K + k + tl.arange(0, GEMM_BLOCK)[None, :]
    scales = load_scales(scale_ptr, row, k, K, SCALE_BLOCK, GEMM_BLOCK)
    w = quant.fp8_to_fp32(tl.load(w_ptr + offs), FP8_CASTS)
    tl.store(out_ptr + offs, w * spread(scales, w))


def multiply(
    gpu: Gpu, x: torch.Tensor, weight: Weight, groups: int, out_dtype: torch.dtype
) -> torch.Tensor:
    """x [tokens, groups * K] by weight [N, K]. The BF16 matrix lives only for the call."""
    matrix, (n, k) = weight.values, weight.values.shape
    if weight.format == "fp8":
        matrix = x.new_empty(n, k)
        _dequantize_kernel[k // dims.GEMM_BLOCK, n // _BLOCK_N](
            weight.values,
            weight.scales,
            matrix,
            K=k,
            FP8_CASTS=gpu.fp8_casts,
            BLOCK_N=_BLOCK_N,
            SCALE_BLOCK=weight.scale_block,
        )
    if groups == 1:
        return x @ matrix.T if out_dtype == x.dtype else torch.mm(x, matrix.T, out_dtype=out_dtype)
    out = x.new_empty(len(x), groups, n // groups)
    by_group = x.unflatten(1, (groups, k)).transpose(0, 1)
    torch.bmm(by_group, matrix.view(groups, -1, k).mT, out=out.transpose(0, 1))
    return out.flatten(1).to(out_dtype)
