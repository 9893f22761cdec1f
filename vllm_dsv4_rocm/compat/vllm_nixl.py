"""What a NIXL pair needs for right results: equal cache formats, and whole windows."""

import dataclasses
import inspect
from collections.abc import Set
from functools import wraps
from typing import Any

from vllm_dsv4_rocm.compat import logger, replace

_CONNECTORS = ("NixlConnector", "NixlPushConnector")


def cache_formats(config: Any) -> str:
    """What differs among GPUs and backends at equal names and sizes. Ask once layers are built."""
    from vllm.platforms import current_platform

    window = "fnuz" if current_platform.is_fp8_fnuz() else "ocp"
    return f"{window} window, {config.attention_config.resolve_indexer_kv_dtype('fp8')} index keys"


def compare_cache_formats(config: Any) -> None:
    """Call it as a V4 model is built, by either class. Remove when vLLM's hash covers both."""
    if config.kv_transfer_config is None:
        return
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, metadata

    def with_formats(config: Any, backend_name: str, **options: Any) -> str:
        formats = cache_formats(config)
        logger().info_once("The NIXL peer needs this plugin, and caches with: %s.", formats)
        named = f"{backend_name} ({formats})"
        return metadata.compute_nixl_compatibility_hash(config, named, **options)

    replace(base_worker, "compute_nixl_compatibility_hash", with_formats)


def _with_oldest_token(layer: Any) -> Any:
    manager = layer.manager_config
    if getattr(manager.params, "extra_retained_tokens", None) != 0:
        return layer
    widened = manager.replace_params(extra_retained_tokens=1)
    return dataclasses.replace(layer, manager_config=widened)


def move_whole_windows(architectures: Set[str]) -> None:
    """Have both sides keep one more token of each sliding window of these models.

    The decode side computes the prompt's last token again, but vLLM moves only the window of the
    token after it. Where the missing token ends a page, the null block is read in its place.
    Remove when vLLM's prefill side leaves that token out for every model with a window.
    """
    from vllm.v1.core import kv_cache_planning

    stock = inspect.unwrap(kv_cache_planning.get_kv_cache_groups_from_builder)

    @wraps(stock)
    def grouped(builder: Any, config: Any, layers: dict[str, Any]) -> Any:
        transfer = config.kv_transfer_config
        is_paired = transfer is not None and any(map(transfer.has_connector, _CONNECTORS))
        if is_paired and not architectures.isdisjoint(config.model_config.architectures):
            layers = {name: _with_oldest_token(layer) for name, layer in layers.items()}
        return stock(builder, config, layers)

    replace(kv_cache_planning, "get_kv_cache_groups_from_builder", grouped)
