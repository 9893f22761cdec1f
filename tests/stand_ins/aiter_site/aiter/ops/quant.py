"""FP8 activations with a float32 scale for each 128 columns."""

import torch

from aiter import _gpu
from aiter._enums import QuantType


@_gpu.launch
def per_group_quant(x, quant_dtype, transpose_scale=False):
    _gpu.dense(torch.bfloat16, x=x)
    _gpu.require(quant_dtype == _gpu.fp8(), f"this GPU has no {quant_dtype}")
    _gpu.require(not transpose_scale, "the stand-in does not transpose scales")
    _gpu.build("module_quant")
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(2).clamp(min=1e-10) / torch.finfo(quant_dtype).max
    return (groups / scales[..., None]).flatten(1).to(quant_dtype), scales


def get_hip_quant(quant_type):
    return {QuantType.per_1x128: per_group_quant}[quant_type]
