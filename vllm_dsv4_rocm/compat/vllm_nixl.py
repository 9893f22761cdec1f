"""Make NixlConnector's handshake refuse a peer whose cache bytes mean something else."""

from typing import Any

from vllm_dsv4_rocm.compat import logger, replace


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
