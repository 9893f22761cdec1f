"""vLLM's real `RocmPlatform`. Only where tensors live and how ranks talk are changed."""

import importlib
from typing import Any

import torch
from vllm.platforms.rocm import RocmPlatform

import rocm_on_cpu

_TOKENS, _REQUESTS = 128, 4


class RocmOnCpu(RocmPlatform):
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    # Inductor would need a C++ compiler, for a few small functions such as the embedding's mask.
    simple_compile_backend = "eager"

    def __getattr__(self, name: str) -> Any:
        """vLLM looks for streams and graph pools in the module named by `device_type`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cuda, name, None)

    @classmethod
    def import_kernels(cls) -> None:
        """The installed extension is CUDA's."""
        importlib.import_module("rocm_on_cpu.compiled_ops")

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM's default batches, which it runs several times at start-up, would take hours."""
        from vllm.engine.arg_utils import EngineArgs
        from vllm.usage.usage_lib import UsageContext

        super().pre_register_and_update(parser)
        defaults = [dict.fromkeys((None, *UsageContext), size) for size in (_TOKENS, _REQUESTS)]
        EngineArgs.get_batch_defaults = classmethod(lambda *_: defaults)

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "rocm_on_cpu.worker.EmulatedWorker"
        super().check_and_update_config(config)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "rocm_on_cpu.communicator.HostCommunicator"

    @classmethod
    def device_count(cls) -> int:
        return rocm_on_cpu.GPUS

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return False

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0

    @classmethod
    def set_device(cls, device: Any) -> None:
        """Every rank's memory is the host's."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded the host's generator."""
