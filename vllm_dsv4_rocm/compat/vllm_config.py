"""Checks and defaults of our own for the config of an engine, before any worker starts."""

from collections.abc import Callable, Set
from typing import Any
from unittest import mock

from vllm_dsv4_rocm.compat import replace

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


def also_break_graphs(architectures: Set[str], applies: Callable[[Any], bool]) -> None:
    """Make breakable graphs the default of these models, as they are on CUDA, where `applies`.

    Without them, mixed steps on ROCm have no graph. Remove when a model class can ask for them.
    """
    from vllm.config import VllmConfig

    name = "_uses_breakable_cudagraph_by_default"
    stock = _STOCK.setdefault(name, getattr(VllmConfig, name))

    def by_default(config: Any) -> bool:
        model = config.model_config
        is_ours = model is not None and not architectures.isdisjoint(model.architectures)
        return stock(config) or (is_ours and applies(config))

    replace(VllmConfig, name, by_default)


def allow_overlap_with_engram(applies: Callable[[Any], bool]) -> None:
    """vLLM refuses --enable-dbo for any model with Engram. Lift that where `applies`.

    Remove when a model class can say that it keeps the halves' histories apart.
    """
    from vllm.config import VllmConfig

    name = "_resolve_and_verify_engram_config"
    stock = _STOCK.setdefault(name, getattr(VllmConfig, name))

    def verify(config: Any) -> None:
        parallel = config.parallel_config
        is_refused = parallel.enable_dbo and not (config.model_config and applies(config))
        with mock.patch.object(parallel, "enable_dbo", is_refused):
            stock(config)

    replace(VllmConfig, name, verify)
