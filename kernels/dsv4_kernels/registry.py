"""Every op, with its reference and its Triton launcher.

A launcher takes the `Gpu`, and then its reference's arguments. Both can be captured in a graph.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops import candidates, engram, latents, mhc
from dsv4_kernels.ops.batched_experts import batched_experts_reference, batched_experts_triton
from dsv4_kernels.ops.combine import combine_reference, combine_triton
from dsv4_kernels.ops.compress import compress_reference, compress_triton
from dsv4_kernels.ops.experts import experts_reference, experts_triton
from dsv4_kernels.ops.experts.down_combine import down_combine_reference, down_combine_triton
from dsv4_kernels.ops.experts.route_up import route_up_reference, route_up_triton
from dsv4_kernels.ops.fill_spans import fill_spans_reference, fill_spans_triton
from dsv4_kernels.ops.index_logits import (
    gather_index_keys_reference,
    gather_index_keys_triton,
    index_logits_reference,
    index_logits_triton,
    prefill_logits_reference,
    prefill_logits_triton,
)
from dsv4_kernels.ops.index_query import index_query_reference, index_query_triton
from dsv4_kernels.ops.kv_insert import kv_insert_reference, kv_insert_triton
from dsv4_kernels.ops.linear import (
    linear_reference,
    linear_triton,
    linears_and_norm_reference,
    linears_and_norm_triton,
    linears_reference,
    linears_triton,
    normed_linears_reference,
    normed_linears_triton,
)
from dsv4_kernels.ops.rms_norm import rms_norm_reference, rms_norm_triton
from dsv4_kernels.ops.route import route_reference, route_triton
from dsv4_kernels.ops.sparse_mla import sparse_mla_reference, sparse_mla_triton
from dsv4_kernels.ops.top_k import top_k_reference, top_k_triton
from dsv4_kernels.ops.write_caches import write_caches_reference, write_caches_triton

Args = ParamSpec("Args")
Result = TypeVar("Result")
Functions = dict[str, Callable[..., Any]]
"""Implementations, by the name of their op."""


@dataclass(frozen=True)
class Op(Generic[Args, Result]):
    family: str
    """The ops of one family share a flag, and change backend together."""
    reference: Callable[Args, Result]
    triton: Callable[Concatenate[Gpu, Args], Result]

    def on(self, gpu: Gpu) -> Callable[Args, Result]:
        """The Triton launcher, with the reference's signature."""
        return functools.partial(self.triton, gpu)

    def __get__(self, ops: "Ops", owner: type) -> Callable[Args, Result]:
        """This gives an attribute of `Ops` its type. The instance's own function hides it."""
        return self.reference


class Ops:
    """One implementation of every op. mypy checks each call against the op's reference."""

    rms_norm = Op("kv_insert", rms_norm_reference, rms_norm_triton)
    kv_insert = Op("kv_insert", kv_insert_reference, kv_insert_triton)
    compress = Op("compressor", compress_reference, compress_triton)
    write_caches = Op("compressor", write_caches_reference, write_caches_triton)
    pool_pairs = Op("compressor", latents.pool_pairs_reference, latents.pool_pairs_triton)
    store_latents = Op("compressor", latents.store_latents_reference, latents.store_latents_triton)
    index_query = Op("indexer", index_query_reference, index_query_triton)
    index_logits = Op("indexer", index_logits_reference, index_logits_triton)
    gather_index_keys = Op("indexer", gather_index_keys_reference, gather_index_keys_triton)
    prefill_logits = Op("indexer", prefill_logits_reference, prefill_logits_triton)
    top_k = Op("indexer", top_k_reference, top_k_triton)
    block_maxima = Op("indexer", candidates.block_maxima_reference, candidates.block_maxima_triton)
    candidate_logits = Op(
        "indexer", candidates.candidate_logits_reference, candidates.candidate_logits_triton
    )
    candidate_rows = Op(
        "indexer", candidates.candidate_rows_reference, candidates.candidate_rows_triton
    )
    fill_spans = Op("sparse_mla", fill_spans_reference, fill_spans_triton)
    sparse_mla = Op("sparse_mla", sparse_mla_reference, sparse_mla_triton)
    mhc_step = Op("mhc", mhc.mhc_step_reference, mhc.mhc_step_triton)
    mhc_post = Op("mhc", mhc.mhc_post_reference, mhc.mhc_post_triton)
    delayed_mhc_step = Op("mhc", mhc.delayed_mhc_step_reference, mhc.delayed_mhc_step_triton)
    mhc_input = Op("mhc", mhc.mhc_input_reference, mhc.mhc_input_triton)
    mhc_mixes = Op("mhc", mhc.mhc_mixes_reference, mhc.mhc_mixes_triton)
    engram_lookup = Op("mhc", engram.engram_lookup_reference, engram.engram_lookup_triton)
    engram_gate = Op("mhc", engram.engram_gate_reference, engram.engram_gate_triton)
    linear = Op("linear", linear_reference, linear_triton)
    linears = Op("linear", linears_reference, linears_triton)
    linears_and_norm = Op("linear", linears_and_norm_reference, linears_and_norm_triton)
    normed_linears = Op("linear", normed_linears_reference, normed_linears_triton)
    route = Op("moe", route_reference, route_triton)
    experts = Op("moe", experts_reference, experts_triton)
    batched_experts = Op("moe", batched_experts_reference, batched_experts_triton)
    combine = Op("moe", combine_reference, combine_triton)
    route_up = Op("moe", route_up_reference, route_up_triton)
    down_combine = Op("moe", down_combine_reference, down_combine_triton)

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        """An op that `functions` leaves out runs its reference."""
        if unknown := functions.keys() - OPS.keys():
            raise ValueError(f"there is no op {min(unknown)}")
        vars(self).update(functions)


OPS: dict[str, Op[..., Any]] = {name: op for name, op in vars(Ops).items() if isinstance(op, Op)}


def triton_ops(gpu: Gpu) -> Ops:
    return Ops({name: op.on(gpu) for name, op in OPS.items()})


def num_tokens(args: tuple[Any, ...]) -> int:
    """Of a call of an op: the rows of its first tensor."""
    first = next(arg for arg in args if arg is not None)
    return num_tokens(first) if isinstance(first, tuple) else len(first)
