"""`serve` says when vLLM's own class serves, and refuses what that class could not start."""

import json
import shlex

import pytest

from tests.toolkit.commands import (
    FLASH,
    FLASH_0731,
    PRO,
    PRO_0813,
    V41,
    dry_run,
    folder_with,
    parse,
    refusal,
    run,
)
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.toolkit import serving
from vllm_dsv4_rocm.toolkit.recipes import deploy, machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

pytestmark = pytest.mark.usefixtures("hub")

DSPARK = {"method": "dspark", "num_speculative_tokens": 6, "draft_sample_method": "probabilistic"}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
AITER = {"VLLM_ROCM_USE_AITER": "1"}
NOT_HYBRID = '{"kv_connector":"ExampleConnector","kv_role":"kv_both"}'
TWO_STAGES = "-pp 2 --nnodes 2 --master-addr 127.0.0.1"


def verdict(model, card, recipe, flags="", **variables):
    gpus = machine.of_cards(card)
    words = deploy.read([model, *shlex.split(flags)])
    deployment = deploy.prepare(load_recipes()[recipe], *words, variables, gpus)
    return serving.who_serves(deployment, gpus.architecture)


@pytest.mark.parametrize(
    ("model", "card", "draft"),
    [
        (PRO_0813, "mi300x", DSPARK),
        (PRO, "mi325x", MTP),
        (FLASH_0731, "mi355x", DSPARK),
        (V41, "mi300x", DSPARK),
    ],
)
def test_agentic_runs_our_model_with_its_own_draft_and_nothing_lossy(model, card, draft, capsys):
    command = dry_run(capsys, model, "--recipe", "agentic", "--gpu", card)
    args = parse(command)
    assert args.speculative_config == draft and args.enable_prefix_caching
    assert not args.swa_bounded_replay and args.attention_config.indexer_kv_dtype == "fp8"
    assert args.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
    assert "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION" not in command["env"]
    assert verdict(model, card, "agentic") == (None, ())


@pytest.mark.parametrize(
    ("flags", "draft"),
    [
        ("-sc.num_speculative_tokens 4", DSPARK | {"num_speculative_tokens": 4}),
        ("--speculative-config None", None),
        ("--spec-method ngram --spec-tokens 2", None),
    ],
)
def test_the_users_draft_wins_over_agentics(flags, draft, capsys):
    words = [FLASH_0731, "--recipe", "agentic", "--gpu", "mi355x", *flags.split()]
    assert parse(dry_run(capsys, *words)).speculative_config == draft


@pytest.mark.parametrize(
    ("model", "card", "recipe", "flags"),
    [
        (PRO_0813, "mi355x", "deepep-ll", "--enable-dbo --enable-eplb"),
        (V41, "mi300x", "deepep-ht", "--enable-dbo --enable-eplb"),
        (FLASH, "mi300x", "tp", "--enable-dbo --ubatch-size 4"),
        (PRO_0813, "mi300x", "agentic", TWO_STAGES),
        (FLASH, "mi300x", "tp", "--kv-cache-dtype fp8_e4m3"),
        (FLASH, "mi250", "tp", "--kv-cache-dtype fp8_e4m3"),
    ],
)
def test_our_model_serves(model, card, recipe, flags):
    assert verdict(model, card, recipe, flags) == (None, ())


@pytest.mark.parametrize(("model", "recipe"), [(FLASH, "deepep-ht"), (V41, "deepep-ll")])
def test_deepep_takes_overlap_and_balancing(model, recipe, capsys):
    flags = ["--enable-dbo", "--enable-eplb", "--eplb-config.num_redundant_experts", "16"]
    args = parse(dry_run(capsys, model, "--recipe", recipe, "--gpu", "mi300x", *flags))
    assert args.enable_dbo and args.eplb_config.num_redundant_experts == 16


@pytest.mark.parametrize(
    ("model", "card", "flags", "variables"),
    [
        (V41, "mi300x", "--monokernel -tp 4", {}),
        (FLASH, "mi300x", "--ubatch-size 2", {}),
        (FLASH, "mi355x", "--ubatch-size 2", {"VLLM_ROCM_USE_AITER": "0"}),
        (FLASH, "mi355x", "--enable-elastic-ep", {}),
        (
            FLASH,
            "mi355x",
            "--kv-cache-dtype fp8_e4m3",
            {"VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA": "1"},
        ),
    ],
)
def test_a_hand_over_that_can_start_is_announced(model, card, flags, variables):
    found = verdict(model, card, "tp", flags, **variables)
    assert flags.split()[0] in found.handover and "vLLM's own model class" in found.notices[0]


@pytest.mark.parametrize(
    ("model", "flags", "variables", "message"),
    [
        (FLASH, "--gpu mi250 --ubatch-size 2", AITER, "nothing for gfx90a"),
        # Only vLLM's whole config shows this one.
        (FLASH, "--gpu mi250 --offload-group-size 8 --force", {}, "weight offload"),
        (FLASH, "--gpu mi300x --block-size 512", {"VLLM_ROCM_USE_AITER": "0"}, "USE_AITER=1"),
        (FLASH, "--gpu mi355x --recipe deepep-ll --ubatch-size 2", {}, "no MXFP4 experts"),
        (FLASH, "--gpu mi355x --recipe deepep-ht --block-size 512", AITER, "wrong count"),
        (FLASH, "--gpu mi355x --kv-cache-dtype fp8_e4m3", {}, "SPARSE_MLA=1"),
        (FLASH, "--gpu mi300x --recipe mori --moe-backend aiter_mega_moe", {}, "MegaMoE"),
        (V41, "--gpu mi355x --block-size 256 -ep --enable-eplb", {}, "balances V4.1's"),
        (PRO_0813, f"--gpu mi355x --recipe agentic --block-size 512 {TWO_STAGES}", {}, "stage to"),
        (V41, "--gpu mi300x --monokernel -tp 2", {}, "--tensor-parallel-size 4 or 8"),
        (FLASH, "--gpu mi300x --disable-hybrid-kv-cache-manager", {}, "hybrid"),
        (FLASH, f"--gpu mi300x --kv-transfer-config {NOT_HYBRID}", {}, "hybrid"),
        (FLASH, "--gpu mi300x --recipe decode -pp 2", {}, "NIXL"),
        (FLASH, "--gpu mi300x --recipe prefill -pp 2", {}, "NIXL"),
        (FLASH, "--gpu mi300x --recipe agentic -pp 2 --no-async-scheduling", {}, "async"),
    ],
)
def test_what_could_not_start_is_refused(model, flags, variables, message, capsys, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in refusal(capsys, "serve", model, "--json", *flags.split())


def test_nixl_is_seen_inside_a_multi_connector(capsys):
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    extra = {"kv_connector_extra_config": {"connectors": [nixl]}}
    both = json.dumps({"kv_connector": "MultiConnector", "kv_role": "kv_both"} | extra)
    words = [FLASH, "--gpu", "mi300x", "--json", "-pp", "2", "--kv-transfer-config", both]
    assert "NIXL" in refusal(capsys, "serve", *words)


def test_ours_serves_where_no_layer_qualifies_for_the_monokernel(capsys):
    words = [FLASH_0731, "--recipe", "mi355x-agentx", "--gpu", "mi355x", "--json"]
    status, _, err = run(capsys, "serve", *words)
    assert status == 0 and "--monokernel has no effect" in err and "own model class" not in err


def test_tune_refuses_a_checkpoint_that_only_vllms_class_reads(capsys, tmp_path):
    model = folder_with(released.config("flash", vision_n_layers=4), tmp_path)
    assert "vLLM's own model class serves" in refusal(capsys, "tune", model)


def test_the_plugins_switch_is_announced(monkeypatch):
    monkeypatch.setenv("VLLM_DSV4_ROCM_ENABLE", "0")
    assert verdict(FLASH, "mi355x", "tp").handover == "VLLM_DSV4_ROCM_ENABLE=0"
