"""The sizes of `dims` as constexprs, the only globals that a Triton kernel may read."""

from dsv4_kernels import dims
from dsv4_kernels.groups import constant

HEAD_DIM = constant(dims.HEAD_DIM)
ROPE_DIM = constant(dims.ROPE_DIM)
NOPE_DIM = constant(dims.NOPE_DIM)
INDEX_HEAD_DIM = constant(dims.INDEX_HEAD_DIM)
HC_MULT = constant(dims.HC_MULT)
GEMM_BLOCK = constant(dims.GEMM_BLOCK)
FP4_BLOCK = constant(dims.FP4_BLOCK)
KV_GROUP = constant(dims.KV_GROUP)
KV_DATA_BYTES = constant(dims.KV_DATA_BYTES)
KV_SCALE_BYTES = constant(dims.KV_SCALE_BYTES)
SPAN_REQUEST = constant(dims.SPAN_REQUEST)
SPAN_FIRST = constant(dims.SPAN_FIRST)
SPAN_END = constant(dims.SPAN_END)
SPAN_OFFSET = constant(dims.SPAN_OFFSET)
SPAN_SIZE = constant(dims.SPAN_SIZE)
PREFILL_REQUEST = constant(dims.PREFILL_REQUEST)
PREFILL_START = constant(dims.PREFILL_START)
PREFILL_STOP = constant(dims.PREFILL_STOP)
PREFILL_SEQ_LEN = constant(dims.PREFILL_SEQ_LEN)
PREFILL_CONTEXT = constant(dims.PREFILL_CONTEXT)
PREFILL_SIZE = constant(dims.PREFILL_SIZE)
