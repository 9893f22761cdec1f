"""FP8 activations, with a float32 scale for each 128 columns or an exponent for each 32."""

import torch

from aiter import _gpu, _mx, dtypes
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


@_gpu.launch
def mx_quant(x, scale=None, quant_dtype=torch.float4_e2m1fn_x2, shuffle=False, scale_type=None):
    _gpu.dense(torch.bfloat16, x=x)
    _gpu.require(x.shape[1] % _mx.GROUP == 0, "a row must be whole groups")
    modelled = (quant_dtype, scale_type, scale, shuffle) == (
        _gpu.fp8(),
        dtypes.fp8_e8m0,
        None,
        False,
    )
    _gpu.require(modelled, "the stand-in has only MXFP8 with exponents in their plain order")
    _gpu.build("module_quant")
    codes, exponents = _mx.pack_fp8(x)
    return codes, exponents.view(dtypes.fp8_e8m0)


def get_hip_quant(quant_type):
    return {QuantType.per_1x128: per_group_quant, QuantType.per_1x32: mx_quant}[quant_type]
