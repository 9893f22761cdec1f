"""Have vLLM build and validate its config for a GPU that this process does not have.

Remove when vLLM's ROCm platform can be imported with no GPU, and told which one to assume.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock


def _always(value: Any) -> Any:
    return classmethod(lambda *_, **__: value)


def finish_as_rocm(config: Any) -> None:
    """The one choice of memory that `with_rocms_rules` does not reach.

    RDMA cannot register an extensible cache there, so a connector such as NIXL gets a fixed one,
    and with it a lower default for --gpu-memory-utilization.
    """
    from vllm.config.kv_transfer import KVCacheAccess

    transfer = config.kv_transfer_config
    if transfer is not None and KVCacheAccess.REGISTERS in transfer.kv_cache_access():
        config.cache_config.enable_extensible_kv_cache = False


@contextlib.contextmanager
def with_rocms_rules() -> Iterator[None]:
    """Inside `as_gpu`, `VllmConfig` takes the platform for ROCm, as in its rules for DBO.

    The platform itself cannot claim that, or other modules would import ROCm's libraries.
    """
    from vllm.config import vllm as module

    real = module.current_platform

    class Rocm:
        is_rocm = _always(True)

        def __getattr__(self, name: str) -> Any:
            return getattr(real, name)

    # The original would remember its answer for the rest of the process.
    uncached = module.default_breakable_cudagraph_architectures.__wrapped__
    with mock.patch.multiple(
        module, current_platform=Rocm(), default_breakable_cudagraph_architectures=uncached
    ):
        yield


@contextlib.contextmanager
def as_gpu(name: str, memory_bytes: int, models: Mapping[str, type]) -> Iterator[None]:
    """In the block, vLLM's platform answers the config's questions as `RocmPlatform` does.

    Modules hold the platform object itself, so it changes its class. `models` are the classes of
    architectures, which vLLM would otherwise inspect in a new process each.
    """
    from vllm import ModelRegistry
    from vllm.platforms import Platform, PlatformEnum, current_platform

    class Planned(Platform):
        _enum = PlatformEnum.OOT
        device_name, device_type = "rocm", "cuda"
        get_device_name = _always(name)
        get_device_total_memory = _always(memory_bytes)
        is_cuda_alike = is_sleep_mode_available = is_cumem_allocator_available = _always(True)
        support_hybrid_kv_cache = support_static_graph_mode = supports_eplb = _always(True)

    real, current_platform.__class__ = type(current_platform), Planned
    try:
        with mock.patch.dict(ModelRegistry.models):
            for architecture, model in models.items():
                ModelRegistry.register_model(architecture, model)
            yield
    finally:
        current_platform.__class__ = real


def config_class(model_type: str) -> Any:
    """The one through which vLLM reads such a config.json: its own, or else transformers'."""
    from transformers import CONFIG_MAPPING
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    return (_CONFIG_REGISTRY if model_type in _CONFIG_REGISTRY else CONFIG_MAPPING)[model_type]
