"""Compile launches for a GPU that is not there, and read what the compiler made.

Launches on CPU tensors pass through Triton's real specialisation, and stop before running.
This needs a process without TRITON_INTERPRET, and uses Triton's private driver hooks.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction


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
def compiling_for(name: str) -> Iterator[dict[str, Any]]:
    """Collect the distinct compiled kernels, by hash, of the launches in the block."""
    built: dict[str, Any] = {}
    launch = JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> Any:
        kernel = launch(function, *args, **options | {"warmup": True})
        built[kernel.hash] = kernel
        return kernel

    with (
        mock.patch.object(driver, "_active", _AbsentGpu(name)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield built


class Resources(NamedTuple):
    name: str
    vgprs: int
    spills: int
    lds_bytes: int
    matrix_instructions: int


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
    )
