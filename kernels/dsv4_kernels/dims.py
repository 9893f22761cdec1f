"""The sizes that every model shares. This module needs no torch; kernels read `tl_dims`."""

HEAD_DIM = 512
"""A KV row, which is both key and value: `NOPE_DIM` channels, and then `ROPE_DIM` rotated ones."""
ROPE_DIM = 64
NOPE_DIM = HEAD_DIM - ROPE_DIM
INDEX_HEAD_DIM = 128
HC_MULT = 4
"""The copies of the residual that hyper-connections keep."""

GEMM_BLOCK = 128
"""Widths of matrices are multiples of this. GEMMs in FP8 also have a scale for each such block."""
FP4_BLOCK = 32
"""The columns of an MXFP4 weight that share one scale."""

BLOCK_SIZE = 256
"""vLLM's --block-size: the tokens that a page of compressed rows stands for."""
KV_GROUP = 64
"""The channels of a cached KV row that share one scale."""
KV_DATA_BYTES = NOPE_DIM + 2 * ROPE_DIM
KV_SCALE_BYTES = HEAD_DIM // KV_GROUP
KV_ROW_BYTES = KV_DATA_BYTES + KV_SCALE_BYTES
INDEX_ROW_BYTES = INDEX_HEAD_DIM + 4

SPAN_REQUEST, SPAN_FIRST, SPAN_END, SPAN_OFFSET = range(4)
"""The columns of `Batch.spans`."""
SPAN_SIZE = 4
PREFILL_REQUEST, PREFILL_START, PREFILL_STOP, PREFILL_SEQ_LEN, PREFILL_CONTEXT = range(5)
"""The columns of `Prefills.table`."""
PREFILL_SIZE = 5


def state_dim(head_dim: int, overlap: bool) -> int:
    """The channels of a token's values in a compressor, and likewise of its scores."""
    return 2 * head_dim if overlap else head_dim


def cdiv(dividend: int, divisor: int) -> int:
    """Divide, rounding up. Triton's costs microseconds on the host, and vLLM's needs vLLM."""
    return -(-dividend // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
