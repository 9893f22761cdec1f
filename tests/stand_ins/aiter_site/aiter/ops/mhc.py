"""Hyper-connections over four streams."""

import torch

from aiter import _gpu

_NORMED_WIDTHS = (1280, 2560, 4096, 7168)


def _pre(
    residual,
    fn,
    hc_scale,
    hc_base,
    rms_eps=1e-6,
    hc_pre_eps=1e-6,
    hc_sinkhorn_eps=1e-6,
    hc_post_mult_value=1.0,
    sinkhorn_repeat=20,
    norm_weight=None,
    norm_eps=1e-6,
):
    _gpu.dense(torch.bfloat16, residual=residual)
    _gpu.dense(torch.float32, fn=fn, hc_scale=hc_scale, hc_base=hc_base)
    _, streams, width = residual.shape
    _gpu.require(streams == 4 and len(fn) == 24, "the stand-in mixes only four streams")
    _gpu.require(width % 256 == 0, f"a width of {width} is not whole blocks")
    _gpu.build("module_mhc")

    wide = residual.float().flatten(1)
    mixes = wide @ fn.T * (wide.square().mean(1, keepdim=True) + rms_eps).rsqrt()
    sizes = (4, 4, 16)
    pre, post, comb = (
        mix * scale + base
        for mix, scale, base in zip(
            mixes.split(sizes, 1), hc_scale, hc_base.split(sizes), strict=True
        )
    )
    comb = comb.view(-1, 4, 4).softmax(2) + hc_sinkhorn_eps
    for axis in ([2, 1] * sinkhorn_repeat)[1:]:
        comb = comb / (comb.sum(axis, keepdim=True) + hc_sinkhorn_eps)
    x = ((pre.sigmoid() + hc_pre_eps)[:, :, None] * residual).sum(1).bfloat16()
    if norm_weight is not None:
        _gpu.require(width in _NORMED_WIDTHS, f"no fused norm for a width of {width}")
        _gpu.dense(torch.bfloat16, norm_weight=norm_weight)
        x = torch.rms_norm(x.float(), (width,), norm_weight.float(), norm_eps).bfloat16()
    return (post.sigmoid() * hc_post_mult_value)[:, :, None], comb, x


def _post(x, residual, post_layer_mix, comb_res_mix):
    _gpu.dense(torch.bfloat16, x=x, residual=residual)
    _gpu.dense(torch.float32, post_layer_mix=post_layer_mix, comb_res_mix=comb_res_mix)
    width = x.shape[1]
    blocks = (512, 256) if _gpu.architecture() == "gfx942" else (1024, 512, 256)
    block = next((block for block in blocks if width % block == 0), width)
    _gpu.require(width >= 2 * block, f"a width of {width} is not two or more whole blocks")
    _gpu.build("module_mhc")
    return (post_layer_mix * x[:, None] + comb_res_mix.mT @ residual.float()).bfloat16()


@_gpu.launch
def mhc_pre(residual, *weights):
    return _pre(residual, *weights)


@_gpu.launch
def mhc_post(out, x, residual, post_layer_mix, comb_res_mix):
    _gpu.dense(torch.bfloat16, out=out)
    out.copy_(_post(x, residual, post_layer_mix, comb_res_mix))


@_gpu.launch
def mhc_fused_post_pre(layer_input, residual_in, post_layer_mix, comb_res_mix, *weights):
    residual = _post(layer_input, residual_in, post_layer_mix, comb_res_mix)
    return *_pre(residual, *weights), residual
