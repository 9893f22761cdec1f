"""Many processes that compile with no GPU, and one that has the GPU to itself."""

import os
import queue
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.toolkit.tune import timer
from vllm_dsv4_rocm.toolkit.tune.work import Work, call
from vllm_dsv4_rocm.toolkit.worker import Failure, Worker

Result = TypeVar("Result")

_COMPILE_SECONDS, _RUN_SECONDS = 120, 180
_MAX_JOBS = 24
"""Each holds about a gigabyte, and one GPU cannot time what more of them would build."""


def default_jobs() -> int:
    """Two cores are left to the search and the timer."""
    return max(1, min(_MAX_JOBS, len(os.sched_getaffinity(0)) - 2))


def _become_compiler() -> None:
    os.nice(10)
    # A failed pass prints its whole module. The exception, which is reported, has the cause.
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(silence, stream.fileno())


def _become_timer() -> None:
    """Its inputs are small, and threads that spin would take the compilers' cores."""
    torch.set_num_threads(1)


def build(gpu: Gpu, launches: Sequence[Launch]) -> None:
    """Fill Triton's cache on disk, where the timer and later the server find the binaries."""
    with triton_jit.held_back() as held:
        for launch in launches:
            call(gpu, launch.op, launch.args)
    with triton_jit.targeting(gpu):
        for each in held:
            kernel = each.compile()
            if race := triton_jit.known_race(kernel):
                raise Failure(race)
            if (needed := kernel.metadata.shared) > gpu.lds_bytes:
                raise Failure(f"it needs {needed} bytes of LDS, and {gpu.name} has {gpu.lds_bytes}")


class Processes:
    """The `Pool` of a real run. Its processes start at once, so make it early."""

    def __init__(self, device: torch.device, jobs: int) -> None:
        self.jobs, self._device = jobs, device
        self._timer = Worker(_become_timer)
        self._compilers = [Worker(_become_compiler) for _ in range(jobs)]
        self._idle = queue.SimpleQueue[Worker]()
        for compiler in self._compilers:
            self._idle.put(compiler)
        self._threads = ThreadPoolExecutor(jobs)

    def _compile(self, gpu: Gpu, launches: Sequence[Launch]) -> None:
        compiler = self._idle.get()
        try:
            compiler.call(_COMPILE_SECONDS, build, gpu, launches)
        finally:
            self._idle.put(compiler)

    def compile(self, gpu: Gpu, launches: Sequence[Launch]) -> Future[None]:
        return self._threads.submit(self._compile, gpu, launches)

    def on_gpu(self, seconds: float, function: Callable[..., Result], *args: Any) -> Result:
        """`function` takes the device, and then `args`."""
        return self._timer.call(seconds, function, self._device, *args)

    def microseconds(self, gpu: Gpu, work: Work) -> float:
        return self.on_gpu(_RUN_SECONDS, timer.microseconds, gpu, work)

    def check(self, gpu: Gpu, launch: Launch) -> None:
        self.on_gpu(_RUN_SECONDS, timer.check, gpu, launch)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in (self._timer, *self._compilers):
            worker.close()
        self._threads.shutdown()
