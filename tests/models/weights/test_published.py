"""Checkpoints as others publish them: fine-tunes as one more shard, and repacks."""

import json

import pytest
import torch
from safetensors.torch import save_file

from dsv4_kernels.weights import Weight
from tests.models.test_construction import build, configure
from tests.models.weights.common import (
    SPECULATION,
    config_of,
    differences,
    folder_with,
    state,
    tensors_of,
)
from tests.models.weights.variants import without
from vllm_dsv4_rocm.checkpoint import generations, headers
from vllm_dsv4_rocm.errors import SetupError

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]


def saved(folder, content, **shards):
    """The index names the last shard that holds a tensor."""
    folder_with(folder, content)
    places = {}
    for shard, tensors in shards.items():
        save_file(tensors, folder / f"{shard}.safetensors")
        places |= dict.fromkeys(tensors, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def problems(folder):
    return headers.check(
        folder, generations.parse(json.loads((folder / "config.json").read_text()))
    ).problems


def from_disk(cls, folder, speculation=None):
    """The model before its load, and the tensors as vLLM reads them."""
    from vllm.model_executor.model_loader import get_model_loader

    config = configure(folder, speculative_config=speculation and dict(speculation))
    model = build(cls, config)
    return model, get_model_loader(config.load_config).get_all_weights(config.model_config, model)


def parameters(model):
    return {
        name: raw for name, raw in state(model).items() if name in dict(model.named_parameters())
    }


@pytest.mark.parametrize("role", ["target", "dspark"])
@pytest.mark.parametrize("overlay", ["a-first", "z-last"])
def test_the_copy_that_the_index_names_is_served(overlay, role, classes, loaded, tmp_path):
    content = config_of(role)
    base = tensors_of(content)
    edits = {name: tensor for name, tensor in tensors_of(content, 1).items() if ".wo_b." in name}
    folder = saved(tmp_path / "tuned", content, **{"model": base, overlay: edits})
    assert problems(folder) == []
    model, weights = from_disk(classes[role], folder, SPECULATION[role])
    model.load_weights(weights)
    assert not differences(parameters(model), parameters(loaded(role, content, base | edits)[0]))


def widened(tensors):
    """`wo_a` times its scales, which are gone."""
    repacked = without(r"wo_a\.scale")(tensors)
    for name in (name for name in tensors if name.endswith("wo_a.weight")):
        scales = tensors[name.replace(".weight", ".scale")].float()
        repacked[name] = (
            Weight("fp8", tensors[name].view(torch.uint8), scales).dequantize().bfloat16()
        )
    return repacked


@pytest.mark.parametrize("role", ["target", "mtp"])
def test_a_widened_wo_a_loads_with_every_value_unchanged(role, loaded, tmp_path):
    content = config_of(role, "fp4")
    repacked = widened(tensors_of(content))
    assert problems(saved(tmp_path / "repack", content, model=repacked)) == []
    wo_a = loaded(role, content, repacked)[0].model.layers[0].attn.wo_a
    stored = repacked[f"{'layers' if role == 'target' else 'mtp'}.0.attn.wo_a.weight"]
    assert torch.equal(wo_a.quant_method.weight(wo_a).dequantize(), stored.float())


def test_a_wo_a_that_fp8_cannot_hold_is_refused(loaded):
    repacked, name = widened(tensors_of(config_of())), "layers.0.attn.wo_a.weight"
    repacked[name] = torch.randn(repacked[name].shape).bfloat16()
    with pytest.raises(SetupError, match=f"{name} is BF16, with values that FP8 cannot hold"):
        loaded("target", config_of(), repacked)


def test_a_widened_wo_a_beside_its_scales_is_refused(loaded, tmp_path):
    """Nothing says whether they have been applied."""
    tensors = tensors_of(config_of()) | widened(tensors_of(config_of()))
    (line,) = problems(saved(tmp_path / "both", config_of(), model=tensors))
    with pytest.raises(SetupError, match="belongs to a matrix that is not FP8") as refusal:
        loaded("target", config_of(), tensors)
    assert line == str(refusal.value)


def test_each_cause_of_a_mixed_repack_takes_one_line(tmp_path):
    content = config_of(kind="fp8")
    tensors = widened(without(r"^mtp\.")(tensors_of(content)))
    del content["expert_dtype"]
    (line,) = problems(saved(tmp_path / "one", content, model=tensors))
    assert 'Set "expert_dtype": "fp8"' in line
    tensors |= {name: each.bfloat16() for name, each in tensors.items() if "wo_b.weight" in name}
    tensors |= without(r"^(?!mtp\.)")(tensors_of(config_of()))
    experts, matrices, draft = problems(saved(tmp_path / "three", content, model=tensors))
    assert experts == line and "wo_b.weight is BF16" in matrices and "1 more like it" in matrices
    assert "The draft has FP4 experts, and its target FP8 ones" in draft


@pytest.mark.parametrize("role", ["mtp", "dspark"])
def test_a_draft_in_another_format_stops_before_the_targets_first_tensor(role, classes, tmp_path):
    content = config_of(role)
    draft = without(r"^(?!mtp\.)")(tensors_of(config_of(role, "bf16")))
    folder = saved(tmp_path, content, target=without(r"^mtp\.")(tensors_of(content)), draft=draft)
    (line,) = problems(folder)
    with pytest.raises(SetupError, match="The draft has BF16 experts") as refusal:
        next(from_disk(classes["target"], folder, SPECULATION[role])[1])
    assert line == str(refusal.value)
    model, weights = from_disk(classes["target"], folder)
    assert model.load_weights(weights)


def test_so_does_another_folders_config(classes, tmp_path):
    draft = str(folder_with(tmp_path / "draft", config_of("mtp", "fp8")))
    target = folder_with(tmp_path / "target", config_of())
    with pytest.raises(SetupError, match="The draft has FP8 experts, and its target FP4"):
        from_disk(classes["target"], target, SPECULATION["mtp"] | {"model": draft})
