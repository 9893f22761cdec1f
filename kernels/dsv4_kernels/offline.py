"""Compile launches without running them, even for an absent GPU, and read the result.

Launches pass through Triton's real specialisation, and stop before running.
This needs a process without TRITON_INTERPRET, and uses Triton's private driver hooks.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

from triton import AsyncCompileMode, FutureKernel
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

_THREADS = 8


class _AbsentGpu:
    def __init__(self, name: str) -> None:
        self.name = name

    def get_current_target(self) -> GPUTarget:
        if self.name.startswith("sm_"):
            return GPUTarget("cuda", int(self.name[3:]), 32)
        return GPUTarget("hip", self.name, 64 if self.name.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self.name  # Triton uses it only to key its caches.

    def get_current_stream(self, device: str) -> int:
        return 0


@contextlib.contextmanager
def compiling_only() -> Iterator[dict[str, Any]]:
    """Launches in the block compile side by side and never run, so their outputs are garbage.

    On exit, the dictionary holds the distinct compiled kernels by hash.
    """
    built: dict[str, Any] = {}
    kernels, launch = [], JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernels.append(launch(function, *args, **options | {"warmup": True}))

    with (
        ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool,
        AsyncCompileMode(pool),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield built
    for kernel in kernels:
        kernel = kernel.result() if isinstance(kernel, FutureKernel) else kernel
        built[kernel.hash] = kernel


def pretending(name: str) -> contextlib.AbstractContextManager[Any]:
    """In the block, Triton specialises and compiles for the GPU `name`, which need not exist."""
    return mock.patch.object(driver, "_active", _AbsentGpu(name))


@contextlib.contextmanager
def compiling_for(name: str) -> Iterator[dict[str, Any]]:
    """`compiling_only` for launches on CPU tensors, as if on the GPU `name`."""
    with pretending(name), compiling_only() as built:
        yield built


class Resources(NamedTuple):
    name: str
    vgprs: int
    spills: int
    lds_bytes: int
    matrix_instructions: int
    products: int
    """The matrix products in its source."""


def resources(kernel: Any) -> Resources:
    """What a kernel compiled for an AMD GPU uses."""
    isa = kernel.asm["amdgcn"]
    counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", isa))
    return Resources(
        kernel.name,
        int(counts["vgpr_count"]),
        int(counts["vgpr_spill_count"]),
        kernel.metadata.shared,
        len(re.findall(r"^\s+v_(?:mfma|wmma)", isa, re.MULTILINE)),
        len(re.findall(r"= tt\.dot", kernel.asm["ttir"])),
    )
