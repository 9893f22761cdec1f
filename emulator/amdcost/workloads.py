"""The calls of decode steps, as the model's skeleton makes them.

Few values change what a kernel executes, so weights and caches are zeros that take no memory.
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
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.runtime.state import on_triton

_CACHE_BYTES = 3 << 30
"""A real cache is past 2 GiB, where Triton uses other load instructions."""
_DRAFTS, _STAGGER = 6, 8
"""Requests differ in length by this much, so that their compressed rows end in different steps."""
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

    @property
    def query_len(self) -> int:
        return int(self.engine.config.uniform_decode_query_len)


def _engine(model: str, kind: Any = "fp4", **options: Any) -> UnstartedEngine:
    draft = "dspark" if "speculative_config" in options else None
    return UnstartedEngine(released.config(model, draft=draft, kind=kind), options)


_EP8 = {"data_parallel_size": 8, "enable_expert_parallel": True}
_AGENTIC = _engine(
    "pro",
    tensor_parallel_size=8,
    speculative_config={"method": "dspark", "num_speculative_tokens": _DRAFTS},
)
_V41 = _engine(
    "v41-flash",
    tensor_parallel_size=4,
    speculative_config={"method": "dspark", "num_speculative_tokens": _DRAFTS},
)
STEPS = (
    Steps("Pro TP8, drafted, at 128K", _AGENTIC, (7, 28, 112), context=131_000),
    Steps("Pro TP8, drafted, at 512K", _AGENTIC, (7, 28, 112), context=524_200),
    Steps("Pro TP8", _engine("pro", tensor_parallel_size=8), (1, 8, 64)),
    Steps("Flash EP8", _engine("flash", **_EP8), (1, 8, 64)),
    Steps("Flash TP4", _engine("flash", tensor_parallel_size=4), (1, 8, 64), "moe"),
    Steps("Flash-Base TP8", _engine("flash", "fp8", tensor_parallel_size=8), (1, 8, 64), "moe"),
    # Eight such ranks give each expert 64 rows.
    Steps("Flash EP8", _engine("flash", **_EP8), (341,), "moe"),
    Steps("Pro EP8", _engine("pro", **_EP8), (1, 8, 64), "sparse_mla"),
    Steps("Flash EP8 at 128K", _engine("flash", **_EP8), (8,), "indexer", 1 << 17),
    Steps("V4.1 TP4, with drafts, at 128K", _V41, (7, 28, 112), context=131_000),
)


def _zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """NumPy leaves the pages untouched, where PyTorch would fill them."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def _found(args: tuple[Any, ...], *kinds: type) -> list[Any]:
    leaves = pytree.tree_leaves(args, is_leaf=lambda node: isinstance(node, kinds))
    return [leaf for leaf in leaves if isinstance(leaf, kinds)]


class Workload(NamedTuple):
    step: str
    name: str
    launch: Launch
    times: int
    """How often the step makes this call."""
    steps: Steps

    def _cache(self, cache: PagedCache) -> PagedCache:
        """Each request has pages of its own, as far as memory goes. Only a window needs more."""
        tokens, page = self.launch.batch, cache.data.shape[1:]
        requests = dims.cdiv(tokens, self.steps.query_len)
        pages = requests * dims.cdiv(self.steps.context, cache.page_size)
        kept = min(pages, _CACHE_BYTES // (math.prod(page) * cache.data.itemsize))
        memory = _zeros(_CACHE_BYTES // cache.data.itemsize, dtype=cache.data.dtype)
        return cache._replace(
            data=memory[: kept * math.prod(page)].view(-1, *page),
            block_table=torch.arange(pages, dtype=torch.int32).view(requests, -1) % kept,
            slot_mapping=torch.arange(tokens),
        )

    def _steer(self, name: str, tensor: torch.Tensor) -> None:
        """Fill the few tensors whose values decide what a kernel does."""
        generator, query_len = torch.Generator().manual_seed(0), self.steps.query_len
        if name == "spans":
            token = torch.arange(len(tensor))
            request, offset = token // query_len, token % query_len
            end = self.steps.context - request % 16 * _STAGGER - query_len + 1 + offset
            tensor[:, dims.SPAN_REQUEST], tensor[:, dims.SPAN_OFFSET] = request, offset
            tensor[:, dims.SPAN_FIRST] = end - self.steps.engine.spec.sliding_window
            tensor[:, dims.SPAN_END] = end
        elif name == "logits":
            tensor.normal_(generator=generator)
        elif name == "topk_indices":
            tensor[:] = torch.arange(tensor.shape[1]) + torch.arange(len(tensor))[:, None] * 4
        elif name == "topk_ids":  # Random routing, in which this rank has exactly its share.
            (experts,) = _found(self.launch.args, ExpertWeights)
            rank = torch.arange(tensor.numel()).view_as(tensor) % experts.ep_size
            tensor.random_(experts.num_local_experts, generator=generator)
            # The busiest come first, so that a sample of workgroups meets each load in proportion.
            loads = tensor[rank == 0].bincount(minlength=experts.num_local_experts)
            place = loads.argsort(descending=True, stable=True).argsort()
            tensor[:] = place[tensor] + rank * experts.num_local_experts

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


def workloads(gpu: Gpu, steps: tuple[Steps, ...] = STEPS) -> Iterator[Workload]:
    runtime = on_triton(settings.load({}), torch.device("cpu"), gpu)
    # Pro fits no eight Radeons, whose few compute units would take long to emulate here.
    for each in (each for each in steps if gpu.is_instinct or each.query_len == 1):
        found: dict[tuple[int, str], Workload] = {}
        for launch, times in each.engine.calls(runtime, each.batches, each.context):
            name = re.sub(_OF_THE_CHECK, "", str(case_for(launch)))
            if (tokens := len(_found(launch.args, torch.Tensor)[0])) > launch.batch:
                name += f", {tokens} tokens from all ranks"
            if each.family in (None, OPS[launch.op].family):
                step, key = f"{each.name}, batch {launch.batch}", (launch.batch, name)
                first = found.setdefault(key, Workload(step, name, launch, 0, each))
                found[key] = first._replace(times=first.times + times)
        yield from found.values()
