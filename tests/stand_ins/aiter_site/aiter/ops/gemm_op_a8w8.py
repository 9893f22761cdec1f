"""The block-scale FP8 GEMM from Composable Kernel: one module serves every shape."""

import torch

from aiter import _gpu


def multiply(x, weight, x_scale, w_scale, dtype):
    _gpu.dense(_gpu.fp8(), x=x, weight=weight)
    _gpu.dense(torch.float32, x_scale=x_scale, w_scale=w_scale)
    blocks = weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    matrix = (blocks * w_scale[:, None, :, None]).view(weight.shape)
    return (x.float() * x_scale.repeat_interleave(128, 1) @ matrix.T).to(dtype)


@_gpu.launch
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    _gpu.build("module_gemm_a8w8_blockscale")
    return multiply(XQ, WQ, x_scale, w_scale, dtype)
