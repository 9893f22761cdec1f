"""Watch Triton's launches, hold them back, or compile them, even for an absent GPU.

These blocks replace `kernel[grid]` and the active driver while they last. `held_back` works in the
interpreter too. Remove the patches when Triton can intercept a launch and name a target.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from triton import AsyncCompileMode, FutureKernel
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import KernelInterface

from dsv4_kernels.cases.served import MAX_SMALL_STORAGE, Binary
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm.compat import replaced, triton_threads

_MAX_THREADS = 16
"""Untuned. Many wait for AMD's linker: simulated on gfx942's builds, 16 match 8 that never wait."""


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
    return replaced(driver, "_active", _AbsentDriver(gpu))


def described(value: Any) -> Any:
    """Arguments in a form that can be compared, with each tensor as all that selects a binary."""
    if isinstance(value, torch.Tensor):
        is_aligned = value.storage_offset() * value.itemsize % 16 == 0
        is_large = value.untyped_storage().nbytes() > MAX_SMALL_STORAGE
        return tuple(value.shape), value.stride(), value.dtype, is_aligned, is_large
    if isinstance(value, dict):
        return described(tuple(value.items()))
    return tuple(map(described, value)) if isinstance(value, tuple | list) else repr(value)


class KernelLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def described(self) -> Any:
        return self.kernel.fn.__qualname__, described(self[1:])

    def binary(self) -> Binary:
        """By Triton's own specialisation for the active driver's target. Nothing is built."""
        bind = self.kernel.device_caches[driver.active.get_current_device()][-1]
        _, specialization, tuning = bind(*self.args, **self.options)
        return Binary(self.kernel.__name__, f"{specialization} {tuning}")

    def compile(self) -> Any:
        """For the active driver's target, without running it."""
        return self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.options)


_Handler = Callable[[KernelLaunch, Callable[..., Any]], Any]
"""It gets a launch, and the function that would have made it."""


def _intercepting(handle: _Handler) -> contextlib.AbstractContextManager[None]:
    usual = KernelInterface.__getitem__

    def launcher(kernel: Any, grid: tuple[int, ...]) -> Callable[..., Any]:
        launch = usual(kernel, grid)
        return lambda *args, **options: handle(KernelLaunch(kernel, grid, args, options), launch)

    return replaced(KernelInterface, "__getitem__", launcher)


@contextlib.contextmanager
def held_back() -> Iterator[list[KernelLaunch]]:
    """Launches in the block are only listed, so their outputs are garbage."""
    seen: list[KernelLaunch] = []
    with _intercepting(lambda launch, _: seen.append(launch)):
        yield seen


def dropping() -> contextlib.AbstractContextManager[None]:
    """As `held_back`, but with no list that would keep their tensors alive."""
    return _intercepting(lambda *_: None)


@contextlib.contextmanager
def compiling_only() -> Iterator[dict[str, Any]]:
    """Launches in the block compile side by side and never run, so their outputs are garbage.

    On exit, the dictionary holds the distinct compiled kernels by hash.
    """
    built: dict[str, Any] = {}
    kernels: list[Any] = []
    with (
        triton_threads.parsing_in_turn(),
        triton_threads.linking_alone(),
        ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool,
        AsyncCompileMode(pool),
        _intercepting(lambda launch, _: kernels.append(launch.compile())),
    ):
        yield built
    for kernel in kernels:
        kernel = kernel.result() if isinstance(kernel, FutureKernel) else kernel
        built[kernel.hash] = kernel


@contextlib.contextmanager
def watching() -> Iterator[dict[Binary, Any]]:
    """Collect the compiled kernels of ours that the block runs. The interpreter has none."""
    ran: dict[Binary, Any] = {}

    def run(launch: KernelLaunch, usual: Callable[..., Any]) -> Any:
        compiled = usual(*launch.args, **launch.options)
        if compiled is not None and launch.kernel.fn.__module__.startswith("dsv4_kernels"):
            ran[launch.binary()] = compiled
        return compiled

    with _intercepting(run):
        yield ran


def known_race(kernel: Any) -> str | None:
    """What is wrong with a compiled kernel that can pass every check and then fail under load.

    On gfx942, Triton 3.8.0's ping-pong pass puts a bare barrier among reads of LDS that are still
    in flight. Remove when the image's Triton has the fix, triton-lang/triton#11765.
    """
    if kernel.metadata.target.arch == "gfx942" and "rocdl.s.barrier" in kernel.asm["ttgir"]:
        return f"Triton compiles {kernel.name} with a race on LDS (triton-lang/triton#11696)"
    return None
