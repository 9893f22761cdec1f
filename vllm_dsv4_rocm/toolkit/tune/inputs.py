"""Inputs that cost what they would in a server, and cold copies of them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dsv4_kernels import dims
from dsv4_kernels.batch import Batch
from dsv4_kernels.cases import Case, Inputs, RandomBatch, Rng, attention, batch_case, indexer
from dsv4_kernels.cases.moe import TOP_K
from dsv4_kernels.cases.random_batch import Requests, layout_of
from dsv4_kernels.cases.served import MAX_SMALL_STORAGE, case_for
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.ops.index_logits import GatheredKeys
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.sparse_mla import Keys, Queries
from vllm_dsv4_rocm.toolkit.tune.work import Work

_MAX_COPIES = 16
_GRAPH_BYTES = 500e6
"""A graph holds about this much traffic, so that the replay's own latency does not count."""
_ALIGNMENT = 512


def _requests(num_tokens: int, context: int, query_len: int) -> Requests:
    """A prefill is one request with all of the tokens."""
    counts = [min(query_len, num_tokens - start) for start in range(0, num_tokens, query_len)]
    return [(max(context - count, 0), count) for count in counts]


def _sparse_mla(context: int, queries: Queries, keys: Keys, batch: Batch, _: Any) -> Case:
    (run,), (num_tokens, num_heads, _dim) = batch.runs, queries.q.shape

    def make(rng: Rng) -> Inputs:
        requests = _requests(num_tokens, context, num_tokens if run.prefills else run.query_len)
        layout = layout_of(keys.window, keys.compressed and keys.compressed.cache)
        step = RandomBatch(rng, requests, layout=layout)
        if run.prefills is None:
            # With the bound on the lengths that its graph was captured for.
            step.batch = step.batch._replace(runs=(run,))
        ratio, k = keys.compress_ratio, keys.top_k
        return attention.sparse_mla(step, num_heads, ratio, k, gain=attention.TIMED_GAIN)

    return Case("sparse_mla", "", make)


def _index_logits(context: int, query: IndexQuery, keys: PagedCache, *rest: Any) -> Case:
    (num_tokens, num_heads), (num_keys, k, query_len) = query.weights.shape, rest[-3:]
    requests, ratio = _requests(num_tokens, context, query_len), keys.compress_ratio
    return batch_case(
        indexer.index_logits,
        "",
        requests,
        num_heads,
        num_keys,
        k,
        ratio,
        query_len,
        layout=layout_of(compressed=keys),
    )


def _gather_index_keys(context: int, keys: PagedCache, _: Any) -> Case:
    return batch_case(
        indexer.gather_index_keys,
        "",
        [(context - 1, 1)],
        keys.compress_ratio,
        layout=layout_of(compressed=keys),
    )


def _prefill_logits(context: int, query: IndexQuery, keys: GatheredKeys, *rest: Any) -> Case:
    (num_tokens, num_heads), k = query.weights.shape, rest[-1]
    requests = _requests(num_tokens, context, num_tokens)
    return batch_case(indexer.prefill_logits, "", requests, num_heads, k, keys.compress_ratio)


def _top_k(context: int, logits: torch.Tensor, _: Any, out: torch.Tensor, ratio: int) -> Case:
    (num_tokens, k), width = out.shape, logits.shape[1]

    def make(rng: Rng) -> Inputs:
        inputs = indexer.top_k(rng, [min(context // ratio, width)] * num_tokens, k, ratio=ratio)
        rows, *rest = inputs.args
        wide = torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=torch.inf)
        return inputs._replace(args=(wide.contiguous(), *rest))

    return Case("top_k", "", make)


_WITH_CONTEXT: dict[str, Any] = {
    "sparse_mla": _sparse_mla,
    "index_logits": _index_logits,
    "gather_index_keys": _gather_index_keys,
    "prefill_logits": _prefill_logits,
    "top_k": _top_k,
}
"""The self-check cuts these ops' contexts short, and has a few requests share all tokens."""


def timed_case(work: Work) -> Case:
    launch = work.launch
    if launch.op in _WITH_CONTEXT:
        return _WITH_CONTEXT[launch.op](work.context, *launch.args)
    return case_for(launch)


def _are_experts(node: Any) -> bool:
    return isinstance(node, ExpertWeights)


def _bytes_read(args: tuple[Any, ...], num_tokens: int) -> float:
    total = 0.0
    for leaf in pytree.tree_leaves(args, is_leaf=_are_experts):
        if isinstance(leaf, ExpertWeights):
            chosen = min(1, num_tokens * TOP_K / leaf.num_local_experts)
            total += chosen * (leaf.w13.values.nbytes + leaf.w2.values.nbytes)
        elif isinstance(leaf, torch.Tensor):
            total += leaf.untyped_storage().nbytes()
    return total


def _rerouted(op: str, args: tuple[Any, ...], copy: int, num_tokens: int) -> tuple[Any, ...]:
    """Copies share their experts, which are gigabytes, so each is sent to others among them."""
    shift = copy * num_tokens * TOP_K
    if op == "experts":
        x, ids, weights, *rest = args
        return x, (ids + shift) % weights.num_local_experts, weights, *rest
    if op == "down_combine":
        routed, weights, *rest = args
        ids = (routed.topk_ids + shift) % weights.num_local_experts
        return routed._replace(topk_ids=ids), weights, *rest
    if op == "route_up":
        x, logits, gate, weights, token_ids, is_padding = args
        if gate.tid2eid is None:
            gate = gate._replace(bias=gate.bias.roll(shift))
        else:
            token_ids = (token_ids + copy) % len(gate.tid2eid)
        no_padding = None if is_padding is None else torch.zeros_like(is_padding)
        return x, logits.roll(shift, 1), gate, weights, token_ids, no_padding
    return args


@functools.cache
def _arena(device: torch.device, is_large: bool) -> torch.Tensor:
    """AMD GPUs get other binaries for a storage of over 2 GiB, so there is one of each kind."""
    size = MAX_SMALL_STORAGE + 1 if is_large else int(2 * _GRAPH_BYTES)
    return torch.empty(size, dtype=torch.uint8, device=device)


class Copier:
    """Its copies last until the next is made. They lie in memory that is allocated only once."""

    def __init__(self, work: Work) -> None:
        self._work, self._used = work, {False: 0, True: 0}
        self._large = {
            path
            for path, leaf in pytree.tree_leaves_with_path(work.launch.args)
            if isinstance(leaf, torch.Tensor)
            and leaf.untyped_storage().nbytes() > MAX_SMALL_STORAGE
        }

    def _copy(self, tensor: torch.Tensor, is_large: bool) -> torch.Tensor:
        arena, start = _arena(tensor.device, is_large), self._used[is_large]
        source = arena.new_empty(0).set_(tensor.untyped_storage())
        if start + len(source) > len(arena):
            return tensor  # It is too large to stay in any cache.
        arena[start : start + len(source)] = source
        self._used[is_large] += dims.cdiv(len(source), _ALIGNMENT) * _ALIGNMENT
        offset = start // tensor.itemsize + tensor.storage_offset()
        copy = tensor.new_empty(0)
        return copy.set_(arena.untyped_storage(), offset, tensor.shape, tensor.stride())

    def _placed(self, args: tuple[Any, ...], everything: bool) -> tuple[Any, ...]:
        def place(path: Any, leaf: Any) -> Any:
            is_large = path in self._large
            wanted = isinstance(leaf, torch.Tensor) and (everything or is_large)
            return self._copy(leaf, is_large) if wanted else leaf

        return pytree.tree_map_with_path(place, args, is_leaf=_are_experts)

    def as_served(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The same arguments, but for caches in a storage of the kind that a server's have."""
        return self._placed(args, everything=False)

    def copies(self, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        """Over separate memory, so that no call finds another's data in a cache."""
        op, batch = self._work.launch.op, self._work.batch
        count = max(1, min(_MAX_COPIES, int(_GRAPH_BYTES / _bytes_read(args, batch))))
        for index in range(count):
            yield _rerouted(op, self._placed(args, everything=index > 0), index, batch)
