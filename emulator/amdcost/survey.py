"""Put each workload's launches through the model."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from amdcost.cards import CARDS
from amdcost.schedule import Estimate, estimate
from amdcost.workloads import Workload
from amdsim import EmulatedDriver, Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS

_PREPARING = {"_sort_kernel"}
"""Kernels whose results steer a later one, and so have to run."""


class Call(NamedTuple):
    step: str
    name: str
    times: int
    """How often the step makes it."""
    launches: list[Estimate]

    @property
    def overlapped(self) -> float:
        return sum(launch.overlapped for launch in self.launches)

    @property
    def summed(self) -> float:
        return sum(launch.summed for launch in self.launches)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Collector(EmulatedDriver):
    def __init__(self, architecture: str) -> None:
        super().__init__(architecture)
        self.launches: list[Launch | Estimate] = []

    def submit(self, launch: Launch) -> None:
        self.launches.append(launch)


class _Libraries(TorchDispatchMode):
    """PyTorch's kernels and BLAS get the benefit of the doubt: a launch, and each byte once."""

    def __init__(self, collector: _Collector) -> None:
        super().__init__()
        self._collector, self._card = collector, CARDS[collector.gpu.architecture]
        self.scratch: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if "empty" in func.__name__:
            self.scratch.append(result)
        elif not (func.is_view or "view" in func.__name__):
            memory = self._card.streaming(sum(x.nbytes for x in _tensors((args, result))))
            self._collector.launches.append(Estimate(func.__name__, self._card.launch_us, memory))
        return result


def _split_evenly(num_heads: int, splits: torch.Tensor, partials: torch.Tensor) -> None:
    """Where attention splits by length, it tells the merge how. Running it whole takes minutes."""
    if splits.dtype == torch.int32:
        each = len(partials) // num_heads // len(splits) - 1
        splits[:, 0], splits[:, 1] = each * torch.arange(len(splits)), each


def _estimates(gpu: Gpu, collector: _Collector, workload: Workload) -> Iterator[Estimate]:
    args, collector.launches = workload.arguments(), []
    with _Libraries(collector) as libraries:
        OPS[workload.launch.op].triton(gpu, *args)
    if workload.launch.op == "sparse_mla" and libraries.scratch[:1]:
        _split_evenly(args[0].q.shape[1], *libraries.scratch[:2])
    tensor_bytes = {x.untyped_storage().data_ptr(): x.nbytes for x in _tensors(args)}
    for launch in collector.launches:
        if isinstance(launch, Estimate):
            yield launch
            continue
        yield estimate(gpu.name, launch, tensor_bytes)
        if launch.name in _PREPARING:
            launch.execute()


def survey(gpu: Gpu, chosen: Iterable[Workload]) -> Iterator[Call]:
    """The calls on an AMD GPU, with its tiles."""
    collector = _Collector(gpu.name)
    with collector.activated():
        for each in chosen:
            yield Call(each.step, each.name, each.times, list(_estimates(gpu, collector, each)))
