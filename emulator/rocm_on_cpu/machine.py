"""Make PyTorch and Triton in this process act as on a node of AMD GPUs."""

import collections
import functools
import sys
import threading
from types import SimpleNamespace
from typing import Any

import triton

import rocm_on_cpu
from amdsim import EmulatedDriver, Launch, gpus
from rocm_on_cpu import hip
from vllm_dsv4_rocm import compat

_HIP_VERSION = "7.15.0"
"""What PyTorch reports in vLLM's image."""
_NVIDIA_ONLY = (
    "cutlass",
    "flashinfer",
    "humming",
    "nixl_ep",
    "quack",
    "tokenspeed_mla",
    "vllm.cumem_allocator",
    "vllm.third_party.deep_gemm",
)
"""vLLM's public wheel brings these. Its ROCm image lacks them, or has other builds."""

LAUNCHES: collections.Counter[str] = collections.Counter()
"""How often each Triton kernel has run as assembly, in replays too."""


@hip.kernel
def _execute(launch: Launch) -> None:
    LAUNCHES[f"{launch.module}.{launch.name}"] += 1
    launch.execute()


class _Driver(EmulatedDriver):
    def submit(self, launch: Launch) -> None:
        _execute(launch)


def _loading(module: Any, function: Any, name: str, files: Any, digest: str) -> None:
    hip.first_use(f"the binary {name} {digest[:12]}")


def _properties(*_: Any, **__: Any) -> SimpleNamespace:
    gpu = gpus.find(rocm_on_cpu.architecture())
    # As HIP does, gfx942 is 9.4 and gfx1201 is 12.0.
    major, minor = int(gpu.architecture[3:-2]), int(gpu.architecture[-2])
    return SimpleNamespace(
        name=rocm_on_cpu.gpu_name(),
        gcnArchName=gpu.architecture + ":sramecc+:xnack-" * (major == 9),
        major=major,
        minor=minor,
        multi_processor_count=gpu.compute_units,
        total_memory=rocm_on_cpu.MEMORY_BYTES,
        warp_size=gpu.lanes,
        shared_memory_per_block=gpu.lds_bytes,
    )


def _returning(value: Any) -> Any:
    return lambda *_, **__: value


def _replace(owner: Any, **members: Any) -> None:
    for name, member in members.items():
        compat.replace(owner, name, member)


@functools.cache
def install() -> None:
    """Call this before vLLM is imported, since it keeps some of PyTorch's functions."""
    sys.modules.update(dict.fromkeys(_NVIDIA_ONLY))  # type: ignore[arg-type]
    import torch._dynamo  # It reads the real classes and functions as it is imported.

    torch.version.hip, torch.version.cuda = _HIP_VERSION, None
    memory = (rocm_on_cpu.MEMORY_BYTES, rocm_on_cpu.MEMORY_BYTES)
    for owner in (torch, torch.cuda):
        _replace(owner, Stream=hip.Stream, Event=hip.Event)
    for owner in (torch.cuda, torch.accelerator):
        _replace(
            owner,
            current_stream=hip.current_stream,
            set_stream=hip.set_stream,
            synchronize=hip.synchronize,
            empty_cache=_returning(None),
            # No memory is counted as used.
            memory_stats=_returning({}),
            memory_allocated=_returning(0),
            memory_reserved=_returning(0),
            max_memory_allocated=_returning(0),
            reset_peak_memory_stats=_returning(None),
        )
    _replace(
        torch.cuda,
        stream=hip.on_stream,
        CUDAGraph=hip.Graph,
        graph=hip.capturing,
        graph_pool_handle=_returning((0, 1)),
        is_current_stream_capturing=hip.is_capturing,
        current_device=_returning(0),
        current_blas_handle=_returning(0),
        get_device_properties=_properties,
        mem_get_info=_returning(memory),
    )
    _replace(
        torch.accelerator,
        current_device_index=_returning(0),
        set_device_index=_returning(None),
        get_memory_info=_returning(memory),
        empty_host_cache=_returning(None),
    )
    _replace(threading.Thread, run=hip.in_thread(threading.Thread.run))
    _replace(torch.Tensor, pin_memory=lambda tensor: tensor, record_stream=_returning(None))
    triton.runtime.driver.set_active(_Driver(rocm_on_cpu.architecture()))
    triton.knobs.runtime.kernel_load_start_hook.add(_loading)
