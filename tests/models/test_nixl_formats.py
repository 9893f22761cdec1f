"""The hash that NixlConnector's handshake compares, which refuses a peer whose hash differs."""

from unittest import mock

import pytest

from tests.models.test_construction import _one_rank, build, classes, configure  # noqa: F401

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_each_pair_of_formats_has_its_own(is_handed_over, checkpoint, classes):  # noqa: F811
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, metadata
    from vllm.platforms import current_platform

    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    config = configure(checkpoint("bf16"), kv_transfer_config=transfer, kv_cache_dtype="fp8")
    config.parallel_config.ubatch_size = 2 if is_handed_over else 0
    vllms = metadata.compute_nixl_compatibility_hash

    def hashed(is_fnuz, index_keys):
        config.attention_config.indexer_kv_dtype = index_keys
        with mock.patch.object(type(current_platform), "is_fp8_fnuz", return_value=is_fnuz):
            return base_worker.compute_nixl_compatibility_hash(config, "A", transfer_mode="pull")

    with mock.patch.object(base_worker, "compute_nixl_compatibility_hash", vllms):
        build(classes["target"], config, "meta")
        gfx942, gfx950, with_aiter = (
            hashed(True, "fp8"),
            hashed(False, "fp8"),
            hashed(False, "mxfp4"),
        )
        assert hashed(False, "auto") == gfx950
    # A peer without the plugin does not say which it has.
    assert len({gfx942, gfx950, with_aiter, vllms(config, "A")}) == 4
