"""Long batches: dequantize the weight, and use the BF16 GEMM that the GPU's vendor has tuned."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import quant
from dsv4_kernels.gpus import Gpu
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
    """FP8 w [N, K] to BF16. Grid: (scale blocks of K, blocks of N). A program has one scale."""
    start_n = tl.program_id(1).to(tl.int64) * BLOCK_N
    offs_k = tl.program_id(0) * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)
    offs = (start_n + tl.arange(0, BLOCK_N))[:, None] * K + offs_k[None, :]
    scale = tl.load(scale_ptr + start_n // SCALE_BLOCK * (K // SCALE_BLOCK) + tl.program_id(0))
    tl.store(out_ptr + offs, quant.fp8_to_fp32(tl.load(w_ptr + offs), FP8_CASTS) * scale)


def multiply(
    gpu: Gpu, x: torch.Tensor, weight: Weight, groups: int, out_dtype: torch.dtype
) -> torch.Tensor:
    """x [tokens, groups * K] by weight [N, K]. The BF16 matrix lives only for the call."""
    matrix, (n, k) = weight.values, weight.values.shape
    if weight.format == "fp8":
        matrix, block_n = x.new_empty(n, k), min(_BLOCK_N, weight.scale_block)
        _dequantize_kernel[k // weight.scale_block, n // block_n](
            weight.values,
            weight.scales,
            matrix,
            K=k,
            FP8_CASTS=gpu.fp8_casts,
            BLOCK_N=block_n,
            SCALE_BLOCK=weight.scale_block,
        )
    if groups == 1:
        return x @ matrix.T if out_dtype == x.dtype else torch.mm(x, matrix.T, out_dtype=out_dtype)
    out = x.new_empty(len(x), groups, n // groups)
    by_group = x.unflatten(1, (groups, k)).transpose(0, 1)
    torch.bmm(by_group, matrix.view(groups, -1, k).mT, out=out.transpose(0, 1))
    return out.flatten(1).to(out_dtype)
