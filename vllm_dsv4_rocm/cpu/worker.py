"""vLLM's CPU worker, with PyTorch in the place of each compiled or uninterpretable call."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_dsv4_rocm.compat import vllm_cpu


class InterpretedWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vllm_cpu.patch()
        super().__init__(*args, **kwargs)
