"""Sparse MLA: one softmax over a token's window and its compressed rows, with a sink.

A cached row is both key and value. The output is rotated back to the query's position
here, while it is still in registers, so that `wo_a` is a plain grouped product.
"""

import torch

from dsv4_kernels import checks
from dsv4_kernels.batch import Batch
from dsv4_kernels.cache_layout import HEAD, KV_ROW_BYTES
from dsv4_kernels.device import Target
from dsv4_kernels.sparse_mla.gathered import attend_gathered
from dsv4_kernels.sparse_mla.paged import attend_paged
from dsv4_kernels.sparse_mla.reference import Keys, Queries, sparse_mla_reference

__all__ = ["Keys", "Queries", "sparse_mla", "sparse_mla_reference"]


def sparse_mla(
    queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor, *, target: Target
) -> None:
    checks.shaped("q", queries.q, torch.bfloat16, None, len(queries.sinks), HEAD.value)
    checks.shaped("out", out, torch.bfloat16, *queries.q.shape)
    checks.shaped("the window", keys.window.data, torch.uint8, None, None, KV_ROW_BYTES)
    checks.dense_rows(q=queries.q, out=out)
    checks.dense(picks=keys.picks, spans=batch.spans)
    for run in batch.runs:
        attend = attend_paged if run.request is None else attend_gathered
        attend(queries, keys, batch, run, out, target)
