"""The sizes of `dims` as constexprs, the only globals that a Triton kernel may read."""

import triton.language as tl

from dsv4_kernels import dims

HEAD_DIM = tl.constexpr(dims.HEAD_DIM)
ROPE_DIM = tl.constexpr(dims.ROPE_DIM)
NOPE_DIM = tl.constexpr(dims.NOPE_DIM)
INDEX_HEAD_DIM = tl.constexpr(dims.INDEX_HEAD_DIM)
HC_MULT = tl.constexpr(dims.HC_MULT)
GEMM_BLOCK = tl.constexpr(dims.GEMM_BLOCK)
FP4_BLOCK = tl.constexpr(dims.FP4_BLOCK)
KV_GROUP = tl.constexpr(dims.KV_GROUP)
KV_DATA_BYTES = tl.constexpr(dims.KV_DATA_BYTES)
KV_SCALE_BYTES = tl.constexpr(dims.KV_SCALE_BYTES)
SPAN_REQUEST = tl.constexpr(dims.SPAN_REQUEST)
SPAN_FIRST = tl.constexpr(dims.SPAN_FIRST)
SPAN_END = tl.constexpr(dims.SPAN_END)
SPAN_OFFSET = tl.constexpr(dims.SPAN_OFFSET)
SPAN_SIZE = tl.constexpr(dims.SPAN_SIZE)
PREFILL_REQUEST = tl.constexpr(dims.PREFILL_REQUEST)
PREFILL_START = tl.constexpr(dims.PREFILL_START)
PREFILL_STOP = tl.constexpr(dims.PREFILL_STOP)
PREFILL_SEQ_LEN = tl.constexpr(dims.PREFILL_SEQ_LEN)
PREFILL_CONTEXT = tl.constexpr(dims.PREFILL_CONTEXT)
PREFILL_SIZE = tl.constexpr(dims.PREFILL_SIZE)
