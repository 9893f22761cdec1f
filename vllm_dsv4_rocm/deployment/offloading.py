"""What vLLM's cache in host memory, --kv-offloading-size, cannot be combined with."""

import math
from typing import TYPE_CHECKING

from vllm_dsv4_rocm.errors import SetupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_OWN_CONNECTORS = {
    "native": ("OffloadingConnector", "SimpleCPUOffloadConnector"),
    "lmcache": ("LMCacheMPConnector",),
}
"""By --kv-offloading-backend."""


def check_connector(size: float | None, backend: str, connector: str | None) -> None:
    if size is None:
        return
    if not 0 < size < math.inf and backend == "native":
        raise SetupError(f"--kv-offloading-size needs a positive number of GiB, not {size:g}.")
    if connector is not None and connector not in _OWN_CONNECTORS[backend]:
        raise SetupError(
            f"vLLM would replace {connector} with the connector of --kv-offloading-size, and not "
            "say so. Drop that flag, or list an OffloadingConnector in a MultiConnector."
        )


def check(config: "VllmConfig") -> None:
    """For the moment when vLLM builds its config, before it has replaced the user's connector."""
    cache, transfer = config.cache_config, config.kv_transfer_config
    connector = transfer.kv_connector if transfer else None
    check_connector(cache.kv_offloading_size, cache.kv_offloading_backend, connector)
