"""Ops that launch nothing, and note each distinct call."""

import functools
import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, Ops
from vllm_dsv4_rocm.compat import triton_jit

_signature = functools.cache(inspect.signature)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Fit for another process: vLLM's parameters are subclasses that refer to their loaders."""
    plain = torch.empty(0, dtype=tensor.dtype, device="meta")
    return plain.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


@dataclass
class Call:
    op: str
    args: tuple[Any, ...]
    batch: int
    kernels: list[triton_jit.KernelLaunch]
    result: Any
    count: int = 0
    """How often the steps of this size made it."""

    def launch(self, binaries: frozenset[Any] = frozenset()) -> Launch:
        args = pytree.tree_map_only(torch.Tensor, _plain, self.args)
        return Launch(self.op, args, binaries, self.batch)


class Recorder:
    def __init__(self, gpu: Gpu) -> None:
        self.calls: dict[Hashable, Call] = {}
        """In the order in which they first came."""
        self.batch = 0
        """Set this before each step."""
        self.ops = Ops({name: functools.partial(self._call, name) for name in OPS})
        self._gpu = gpu

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        bound = _signature(OPS[name].reference).bind(*args, **options)
        bound.apply_defaults()
        key = self.batch, name, triton_jit.described(bound.args)
        if (call := self.calls.get(key)) is None:
            with triton_jit.held_back() as kernels:
                result = OPS[name].triton(self._gpu, *bound.args)
            call = self.calls[key] = Call(name, bound.args, self.batch, kernels, result)
        call.count += 1
        return call.result
