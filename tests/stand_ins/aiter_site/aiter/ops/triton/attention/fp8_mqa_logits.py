"""The indexer's logits over gathered FP8 keys."""

import torch

from aiter import _gpu

_ROW_STEP = 256


def padded_logits(q, keys, scales, weights, starts, ends, clean):
    """[queries, keys], as a view of longer rows."""
    assert all(map(_gpu.power_of_two, q.shape[1:])), f"heads of shape {q.shape[1:]}"
    _gpu.dense(_gpu.fp8(), q=q, keys=keys)
    _gpu.dense(torch.float32, scales=scales, weights=weights)
    _gpu.dense(torch.int32, starts=starts, ends=ends)
    width, unwritten = len(keys), -torch.inf if clean else torch.nan
    rows = torch.full((len(q), width + -width % _ROW_STEP), unwritten, dtype=torch.float32)
    logits = torch.einsum("th,thn->tn", weights, (q.float() @ keys.float().T).relu()) * scales
    column = torch.arange(width)
    outside = (column < starts[:, None]) | (column >= ends[:, None])
    return rows[:, :width].copy_(logits.masked_fill(outside, unwritten))


@_gpu.launch
def fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    _gpu.build("fp8_mqa_logits", *Q.shape[1:], *map(_gpu.integer_class, (len(Q), len(KV))))
    return padded_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits)
