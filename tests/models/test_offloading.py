"""--kv-offloading-size gives back a prefix that the device has lost, with the agentic settings."""

import pytest
import torch

from tests.harness import in_engine, prompt
from tests.models.outputs import generate, scored
from tests.models.test_construction import configure
from tests.models.test_pairs import counted, reset_prefix_cache

TURN, REPLY = prompt(600), 6


def turns(llm):
    """A hit in the device's cache, and then one in the host's."""
    generate(llm, [TURN], 1)
    (near,) = generate(llm, [TURN], REPLY)
    reset_prefix_cache(llm)
    llm.collective_rpc(forget)
    (far,) = generate(llm, [TURN], REPLY)
    loaded = counted(llm, "prompt_tokens_by_source", source="external_kv_transfer")
    return scored(near, TURN), scored(far, TURN), loaded


def forget(worker):
    """Freed blocks keep their bytes, and would hide a load that left some out."""
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        if isinstance(cache := getattr(layer, "kv_cache", None), torch.Tensor):
            cache.zero_()


@pytest.mark.full
@pytest.mark.parametrize("model", ["v4", "v4.1"])
def test_a_prefix_comes_back_from_host_memory(model, checkpoint):
    near, far, loaded = in_engine(
        turns,
        checkpoint(draft="dspark", model=model),
        kv_offloading_size=0.25,
        swa_bounded_replay=False,
        speculative_config={"method": "dspark", "num_speculative_tokens": 6},
        disable_log_stats=False,
    )
    assert loaded >= 256 and far.tokens == near.tokens
    torch.testing.assert_close(far.logprobs, near.logprobs, rtol=0, atol=0.02)


def test_plain_vllm_serve_refuses_it_beside_another_connector(checkpoint):
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    with pytest.raises(ValueError, match="would replace NixlConnector"):
        configure(checkpoint(), kv_transfer_config=transfer, kv_offloading_size=1)
