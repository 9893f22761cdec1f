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
    assert scales.numel() == len(keys) and weights.shape == q.shape[:2], "scales or weights"
    assert len(starts) == len(ends) == len(q), "not one window for each query"
    width, unwritten = len(keys), -torch.inf if clean else torch.nan
    rows = torch.full((len(q), width + -width % _ROW_STEP), unwritten, dtype=torch.float32)
    seeing, column = ends > starts, torch.arange(width)
    scores = (q.float()[seeing] @ keys.float().T).relu()
    logits = torch.einsum("th,thn->tn", weights[seeing], scores) * scales
    outside = (column < starts[seeing, None]) | (column >= ends[seeing, None])
    rows[seeing, :width] = logits.masked_fill(outside, unwritten)
    return rows[:, :width]


@_gpu.launch
def fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    _gpu.build("fp8_mqa_logits", *Q.shape[1:], *map(_gpu.integer_class, (len(Q), len(KV))))
    return padded_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits)
