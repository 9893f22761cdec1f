"""What a first load refuses and how it says so, dummy weights, and which draft gets built."""

import re
from unittest import mock

import pytest
import torch

from tests.models.test_construction import build, building, configure
from tests.models.weights.common import (
    SPECULATION,
    config_of,
    differences,
    folder_with,
    state,
    tensors_of,
)
from tests.models.weights.variants import as_bytes, renamed, without
from vllm_dsv4_rocm.checkpoint import generations, inventory, speculation
from vllm_dsv4_rocm.checkpoint.tensors import describe
from vllm_dsv4_rocm.errors import SetupError

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]

EXPERT, LINEAR = "layers.1.ffn.experts.3.w2.scale", "layers.0.attn.wkv.scale"


def with_last(value):
    def change(tensor):
        changed = tensor.clone()
        (as_bytes(changed) if tensor.itemsize == 1 else changed).view(-1)[-1] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("kind", "name", "change", "message"),
    [
        ("fp4", EXPERT, None, f"lacks the tensor {EXPERT}"),
        ("fp4", "layers.0.attn.wkv.weight", None, "lacks the tensor layers.0.attn.wkv.weight"),
        ("fp4", "layers.1.ffn.gate.bias", None, "lacks the tensor layers.1.ffn.gate.bias"),
        ("fp4", "norm.weight", lambda t: t[:8], "norm.weight is BF16 [8]"),
        ("fp4", EXPERT, lambda t: t.float().int(), f"{EXPERT} is I32"),
        ("fp4", EXPERT, lambda t: t.float() * 3, f"{EXPERT} holds a scale that is no power"),
        ("fp4", "layers.0.ffn.gate.tid2eid", with_last(8), "tid2eid names experts outside"),
        ("fp4", EXPERT, with_last(255), f"{EXPERT} holds a scale byte of 255"),
        ("fp4", LINEAR, with_last(255), f"{LINEAR} holds a scale byte of 255"),
        ("fp8", EXPERT, with_last(torch.inf), f"{EXPERT} holds a scale that is not finite"),
        ("fp4", "norm.weight", with_last(torch.nan), "norm.weight holds NaN"),
        ("fp4", "layers.1.ffn_norm.weight", with_last(-4200), "holds a weight over 4094"),
        ("fp4", "layers.1.hc_ffn_fn", with_last(torch.nan), "hc_ffn_fn holds NaN"),
    ],
)
def test_damage_names_the_tensor(kind, name, change, message, loaded):
    content = config_of(kind=kind)
    tensors = tensors_of(content)
    if change:
        tensors[name] = change(tensors[name])
    else:
        del tensors[name]
    with pytest.raises(SetupError, match=re.escape(message)):
        loaded("target", content, tensors)


YARN = config_of()["rope_scaling"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope_scaling", None),
        ("rope_scaling", {}),
        ("rope_scaling", without("type")(YARN)),
        ("rope_scaling", without("original")(YARN)),
        ("routed_scaling_factor", None),
        ("index_topk", None),
        ("compress_ratios", None),
    ],
)
def test_no_default_stands_in_for_what_a_config_must_state(key, value, classes, tmp_path):
    content = without(f"^{key}$")(config_of()) | ({} if value is None else {key: value})
    with pytest.raises(SetupError, match="The config lacks"):
        generations.parse(content)
    folder = folder_with(tmp_path, content)
    with pytest.raises(SetupError, match="The config lacks"):
        build(classes["target"], configure(folder), "meta")


def test_an_override_may_state_it(classes, tmp_path):
    folder = folder_with(tmp_path, without("routed_scaling")(config_of()))
    config = configure(folder, hf_overrides={"routed_scaling_factor": 2.5})
    assert build(classes["target"], config, "meta").spec.routed_scaling_factor == 2.5


def test_an_unknown_tensor_is_refused(loaded):
    tensors = tensors_of(config_of())
    with pytest.raises(SetupError, match=r"layers\.9\.attn_norm\.weight is not implied"):
        loaded(
            "target", config_of(), tensors | {"layers.9.attn_norm.weight": tensors["norm.weight"]}
        )


@pytest.mark.parametrize("role", SPECULATION)
def test_a_second_checkpoint_in_the_folder_is_refused(role, classes, tmp_path):
    from safetensors.torch import save_file
    from vllm.model_executor.model_loader import get_model_loader

    content = config_of(role)
    for seed, name in enumerate(("model", "old")):
        save_file(tensors_of(content, seed), tmp_path / f"{name}.safetensors")
    speculating = SPECULATION[role] and dict(SPECULATION[role])
    config = configure(folder_with(tmp_path, content), speculative_config=speculating)
    model = build(classes[role], config)
    weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
    with pytest.raises(SetupError, match=r"holds the tensor \S+ twice"):
        model.load_weights(weights)


def test_two_spellings_of_one_tensor_are_refused(loaded):
    tensors = tensors_of(config_of())
    with pytest.raises(SetupError, match=r"norm\.weight twice"):
        loaded("target", config_of(), tensors | {"model.norm.weight": -tensors["norm.weight"]})


@pytest.mark.parametrize(
    ("stored", "claimed", "message"),
    [
        (config_of(kind="fp8"), {"expert_dtype": None}, 'Set "expert_dtype": "fp8"'),
        (config_of(), {"expert_dtype": "fp8"}, 'Set "expert_dtype": "fp4"'),
        (config_of(), {"quantization_config": None}, "Restore quantization_config"),
        (config_of(kind="bf16"), config_of(), "Remove quantization_config"),
        (config_of(), {"n_routed_experts": 16}, "n_routed_experts 8, but the config says 16"),
        (config_of(), {"hidden_size": 384}, "hidden_size 256, but the config says 384"),
        (config_of(), {"num_hidden_layers": 1}, "more than the config's 1 layers"),
        (config_of(), {}, "transformers' own tensor names"),
    ],
)
def test_one_cause_takes_one_line(stored, claimed, message, loaded):
    content, tensors = stored | claimed, tensors_of(stored)
    if not claimed:
        tensors = renamed(r"\.attn\.kv_norm\.", ".attn.norm.")(tensors)
    (line,) = inventory.problems(
        generations.parse(content), [describe(*t) for t in tensors.items()]
    )
    assert message in line
    with pytest.raises(SetupError, match=re.escape(message)):
        loaded("target", content, tensors)


def test_one_odd_matrix_is_not_blamed_on_the_config():
    tensors, name = tensors_of(config_of()), "layers.0.attn.wo_b.weight"
    tensors[name] = tensors[name].bfloat16()
    (line,) = inventory.problems(
        generations.parse(config_of()), [describe(*t) for t in tensors.items()]
    )
    assert f"{name} is BF16" in line


@pytest.mark.parametrize("kind", ["fp4", "fp8"])
def test_dummy_weights_route_to_distinct_experts(kind, loaded):
    from vllm.forward_context import set_forward_context

    model, config = loaded("target", config_of(kind=kind), None, load_format="dummy")
    moe, tokens = model.model.layers[0].ffn, torch.arange(64)
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    with set_forward_context(None, config):
        _, picks = moe.gate.route(moe.gate(x), tokens, torch.int32)
        logits = model.compute_logits(model(tokens, tokens))
    assert all(len(set(row)) == 6 for row in picks.tolist())
    assert picks.flatten().bincount().tolist() == [48] * 8
    assert logits.isfinite().all()


@pytest.mark.parametrize(("role", "other"), [("dspark", "mtp"), ("mtp", "dspark")])
def test_a_draft_in_another_folder_follows_its_own_config(role, other, loaded, tmp_path):
    content = config_of(role)
    tensors = tensors_of(content)
    folder = str(folder_with(tmp_path / "draft", content))
    speculating = SPECULATION[role] | {"model": folder}
    draft, _ = loaded(role, config_of(other), tensors, speculative_config=speculating)
    assert not differences(state(draft), state(loaded(role, content, tensors)[0]))


def test_a_draft_for_a_deeper_target_is_refused():
    deeper = config_of("dspark") | {"dspark_target_layer_ids": [40, 41, 42]}
    with pytest.raises(SetupError, match="reads layer 42 of a target with 2 layers"):
        speculation.speculating(generations.parse(config_of()), "dspark", deeper)


def test_mtp_on_a_dspark_checkpoint_stops_the_target(classes, tmp_path):
    folder = folder_with(tmp_path, config_of("dspark"))
    with pytest.raises(SetupError, match='Use "method": "dspark"'):
        build(classes["target"], configure(folder, speculative_config=dict(SPECULATION["mtp"])))


def test_dspark_on_an_mtp_checkpoint_stops_with_the_config(tmp_path):
    folder = folder_with(tmp_path, config_of("mtp"))
    with pytest.raises(ValueError, match=r'no DSpark draft\. Use "method": "mtp"'):
        configure(folder, speculative_config=dict(SPECULATION["dspark"]))


def test_a_dspark_draft_may_lack_its_confidence_head(loaded):
    content = config_of("dspark")
    whole, _ = loaded("dspark", content, tensors_of(content))
    draft, _ = loaded("dspark", content, without("confidence_head")(tensors_of(content)))
    assert draft.model.confidence_head is None
    assert differences(state(draft), state(whole)) == ["model.confidence_head.proj.weight"]


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_the_last_stage_gets_the_targets_embedding_only_for_vllms_draft(
    is_handed_over, classes, tmp_path
):
    from vllm.model_executor.models import utils

    speculating = {"speculative_config": dict(SPECULATION["mtp"]), "kv_cache_dtype": "fp8"}
    config = configure(folder_with(tmp_path, config_of(kind="bf16")), **speculating)
    config.parallel_config.ubatch_size = 2 if is_handed_over else 0
    assert isinstance(build(classes["target"], config, "meta"), classes["target"]) != is_handed_over
    last_stage = mock.Mock(world_size=2, is_last_rank=True)
    with building(config), mock.patch("vllm.distributed.parallel_state._PP", last_stage):
        assert utils.spec_decode_needs_target_embed(config) == is_handed_over


@pytest.mark.parametrize("name", ["embed.weight", "mtp.0.emb.tok_emb.weight"])
def test_an_mtp_draft_after_a_pipeline_loads_the_embedding(name, loaded):
    from vllm.distributed import parallel_state
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import maybe_share_target_embed

    tensors = tensors_of(config_of())
    tensors[name] = embedding = tensors.pop("embed.weight")
    with mock.patch.object(parallel_state, "_PP_SINGLE_STAGE", parallel_state.get_pp_group()):
        draft, _ = loaded("mtp", config_of(), tensors)
        maybe_share_target_embed(draft, draft.model, target_inner=torch.nn.Module())
    assert torch.equal(draft.embed_input_ids(torch.arange(384)), embedding)
