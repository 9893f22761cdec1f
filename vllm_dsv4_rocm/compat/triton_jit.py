"""Watch Triton's launches, or compile them without running, even for an absent GPU.

Launches pass through Triton's real specialisation. These blocks replace `JITFunction.run` and the
active driver while they last, and need a process without TRITON_INTERPRET. Remove the patches when
Triton has a public way to intercept a launch and to name a target.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from triton import AsyncCompileMode, FutureKernel
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITCallable, JITFunction

from dsv4_kernels.cases.served import Binary
from dsv4_kernels.gpus import Gpu

_MAX_THREADS = 8


class _AbsentDriver:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def get_current_target(self) -> GPUTarget:
        if self.gpu.is_amd:
            return GPUTarget("hip", self.gpu.name, self.gpu.wave_size)
        return GPUTarget("cuda", int(self.gpu.name.removeprefix("sm_")), self.gpu.wave_size)

    def get_current_device(self) -> str:
        return self.gpu.name  # Triton uses it only to key its caches.

    def get_current_stream(self, device: str) -> int:
        return 0


def targeting(gpu: Gpu) -> contextlib.AbstractContextManager[Any]:
    """In the block, Triton specialises and compiles for `gpu`, which need not be present."""
    return mock.patch.object(driver, "_active", _AbsentDriver(gpu))


def _parsing_in_turn() -> contextlib.AbstractContextManager[Any]:
    """In Python 3.11.7, `ast.parse` in two threads can raise SystemError (CPython's issue 106905).

    Remove with support for Python 3.11.
    """
    parse, lock = JITCallable.parse, threading.RLock()

    def in_turn(function: Any) -> Any:
        with lock:
            return parse(function)

    return mock.patch.object(JITCallable, "parse", in_turn)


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
        _parsing_in_turn(),
        ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool,
        AsyncCompileMode(pool),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield built
    for kernel in kernels:
        kernel = kernel.result() if isinstance(kernel, FutureKernel) else kernel
        built[kernel.hash] = kernel


@contextlib.contextmanager
def watching(run: bool = True) -> Iterator[set[Binary]]:
    """Collect the binaries of ours that the block launches. Without `run`, none is even built."""
    seen: set[Binary] = set()
    launch: Callable[..., Any] = JITFunction.run

    def watched(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        if not warmup and function.module.startswith("dsv4_kernels"):
            bind = function.device_caches[driver.active.get_current_device()][-1]
            _, specialization, tuning = bind(*args, **options)
            seen.add(Binary(function.__name__, f"{specialization} {tuning}"))
        return launch(function, *args, grid=grid, warmup=warmup, **options) if run else None

    with mock.patch.object(JITFunction, "run", watched):
        yield seen


@contextlib.contextmanager
def launched() -> Iterator[list[Any]]:
    """Collect the compiled kernels of ours that the block launches."""
    kernels, launch = [], JITFunction.run

    def collected(function: Any, *args: Any, **options: Any) -> Any:
        kernel = launch(function, *args, **options)
        if kernel is not None and function.module.startswith("dsv4_kernels"):
            kernels.append(kernel)
        return kernel

    with mock.patch.object(JITFunction, "run", collected):
        yield kernels


def known_race(kernel: Any) -> str | None:
    """What is wrong with a compiled kernel that can pass every check and then fail under load.

    On gfx942, Triton 3.8.0's ping-pong pass puts a bare barrier among reads of LDS that are still
    in flight. Remove when the image's Triton has the fix, triton-lang/triton#11765.
    """
    if kernel.metadata.target.arch == "gfx942" and "rocdl.s.barrier" in kernel.asm["ttgir"]:
        return f"Triton compiles {kernel.name} with a race on LDS (triton-lang/triton#11696)"
    return None
