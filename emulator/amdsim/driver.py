"""A Triton driver whose GPU is the emulator, and whose memory is the host's.

Triton specialises, compiles, caches and calls its hooks as it does for a real GPU.
This needs a process without TRITON_INTERPRET.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from amdsim import gpus
from amdsim.errors import Unsupported
from amdsim.launch import Launch
from amdsim.machine import Order
from vllm_dsv4_rocm.compat.triton_interpreter import supply_mm_out_dtype

_SCALARS: dict[str, Callable[[Any], Any]] = {
    "i1": ctypes.c_bool,
    "u1": ctypes.c_bool,
    "i8": ctypes.c_int8,
    "u8": ctypes.c_uint8,
    "i16": ctypes.c_int16,
    "u16": ctypes.c_uint16,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
# Triton appends pointers to global scratch and to the profiler's.
_NO_SCRATCH = (bytes(8), bytes(8))


def _passed(kinds: Iterable[Any], values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """The arguments that reach the GPU: tuples flattened, and constants left out."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _storage(pointer: Any) -> torch.UntypedStorage:
    # `triton.reinterpret` wraps its tensor.
    tensor = pointer if isinstance(pointer, torch.Tensor) else pointer.base
    if not tensor.is_cpu:
        raise ValueError(f"the emulator needs tensors on the CPU, not on {tensor.device}")
    return tensor.untyped_storage()


@functools.cache
def _assembly(kernel_hash: str, name: str) -> str:
    """Triton hands a driver only the code object, but keeps the text in its cache."""
    files = get_cache_manager(kernel_hash).get_group(f"{name}.json")
    return Path(files[f"{name}.amdgcn"]).read_text()


class _Launcher:
    """What Triton calls to launch one compiled kernel."""

    def __init__(self, source: Any, metadata: Any) -> None:
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise Unsupported(f"{source.name}: Triton's global scratch memory")
        self._source, self._metadata = source, metadata
        self._assembly = _assembly(metadata.hash, source.name)
        driver.active.loaded.append(source.fn)

    def _launch(self, grid: tuple[int, int, int], values: Iterable[Any]) -> Launch:
        function, arguments, storages = self._source.fn.fn, [], []
        for kind, value in _passed(self._source.signature.values(), values):
            if kind.startswith("*"):
                storages.append(_storage(value))
                arguments.append(bytes(ctypes.c_uint64(value.data_ptr())))
            elif kind in _SCALARS:
                arguments.append(bytes(_SCALARS[kind](value)))
            else:
                raise Unsupported(f"{function.__name__}: an argument of type {kind}")
        return Launch(
            name=function.__name__,
            module=function.__module__,
            assembly=self._assembly,
            grid=grid,
            waves=self._metadata.num_warps,
            lds_bytes=self._metadata.shared,
            arguments=(*arguments, *_NO_SCRATCH),
            storages=tuple(storages),
            bounded=function.__module__.startswith(driver.active.bounded),
            order=driver.active.order,
        )

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        function: Any,
        packed_metadata: Any,
        launch_metadata: Any,
        enter_hook: Callable[[Any], None] | None,
        exit_hook: Callable[[Any], None] | None,
        *values: Any,
    ) -> None:
        if enter_hook is not None:
            enter_hook(launch_metadata)
        if x * y * z > 0:
            driver.active.submit(self._launch((int(x), int(y), int(z)), values))
        if exit_hook is not None:
            exit_hook(launch_metadata)


class _Utils:
    def __init__(self, gpu: gpus.Gpu) -> None:
        self._gpu = gpu

    def load_binary(
        self, name: str, binary: bytes, lds_bytes: int, device: object
    ) -> tuple[str, str, int, int, int]:
        """Handles of a module and a function, registers and spills (not counted), and threads."""
        return name, name, 0, 0, gpus.MOST_THREADS

    def unload_module(self, module: str) -> None:
        """A handle holds nothing."""

    def get_device_properties(self, device: object) -> dict[str, Any]:
        return {
            "arch": self._gpu.architecture,
            "max_shared_mem": self._gpu.lds_bytes,
            "multiprocessor_count": self._gpu.compute_units,
            "warpSize": self._gpu.lanes,
        }


class EmulatedDriver(DriverBase):
    """Compiles launches on CPU tensors for `architecture`, and gives each to `submit`.

    Kernels from modules whose names start with one of `bounded` may touch only the tensors that
    they are passed. Others, such as vLLM's, follow pointers that are stored in tensors.
    """

    launcher_cls = _Launcher

    def __init__(
        self,
        architecture: str,
        order: Order = "together",
        bounded: tuple[str, ...] = ("dsv4_kernels",),
    ) -> None:
        if knobs.runtime.interpret:
            raise RuntimeError("TRITON_INTERPRET is set, so no launch would reach the emulator")
        self.gpu, self.order, self.bounded = gpus.find(architecture), order, bounded
        self.utils = _Utils(self.gpu)
        self.loaded: list[Any] = []
        """The JIT functions that have a binary loaded."""
        supply_mm_out_dtype()

    def submit(self, launch: Launch) -> None:
        """Every launch passes through here. A subclass may record, alter or delay it."""
        launch.execute()

    @contextlib.contextmanager
    def activated(self) -> Iterator[Self]:
        """Be Triton's driver in the block, and then restore the previous one."""
        # Reading `active` would look for a real GPU.
        previous = driver._active
        driver.set_active(self)
        try:
            yield self
        finally:
            self._unload()
            driver.set_active(previous)

    def _unload(self) -> None:
        """Otherwise a kernel that is collected later gives its handle to another driver."""
        while self.loaded:
            kernels, *_ = self.loaded.pop().device_caches[self.get_current_device()]
            for kernel in kernels.values():
                kernel.module = kernel._run = None

    @classmethod
    def is_active(cls) -> bool:
        return isinstance(driver._active, cls)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", self.gpu.architecture, self.gpu.lanes)

    def get_current_device(self) -> str:
        """Triton keys its kernels and limits by device, so each architecture needs its own."""
        return self.gpu.architecture

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> NoReturn:
        raise Unsupported("timing a kernel, as autotuning does")

    def map_python_to_cpp_type(self, ty: str) -> NoReturn:
        raise Unsupported("launchers in C")


def emulating(
    architecture: str, order: Order = "together"
) -> contextlib.AbstractContextManager[EmulatedDriver]:
    """In the block, Triton launches on CPU tensors run as the assembly of `architecture`."""
    return EmulatedDriver(architecture, order).activated()
