"""Sparse MLA: one softmax over a token's window and its compressed rows, with a sink.

A cached row is both key and value. The output is rotated back to the query's position
here, while it is still in registers, so that `wo_a` is a plain grouped GEMM.
"""

import torch

from dsv4_kernels import checks, dims
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.sparse_mla.gathered import attend_gathered
from dsv4_kernels.ops.sparse_mla.paged import attend_paged
from dsv4_kernels.ops.sparse_mla.reference import (
    CompressedKeys,
    Keys,
    Queries,
    sparse_mla_reference,
)

__all__ = ["CompressedKeys", "Keys", "Queries", "sparse_mla_reference", "sparse_mla_triton"]


_MIN_READS_TO_GATHER = 4
"""For each row of the context. With fewer, copying it costs more than dequantizing each pick.

On an H100, with 16 heads and 131,072 rows, pages are twice as fast at 1 and break even at 8.
V4's fewer rows stay in L2 once copied, so they should break even sooner.
"""


def _gathers(keys: Keys, run: Run, num_heads: int) -> bool:
    if run.prefills is None or keys.compressed is None or keys.topk_indices is None:
        return run.prefills is not None
    # The paged kernel dequantizes a row again for every 64 heads.
    reads = (run.stop - run.start) * keys.top_k * dims.cdiv(num_heads, 64)
    return reads >= _MIN_READS_TO_GATHER * (run.max_seq_len // keys.compressed.cache.compress_ratio)


def sparse_mla_triton(
    gpu: Gpu, queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor
) -> None:
    """BF16 q and out [tokens, heads, 512], whose rows may be strided.

    Each run has launches of its own. Prefills gather their rows first. Decodes read pages, and so
    does a prefill that picks little of a long context.
    """
    checks.shaped("q", queries.q, torch.bfloat16, None, len(queries.sinks), dims.HEAD_DIM)
    checks.shaped("out", out, torch.bfloat16, *queries.q.shape)
    checks.shaped("the window", keys.window.data, torch.uint8, None, None, dims.KV_ROW_BYTES)
    checks.contiguous_rows(q=queries.q, out=out)
    checks.contiguous(topk_indices=keys.topk_indices, spans=batch.spans, sinks=queries.sinks)
    checks.contiguous(positions=queries.positions, cos_sin_cache=queries.cos_sin_cache)
    keys.window.check_layout()
    if keys.compressed is not None:
        keys.compressed.cache.check_layout()
    for run in batch.runs:
        attend = attend_gathered if _gathers(keys, run, out.shape[1]) else attend_paged
        attend(gpu, queries, keys, batch, run, out)
