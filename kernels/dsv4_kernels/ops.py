"""Every op, with its reference and its Triton launcher.

The two take the same arguments, but that the launcher also takes `target` by keyword.
Both can be captured in a graph.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dsv4_kernels import (
    batch,
    batched_experts,
    compressor,
    experts,
    index_logits,
    index_query,
    kv_insert,
    linear,
    mhc,
    norm,
    routing,
    sparse_mla,
    top_k,
)
from dsv4_kernels.device import Target


class Op(NamedTuple):
    family: str
    """Ops of one family change backend together."""
    reference: Callable[..., Any]
    triton: Callable[..., Any]

    def on(self, target: Target) -> Callable[..., Any]:
        """The Triton launcher with the reference's exact signature."""
        return functools.partial(self.triton, target=target)


OPS = {
    "rms_norm": Op("kv_insert", norm.rms_norm_reference, norm.rms_norm),
    "kv_insert": Op("kv_insert", kv_insert.kv_insert_reference, kv_insert.kv_insert),
    "compress": Op("compressor", compressor.compress_reference, compressor.compress),
    "index_query": Op("indexer", index_query.index_query_reference, index_query.index_query),
    "index_logits": Op("indexer", index_logits.index_logits_reference, index_logits.index_logits),
    "top_k": Op("indexer", top_k.top_k_reference, top_k.top_k),
    "fill_spans": Op("sparse_mla", batch.fill_spans_reference, batch.fill_spans),
    "sparse_mla": Op("sparse_mla", sparse_mla.sparse_mla_reference, sparse_mla.sparse_mla),
    "mhc_step": Op("mhc", mhc.mhc_step_reference, mhc.mhc_step),
    "mhc_post": Op("mhc", mhc.mhc_post_reference, mhc.mhc_post),
    "linear": Op("linear", linear.linear_reference, linear.linear),
    "route": Op("moe", routing.route_reference, routing.route),
    "experts": Op("moe", experts.experts_reference, experts.experts),
    "batched_experts": Op(
        "moe", batched_experts.batched_experts_reference, batched_experts.batched_experts
    ),
    "combine": Op("moe", experts.combine_reference, experts.combine),
}
