"""vLLM's CPU worker, with PyTorch in the place of each compiled or uninterpretable call."""

from typing import Any

from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_dsv4_rocm.compat import vllm_cpu

DeviceRuntimeFactory.register(PlatformEnum.CPU, "vllm_dsv4_rocm.cpu.offloading", "HostRuntime")


class InterpretedWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vllm_cpu.patch()
        super().__init__(*args, **kwargs)
