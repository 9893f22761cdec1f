"""Ops that launch nothing, and keep one call for each binary that they would have launched."""

import functools
import inspect
from collections.abc import Hashable
from typing import Any

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, Ops
from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm.compat import triton_jit


class Recorder:
    def __init__(self, gpu: Gpu) -> None:
        self.launches: list[Launch] = []
        self.batch = 0
        """Set this before each step."""
        self.ops = Ops({name: functools.partial(self._call, name) for name in OPS})
        self._gpu = gpu
        self._known: set[Hashable] = set()

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        with triton_jit.watching(run=False) as binaries:
            result = OPS[name].triton(self._gpu, *args, **options)
        # BLAS and AITER choose their kernels by a weight's shape, where Triton may see no change.
        shapes = tuple(arg.values.shape for arg in args if isinstance(arg, Weight))
        traits = {*binaries, (name, shapes, frozenset(binary.kernel for binary in binaries))}
        if not traits <= self._known:
            self._known |= traits
            call = inspect.signature(OPS[name].reference).bind(*args, **options)
            call.apply_defaults()
            self.launches.append(Launch(name, call.args, frozenset(binaries), self.batch))
        return result
