"""A check of our own on the config of an engine, before any worker starts."""

from collections.abc import Callable
from typing import Any

_STOCK: dict[str, Any] = {}


def also_verify(architecture: str, check: Callable[[Any], None]) -> None:
    """Have vLLM call `check` with each `VllmConfig` of such a target. A second call replaces it.

    Remove when a registered model class can verify the config itself.
    """
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    if architecture not in MODELS_CONFIG_MAP:
        raise KeyError(f"vllm-dsv4-rocm extends vLLM's check of {architecture}, which is gone.")
    stock = _STOCK.setdefault(architecture, MODELS_CONFIG_MAP[architecture])

    class Verified(stock):  # type: ignore[misc, valid-type]
        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            check(vllm_config)
            stock.verify_and_update_config(vllm_config)

    MODELS_CONFIG_MAP[architecture] = Verified
