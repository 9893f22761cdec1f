"""gfx942's FP8 logits, with a build for each shape of workgroup."""

from aiter import _gpu
from aiter.ops.triton.attention.fp8_mqa_logits import padded_logits


def _workgroup(queries, keys):
    """Its rows and its waves."""
    logits = queries * keys
    rows = 4 if logits >= 1 << 21 else 2 if logits >= 1 << 19 and queries % 2 == 0 else 1
    return f"r{rows}_w{2 if queries >= 2048 and keys >= 8192 else 4}"


@_gpu.launch
def flydsl_fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    if Q.shape[1] % 16:
        raise NotImplementedError(f"{Q.shape[1]} heads do not fill the matrix unit's rows")
    _gpu.build("flydsl_fp8_mqa_logits", *Q.shape[1:], _workgroup(len(Q), len(KV)))
    return padded_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits)
