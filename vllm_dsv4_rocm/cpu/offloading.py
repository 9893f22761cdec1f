"""The copies of --kv-offloading-size, which vLLM makes only on GPUs. These are synchronous."""

import ctypes
from collections.abc import Sequence

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class _Stream(CopyStream):
    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        copies = np.stack((batch.dst_ptrs, batch.src_ptrs, batch.sizes), 1)[:num_ops]
        for target, source, size in copies.tolist():
            ctypes.memmove(target, source, size)

    def done(self) -> bool:
        return True

    def _nothing(self, *_: CopyStream) -> None:
        """No copy is ever pending, and none is timed."""

    wait_for_compute = make_compute_wait = wait_for = _nothing
    abort = synchronize = elapsed_seconds = _nothing


class _Engine(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> CopyStream:
        return _Stream()

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(*np.zeros((3, num_ops), np.uint64))


class HostRuntime(DeviceRuntime):
    # As on ROCm, each rank has memory of its own.
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> CopyEngine:
        return _Engine(device_to_cpu)
