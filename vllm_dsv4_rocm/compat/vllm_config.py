"""A check of our own on the config of a V4 engine, before any worker starts."""

from collections.abc import Callable
from typing import Any

_ARCHITECTURE = "DeepseekV4ForCausalLM"


def also_verify(check: Callable[[Any], None]) -> None:
    """Have vLLM call `check` with each `VllmConfig` of a V4 target. A second call replaces it.

    Remove when a registered model class can verify the config itself.
    """
    from vllm.model_executor.models import config

    class Verified(config.DeepseekV4ForCausalLMConfig):
        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            check(vllm_config)
            config.DeepseekV4ForCausalLMConfig.verify_and_update_config(vllm_config)

    if _ARCHITECTURE not in config.MODELS_CONFIG_MAP:
        raise KeyError(f"vllm-dsv4-rocm extends vLLM's check of {_ARCHITECTURE}, which is gone.")
    config.MODELS_CONFIG_MAP[_ARCHITECTURE] = Verified
