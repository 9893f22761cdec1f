"""An offloaded cache must fit the host before any weight loads."""

from types import SimpleNamespace

import pytest

from tests.deployment.test_deepep import FLASH
from vllm_dsv4_rocm.errors import SetupError

GIB = 1 << 30
OWN = {"cpu_bytes_to_use": 100.0 * GIB}
BESIDE_NIXL = {
    "connectors": [{"kv_connector": "NixlConnector"}, {"kv_connector_extra_config": OWN}]
}


@pytest.mark.parametrize("extra", [OWN, BESIDE_NIXL])
def test_each_data_parallel_rank_needs_its_own(extra, monkeypatch):
    from vllm_dsv4_rocm.deployment import host_memory

    config = SimpleNamespace(
        engram_config=None,
        kv_transfer_config=SimpleNamespace(kv_connector_extra_config=extra),
        parallel_config=SimpleNamespace(
            data_parallel_size_local=4, nnodes_within_dp=1, node_rank=0
        ),
    )
    monkeypatch.setattr(host_memory, "get_available_memory", lambda: 400 * GIB)
    host_memory.check(config, FLASH)
    monkeypatch.setattr(host_memory, "get_available_memory", lambda: 399 * GIB)
    with pytest.raises(SetupError, match=r"needs 400.0 GiB .* Lower --kv-offloading-size"):
        host_memory.check(config, FLASH)
