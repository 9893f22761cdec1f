"""Attention over ragged lists of rows, with a sink for each head."""

import torch

from aiter import _gpu


@_gpu.launch
def pa_sparse_prefill_opus(
    q,
    unified_kv,
    kv_indices_prefix,
    kv_indptr_prefix,
    kv,
    kv_indices_extend,
    kv_indptr_extend,
    attn_sink,
    softmax_scale,
    out=None,
):
    if _gpu.architecture() != "gfx950":
        raise RuntimeError(f"no OPUS attention on {_gpu.architecture()}")
    out = torch.empty_like(q) if out is None else out
    if not q.dtype == unified_kv.dtype == kv.dtype == out.dtype or out.shape != q.shape:
        raise RuntimeError("the queries, rows and output differ in type or shape")
    if unified_kv.shape[-1] != kv.shape[-1]:
        raise RuntimeError("the two sources differ in their head size")
    _gpu.dense(torch.bfloat16, unified_kv=unified_kv, head=q[0])
    _gpu.dense(torch.int32, indices=kv_indices_prefix, indptr=kv_indptr_prefix)
    _gpu.dense(torch.float32, attn_sink=attn_sink)
    _gpu.require(q.shape[2] == 512 and out.stride() == q.stride(), "wrong head size or strides")
    _gpu.require(len(kv_indptr_prefix) == len(q) + 1, "not one list for each query")
    _gpu.require(not kv_indptr_extend.any(), "the stand-in reads only the first source")
    _gpu.build("module_mla_v4_prefill_opus")
    for token, (start, end) in enumerate(kv_indptr_prefix.unfold(0, 2, 1).tolist()):
        listed = kv_indices_prefix[start:end]
        _gpu.require(((listed >= 0) & (listed < len(unified_kv))).all(), "an index names no row")
        rows = unified_kv[listed].float()
        scores = torch.cat((q[token].float() @ rows.T * softmax_scale, attn_sink[:, None]), 1)
        out[token] = scores.softmax(1)[:, :-1] @ rows
    return out
