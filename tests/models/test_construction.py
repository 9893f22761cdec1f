"""The model classes built in this process, with no engine: refusals, loading and hand-over."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests import published
from vllm_dsv4_rocm.checkpoint import headers
from vllm_dsv4_rocm.checkpoint.tensors import DTYPES
from vllm_dsv4_rocm.errors import SetupError

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]


def configure(folder, **options):
    from vllm import EngineArgs

    defaults = {"max_model_len": 1024, "enforce_eager": True, "skip_tokenizer_init": True}
    return EngineArgs(str(folder), **defaults | options).create_engine_config()


@contextlib.contextmanager
def as_only_rank(config, store):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel()
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(scope="module", autouse=True)
def _one_rank(checkpoint, tmp_path_factory):
    from vllm_dsv4_rocm.compat import vllm_cpu

    # No worker starts here, and on a host with AMX the weights do not load without its patches.
    vllm_cpu.patch()
    with as_only_rank(configure(checkpoint()), tmp_path_factory.mktemp("ranks") / "store"):
        yield


@pytest.fixture(scope="module")
def classes():
    from vllm_dsv4_rocm.models.v4 import dspark, mtp, target

    return {
        "target": target.DeepseekV4ForCausalLM,
        "mtp": mtp.MtpDraft,
        "dspark": dspark.DSparkDraft,
    }


@contextlib.contextmanager
def building(config, device="cpu"):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding
    from vllm.utils.torch_utils import set_default_torch_dtype

    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        torch.device(device),
        mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True),
    ):
        yield


def build(cls, config, device="cpu"):
    with building(config, device):
        return cls(vllm_config=config)


def load(cls, config, tensors, device="cpu"):
    """The steps of vLLM's own first load. With no tensors, its dummy loader fills the model."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader, utils
    from vllm.model_executor.model_loader.reload import direct

    with building(config, device):
        model = utils.initialize_model(config, model_class=cls)
    with set_current_vllm_config(config):
        if direct.direct_reload_enabled():
            direct.track_loaded_params(model)
        if tensors is None:
            get_model_loader(config.load_config).load_weights(model, config.model_config)
        else:
            model.load_weights(tensors.items())
        utils.process_weights_after_loading(model, config.model_config, torch.device(device))
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 64}, "--block-size 256"),
        ({"dtype": "float16"}, "--dtype bfloat16"),
    ],
)
def test_plain_vllm_serve_is_refused_before_any_weight(options, message, checkpoint, classes):
    with pytest.raises(SetupError, match=message):
        build(classes["target"], configure(checkpoint(), **options))


def test_preparing_weights_twice_changes_nothing_and_copies_none(checkpoint, classes):
    model = build(classes["target"], configure(checkpoint()))
    model.load_weights(load_file(checkpoint() / "model.safetensors").items())
    states = []
    for _ in range(2):
        for module in model.modules():
            if method := getattr(module, "quant_method", None):
                method.process_weights_after_loading(module)
        tensors = [*model.named_parameters(), *model.named_buffers()]
        states.append(
            {name: tensor.flatten().view(torch.uint8).clone() for name, tensor in tensors}
        )
    torch.testing.assert_close(*states, rtol=0, atol=0)
    held = sum(len(raw) for name, raw in states[1].items() if "cos_sin" not in name)
    assert held < 1.02 * (checkpoint() / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["target", "mtp", "dspark"])
@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("kernel_config", "moe_backend", "aiter_mega_moe"),
        ("hf_config", "quantization_config", {"quant_method": "quark"}),
        ("hf_config", "quantization_config", {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}),
        ("hf_config", "vision_n_layers", 4),
        ("hf_config", "scoring_func", "sigmoid"),
        ("hf_config", "swiglu_limit", 256.0),
        ("hf_config", "moe_intermediate_size", 96),
    ],
)
def test_vllms_class_gets_what_we_lack(name, part, field, value, checkpoint, classes, monkeypatch):
    from vllm.models import deepseek_v4

    config, ours = configure(checkpoint()), classes[name]
    setattr(getattr(config.model_config if part == "hf_config" else config, part), field, value)
    stock = mock.create_autospec(getattr(deepseek_v4, ours.stock))
    monkeypatch.setattr(deepseek_v4, ours.stock, stock)
    assert build(ours, config) is stock.return_value


@pytest.mark.parametrize("name", ["target", "mtp", "dspark"])
def test_vllm_can_prepare_its_own_class_from_ours(name, classes):
    from vllm.models import deepseek_v4

    stock = getattr(deepseek_v4, classes[name].stock)
    for attribute in ("hf_to_vllm_mapper", "packed_modules_mapping"):
        if hasattr(stock, attribute):
            assert getattr(classes[name], attribute) == getattr(stock, attribute)


def test_cache_names_and_specs_equal_vllms(checkpoint, classes):
    """So the other side of a prefill and decode pair may run without the plugin."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.models import deepseek_v4

    def caches(cls):
        config = configure(checkpoint("bf16"), kv_cache_dtype="fp8", block_size=256)
        build(cls, config, "meta")
        layers = config.compilation_config.static_forward_context
        specs = {
            name: layer.get_kv_cache_config(config)
            for name, layer in layers.items()
            if isinstance(layer, AttentionLayerBase)
        }
        return [(name, dataclasses.asdict(own.spec)) for name, own in specs.items() if own]

    ours = caches(classes["target"])
    assert len(ours) == 14 and ours == caches(deepseek_v4.DeepseekV4ForCausalLM)


def test_a_config_saved_by_transformers_builds_the_same_model(checkpoint, classes, tmp_path):
    import transformers

    transformers.DeepseekV4Config.from_pretrained(checkpoint()).save_pretrained(tmp_path)
    saved, original = (build(classes["target"], configure(f)) for f in (tmp_path, checkpoint()))
    assert saved.spec == original.spec
    torch.testing.assert_close(dict(saved.named_buffers()), dict(original.named_buffers()))


def test_every_real_draft_tensor_finds_its_parameter(tmp_path, classes):
    published.write_hollow(tmp_path)
    speculation = {"method": "dspark", "num_speculative_tokens": 6}
    model = build(classes["dspark"], configure(tmp_path, speculative_config=speculation), "meta")
    real = {
        name: torch.empty(shape, dtype=DTYPES[dtype], device="meta")
        for shard in tmp_path.glob("*.safetensors")
        for name, (dtype, shape) in headers.read_header(shard).items()
        if name.startswith("mtp.")
    }
    assert model.load_weights(real.items()) == set(dict(model.named_parameters()))
    needed = [name for name in real if ".experts." not in name and "confidence" not in name]
    for name in sorted(needed)[::29]:
        with pytest.raises(SetupError, match=f"lacks the tensor {name}"):
            model.load_weights((k, v) for k, v in real.items() if k != name)
