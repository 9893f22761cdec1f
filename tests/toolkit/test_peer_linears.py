"""`bench` runs on one GPU, but vLLM's class must have the kernels that a real rank would."""

from types import SimpleNamespace

import pytest
from vllm.config import KernelConfig
from vllm.models.deepseek_v41.nvidia import quantization

from vllm_dsv4_rocm.toolkit.bench import child, plans


@pytest.mark.parametrize(
    ("name", "is_ours", "as_bf16"),
    [("v41-tp4", False, True), ("v41-tp4", True, False), ("agentic", False, False)],
)
def test_on_hopper_the_v41_peer_has_the_linears_of_tp4(name, is_ours, as_bf16, monkeypatch):
    hopper = SimpleNamespace(is_cuda=lambda: True, is_device_capability=lambda wanted: wanted == 90)
    config = SimpleNamespace(kernel_config=KernelConfig())
    monkeypatch.setattr("vllm.platforms.current_platform", hopper)
    monkeypatch.setattr(quantization, "current_platform", hopper)
    monkeypatch.setattr(quantization, "get_current_vllm_config", lambda: config)
    monkeypatch.setattr(quantization, "get_tensor_model_parallel_world_size", lambda: 1)
    with child.as_one_rank(plans.make(name), is_ours):
        assert quantization.mxfp8_linear_as_bf16() == as_bf16
