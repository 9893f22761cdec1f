"""V4.1's classes built in this process: refusals before the weights, and hand-over."""

from unittest import mock

import pytest
from safetensors.torch import load_file

from tests.models.test_construction import _one_rank, build, configure, load  # noqa: F401
from vllm_dsv4_rocm.errors import SetupError

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]


@pytest.fixture
def target():
    from vllm_dsv4_rocm.models.v41.target import DeepseekV41ForCausalLM

    return DeepseekV41ForCausalLM


@pytest.fixture
def folder(checkpoint):
    return checkpoint(model="v4.1")


def test_too_little_host_memory_is_one_line(target, folder, monkeypatch):
    from vllm_dsv4_rocm.deployment import host_memory

    config = configure(folder)
    config.engram_config.cpu_offload = True
    tables = load_file(folder / "model.safetensors")
    needed = sum(tensor.nbytes for name, tensor in tables.items() if ".engram.embed." in name)
    monkeypatch.setattr(host_memory, "get_available_memory", lambda: needed)
    build(target, config, "meta")
    monkeypatch.setattr(host_memory, "get_available_memory", lambda: needed - 1)
    config = configure(folder)
    config.engram_config.cpu_offload = True
    with pytest.raises(SetupError, match=r"^The Engram tables need .*cpu_offload.*$"):
        build(target, config, "meta")


def test_another_tokenizer_is_refused(target, checkpoint):
    folder = checkpoint(model="v4.1", engram_compressed_vocab_size=300)
    with pytest.raises(SetupError, match=r"has 355 classes of token.* made for 300"):
        build(target, configure(folder), "meta")


def test_a_scale_that_is_no_power_of_two_is_refused(target, folder):
    tensors, name = load_file(folder / "model.safetensors"), "layers.2.attn.wq_b.scale"
    tensors[name] = tensors[name].float() * 1.5
    with pytest.raises(SetupError, match=f"{name} holds a scale that is no power of two"):
        build(target, configure(folder)).load_weights(tensors.items())


def test_the_vision_tower_is_passed_over(target, folder):
    tensors = load_file(folder / "model.safetensors")
    names = ("vision.blocks.0.attn.qkv.weight", "image_start", "layers.0.ffn.gate.bias_vl")
    plain = build(target, configure(folder)).load_weights(tensors.items())
    tensors |= dict.fromkeys(names, tensors["norm.weight"])
    assert build(target, configure(folder)).load_weights(tensors.items()) == plain


def test_vllms_class_gets_what_we_lack(target, folder, monkeypatch):
    from vllm.models import deepseek_v41

    config = configure(folder)
    config.parallel_config.ubatch_size = 2
    stock = mock.create_autospec(deepseek_v41.DeepseekV41ForCausalLM)
    monkeypatch.setattr(deepseek_v41, "DeepseekV41ForCausalLM", stock)
    assert build(target, config) is stock.return_value


def test_a_dummy_step_that_repeats_a_layer_gives_the_draft_one_state(target, folder):
    from vllm_dsv4_rocm.models.launches.dummy_run import DummyRun
    from vllm_dsv4_rocm.models.v41.decoder import Flow

    config = configure(folder)
    model = load(target, config, load_file(folder / "model.safetensors"))
    with (
        mock.patch.object(Flow, "states", autospec=True, side_effect=Flow.states) as states,
        DummyRun(config, model).step(2, None, [0, 0, 0]) as forward,
    ):
        forward()
    assert states.call_count == 1
