"""gfx942's FP8 logits. Their sizes are arguments, so one build serves every batch."""

from aiter import _gpu
from aiter.ops.triton.attention.fp8_mqa_logits import padded_logits


@_gpu.launch
def flydsl_fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    _gpu.build("flydsl_fp8_mqa_logits", *Q.shape[1:])
    return padded_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits)
