"""The calls of a decode step that stream weights or keys, as the model's skeleton makes them.

Values do not change what a loop executes, so weights and caches are zeros that take no memory.
"""

import inspect
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dsv4_kernels import dims
from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.registry import OPS
from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.runtime.state import on_triton

_CACHE_BYTES = 3 << 30
"""A real cache is past 2 GiB, where Triton uses other load instructions."""
_LAYERS = 5
"""Enough for every kind."""
_OF_THE_CHECK = r" to \d+|, over 2 GiB|, batch of \d+"
"""These parts of a case's name describe the self-check's inputs alone."""


class Steps(NamedTuple):
    """Decode steps of one rank."""

    name: str
    engine: UnstartedEngine
    batches: tuple[int, ...]
    family: str | None = None
    """The only family of ops that is of interest, where the others would repeat earlier rows."""
    context: int = 8192


def _engine(model: str, kind: Any = "fp4", **options: Any) -> UnstartedEngine:
    return UnstartedEngine(released.config(model, _LAYERS, kind=kind), options)


_EP8 = {"data_parallel_size": 8, "enable_expert_parallel": True}
STEPS = (
    Steps("Pro TP8", _engine("pro", tensor_parallel_size=8), (1, 8, 64)),
    Steps("Flash EP8", _engine("flash", **_EP8), (1, 8, 64)),
    Steps("Flash TP4", _engine("flash", tensor_parallel_size=4), (1, 8, 64), "moe"),
    Steps("Flash-Base TP8", _engine("flash", "fp8", tensor_parallel_size=8), (1, 8, 64), "moe"),
    # Eight such ranks give each expert 64 rows.
    Steps("Flash EP8", _engine("flash", **_EP8), (341,), "moe"),
    Steps("Pro EP8", _engine("pro", **_EP8), (64,), "sparse_mla"),
    Steps("Flash EP8 at 128K", _engine("flash", **_EP8), (8,), "indexer", 1 << 17),
)


def _zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """NumPy leaves the pages untouched, where PyTorch would fill them."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def _found(args: tuple[Any, ...], *kinds: type) -> list[Any]:
    leaves = pytree.tree_leaves(args, is_leaf=lambda node: isinstance(node, kinds))
    return [leaf for leaf in leaves if isinstance(leaf, kinds)]


class Workload(NamedTuple):
    name: str
    launch: Launch
    context: int
    window: int
    last_block: bool = False
    """Whether to sample the last weight of a fused launch, and not its first."""

    def _cache(self, cache: PagedCache) -> PagedCache:
        """Each token is a request, with pages of its own."""
        requests, page = self.launch.batch, cache.data.shape[1:]
        table = torch.arange(requests * self.context // cache.page_size, dtype=torch.int32)
        size = len(table) * math.prod(page)
        memory = _zeros(max(size, _CACHE_BYTES), dtype=cache.data.dtype)
        return cache._replace(
            data=memory[:size].view(-1, *page),
            block_table=table.view(requests, -1),
            slot_mapping=_zeros(requests, dtype=torch.int64),
        )

    def _steer(self, name: str, tensor: torch.Tensor) -> None:
        """Fill the few tensors whose values decide what a loop reads."""
        if name == "spans":
            tensor[:, dims.SPAN_REQUEST] = torch.arange(len(tensor))
            tensor[:, dims.SPAN_FIRST] = self.context - self.window
            tensor[:, dims.SPAN_END] = self.context
        elif name == "topk_indices":
            tensor[:] = 2 * torch.arange(tensor.shape[1])
        elif name == "topk_ids":  # Even routing, in which this rank has its share.
            (experts,) = _found(self.launch.args, ExpertWeights)
            pair, count = torch.arange(tensor.numel()), experts.num_local_experts
            rank, turn = pair % experts.ep_size, pair // experts.ep_size
            tensor[:] = (rank * count + turn % count).view_as(tensor)

    def _real(self, name: str, value: Any) -> Any:
        if isinstance(value, PagedCache):
            return self._cache(value)
        if isinstance(value, torch.Tensor):
            memory = _zeros(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype)
            tensor = memory.as_strided(value.shape, value.stride(), value.storage_offset())
            self._steer(name, tensor)
            return tensor
        if hasattr(value, "_fields"):
            return type(value)(*map(self._real, value._fields, value))
        return (
            tuple(self._real(name, each) for each in value) if isinstance(value, tuple) else value
        )

    def arguments(self) -> tuple[Any, ...]:
        names = inspect.signature(OPS[self.launch.op].reference).parameters
        return tuple(map(self._real, names, self.launch.args))


def streamed(args: tuple[Any, ...]) -> list[torch.Tensor]:
    """The weights and caches. FP8's scales are a 4,096th of its bytes, and are left out."""
    weights = _found(args, Weight)
    scales = [weight.scales for weight in weights if weight.format == "fp4"]
    return [*(w.values for w in weights), *scales, *(c.data for c in _found(args, PagedCache))]


def workloads(gpu: Gpu, steps: tuple[Steps, ...] = STEPS) -> Iterator[Workload]:
    runtime = on_triton(settings.load({}), torch.device("cpu"), gpu)
    for each in steps:
        names = set()
        for launch, _ in each.engine.calls(runtime, each.batches, each.context):
            case = re.sub(_OF_THE_CHECK, "", str(case_for(launch)))
            name = f"{each.name}, batch {launch.batch}: {case}"
            if (tokens := len(_found(launch.args, torch.Tensor)[0])) > launch.batch:
                name += f", {tokens} tokens from all ranks"
            is_wanted = each.family in (None, OPS[launch.op].family) and streamed(launch.args)
            if is_wanted and name not in names:
                names.add(name)
                workload = Workload(name, launch, each.context, each.engine.spec.sliding_window)
                yield workload
                if launch.op == "linears" and len(_found(launch.args, Weight)) > 1:
                    yield workload._replace(name=f"{name}, last weight", last_block=True)
