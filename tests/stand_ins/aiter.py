"""Strict PyTorch fakes of the AITER entry points that we reach, behind vLLM's real wrappers.

Parameters are named as in AITER's source or in vLLM's calls. Outputs that AITER leaves
unwritten are NaN. Nothing here says how AITER itself behaves on a GPU.
"""

import collections
import importlib.machinery
import sys
import types

import torch

CALLS = collections.Counter()


def _dense(dtype, *tensors):
    assert all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in tensors)


def _fp8():
    from vllm import _aiter_ops

    return _aiter_ops.FP8_DTYPE


def per_group_quant(x, quant_dtype, transpose_scale=False):
    _dense(torch.bfloat16, x)
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(2).clamp(min=1e-10) / torch.finfo(quant_dtype).max
    return (groups / scales[..., None]).flatten(1).to(quant_dtype), scales


def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    _dense(_fp8(), XQ, WQ)
    _dense(torch.float32, x_scale, w_scale)
    x = XQ.float() * x_scale.repeat_interleave(128, 1)
    return (x @ (WQ.float() * w_scale.kron(torch.ones(128, 128))).T).to(dtype)


def mhc_pre(
    residual, fn, hc_scale, hc_base, rms_eps=1e-6, hc_pre_eps=1e-6, hc_sinkhorn_eps=1e-6,
    hc_post_mult_value=1.0, sinkhorn_repeat=20, norm_weight=None, norm_eps=1e-6,
):  # fmt: skip
    from vllm.model_executor.kernels.mhc.torch import mhc_pre_torch

    _dense(torch.bfloat16, residual)
    assert residual.shape[2] % 256 == 0
    post, matrix, x = mhc_pre_torch(
        residual, fn, hc_scale, hc_base, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value,
        sinkhorn_repeat,
    )  # fmt: skip
    if norm_weight is not None:
        x = torch.rms_norm(x.float(), x.shape[1:], norm_weight.float(), norm_eps).bfloat16()
    return post.contiguous(), matrix.contiguous(), x


def mhc_post(out, x, residual, post_layer_mix, comb_res_mix):
    _dense(torch.bfloat16, out, x, residual)
    _dense(torch.float32, post_layer_mix, comb_res_mix)
    assert x.shape[1] % 256 == 0
    out.copy_(post_layer_mix * x[:, None] + comb_res_mix.mT @ residual.float())


def mhc_fused_post_pre(layer_input, residual_in, post_layer_mix, comb_res_mix, *rest):
    out = torch.empty_like(residual_in)
    mhc_post(out, layer_input, residual_in, post_layer_mix, comb_res_mix)
    return *mhc_pre(out, *rest), out


def fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    _dense(_fp8(), Q, KV)
    _dense(torch.float32, kv_scales, weights)
    _dense(torch.int32, cu_starts, cu_ends)
    column = torch.arange(len(KV))
    logits = torch.einsum("th,thn->tn", weights, (Q.float() @ KV.float().T).relu()) * kv_scales
    outside = (column < cu_starts[:, None]) | (column >= cu_ends[:, None])
    return logits.masked_fill(outside, -torch.inf if clean_logits else torch.nan)


def top_k_per_row_prefill(
    logits, rowStarts, rowEnds, indices, values, numRows, stride0, stride1, k=2048
):
    _dense(torch.int32, rowStarts, rowEnds, indices)
    assert (stride0, stride1) == logits.stride() and indices.shape == (numRows, k)
    indices.fill_(-1)
    for row, start, end, out in zip(logits, rowStarts, rowEnds, indices, strict=True):
        best = row[start:end].topk(min(k, int(end - start))).indices
        out[: len(best)] = best + start


def top_k_per_row_decode(
    logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False, values=None
):
    assert next_n == 1
    top_k_per_row_prefill(logits, seqLens * 0, seqLens, indices, None, numRows, stride0, stride1, k)


def pa_sparse_prefill_opus(
    q, unified_kv, kv_indices_prefix, kv_indptr_prefix, kv, kv_indices_extend, kv_indptr_extend,
    attn_sink, softmax_scale, out=None,
):  # fmt: skip
    _dense(torch.bfloat16, unified_kv)
    _dense(torch.int32, kv_indices_prefix, kv_indptr_prefix)
    assert out.stride() == q.stride() and not kv_indptr_extend.any()
    for token, (start, end) in enumerate(kv_indptr_prefix.unfold(0, 2, 1).tolist()):
        assert (kv_indices_prefix[start:end] >= 0).all()
        rows = unified_kv[kv_indices_prefix[start:end]].float()
        scores = torch.cat((q[token].float() @ rows.T * softmax_scale, attn_sink[:, None]), 1)
        out[token] = scores.softmax(1)[:, :-1] @ rows
    return out


def _counted(function):
    def call(*args, **kwargs):
        CALLS[function.__name__] += 1
        return function(*args, **kwargs)

    return call


def module(name, **members):
    made = types.ModuleType(name)
    vars(made).update(members, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
    return made


def install(patch, architecture):
    """Make vLLM's wrappers act as on `architecture`. `patch` is a `pytest.MonkeyPatch`."""
    from vllm import _aiter_ops
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse

    modules = {
        "aiter": [gemm_a8w8_blockscale],
        "aiter.ops.mhc": [mhc_pre, mhc_post, mhc_fused_post_pre],
        "aiter.ops.topk": [top_k_per_row_prefill, top_k_per_row_decode],
        "aiter.ops.triton.fp8_mqa_logits": [fp8_mqa_logits],
        "aiter.ops.flydsl": [],
        "aiter.ops.pa_sparse_prefill_opus": [pa_sparse_prefill_opus],
    }
    for name, functions in modules.items():
        patch.setitem(
            sys.modules, name, module(name, **{f.__name__: _counted(f) for f in functions})
        )
    sys.modules["aiter"].QuantType = types.SimpleNamespace(per_1x128="per_1x128")
    sys.modules["aiter"].get_hip_quant = {"per_1x128": per_group_quant}.__getitem__
    sys.modules["aiter.ops.flydsl"].flydsl_fp8_mqa_logits = _counted(fp8_mqa_logits)

    newest, wrappers = architecture == "gfx950", _aiter_ops.rocm_aiter_ops
    patch.setattr(_aiter_ops, "is_aiter_found_and_supported", lambda: True)
    patch.setattr(_aiter_ops, "FP8_DTYPE", torch.float8_e4m3fn if newest else torch.float8_e4m3fnuz)
    patch.setattr(wrappers, "_AITER_ENABLED", True)
    patch.setattr(wrappers, "is_indexer_top_k_enabled", lambda: newest)
    patch.setattr(rocm_aiter_mla_sparse, "_ON_GFX942", not newest)
    # vLLM registers these with torch only on ROCm.
    for op in ("group_fp8_quant", "gemm_a8w8_blockscale"):
        body = getattr(_aiter_ops, f"_rocm_aiter_{op}_impl")
        patch.setattr(torch.ops.vllm, f"rocm_aiter_{op}", body, raising=False)
    rocm_aiter_mla_sparse.mqa_logits_module.cache_clear()
    rocm_aiter_mla_sparse._get_aiter_sparse_prefill_opus.cache_clear()
    CALLS.clear()
