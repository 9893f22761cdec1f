"""`compare`'s commands on AMD GPUs, its weights, its verdict and its scrubber."""

import dataclasses
import json
import socket

import pytest
import torch

from tests.harness import ROOT
from tests.toolkit.commands import FLASH, FLASH_0731, PRO_0813, V41, parse
from vllm_dsv4_rocm.checkpoint import generations, random_weights, released, slices, tensors, tiny
from vllm_dsv4_rocm.deployment import stock
from vllm_dsv4_rocm.toolkit.compare import conversations, model, privacy, report, sides, verdict
from vllm_dsv4_rocm.toolkit.compare.results import Difference, Point, Run, Server
from vllm_dsv4_rocm.toolkit.recipes import checks, machine
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

SHARED = ROOT.parent / "shared"


def pair(name, card, *words):
    chosen = model.Model(name, released.HUB_IDS[name]())
    user, gpus = Flags([name, *words]), machine.of_cards(card)
    return sides.pair(chosen, user, "", {}, gpus, conversations.AGENTIC, None)


@pytest.mark.parametrize(
    ("name", "card", "words", "has_monokernel", "length"),
    [
        (FLASH, "mi300x", [], False, 2.39),
        (FLASH_0731, "mi355x", ["-tp", "4"], False, 3.77),
        (
            PRO_0813,
            "mi325x",
            ["-sc", '{"method":"dspark","num_speculative_tokens":5}'],
            False,
            3.51,
        ),
        (PRO_0813, "mi355x", [], True, 3.77),
        (V41, "mi300x", [], True, 3.51),
        (V41, "mi300x", ["-tp", "4"], False, 3.51),
        (V41, "mi325x", ["-tp", "4"], True, 3.51),
        (V41, "mi355x", ["-tp", "2"], True, 3.51),
        (V41, "mi355x", ["-dp", "2", "-sc.num_speculative_tokens", "6"], False, 3.77),
    ],
)
def test_stock_gets_its_own_best_settings_and_our_layout_and_draft(
    name, card, words, has_monokernel, length, hub
):
    both = pair(name, card, *words)
    ours, theirs = (parse({"argv": side.command.argv}) for side in (both.ours, both.stock))
    for same in ("tensor_parallel_size", "max_num_seqs", "speculative_config", "reasoning_parser"):
        assert getattr(ours, same) == getattr(theirs, same) is not None
    assert ours.speculative_config["synthetic_acceptance_length"] == pytest.approx(length, 0.01)
    assert (bool(ours.monokernel), bool(theirs.monokernel)) == (False, has_monokernel)
    assert both.stock.command.env["VLLM_DSV4_ROCM_ENABLE"] == "0"
    flags, content = Flags(both.stock.command.argv[2:]), released.HUB_IDS[name]()
    architecture = machine.CARDS[card].architecture
    stock.check(checks.options(flags, content, architecture, both.stock.command.env), "compare")


def test_stock_on_mi355x_has_every_setting_of_the_published_preset(hub):
    if not (path := SHARED / "recipes/mi355x_agentx_tp.json").exists():
        pytest.skip("needs ../shared")
    published = json.loads(path.read_text())["points"]["c32"]
    command = pair(PRO_0813, "mi355x").stock.command
    given, wanted = vars(parse({"argv": command.argv})), vars(parse(published))
    differences = {name for name in wanted if str(given[name]) != str(wanted[name])}
    assert differences == {
        *("revision", "tokenizer_revision", "trust_remote_code", "speculative_config")
    }
    # vLLM 0.36 has no other model runner.
    unset = {"VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_USE_V2_MODEL_RUNNER"}
    assert {
        name for name, value in published["env"].items() if command.env.get(name) != value
    } == unset


@pytest.mark.parametrize("name", released.HUB_IDS)
@pytest.mark.parametrize("count", [3, 22])
def test_a_slice_has_the_models_first_layers_and_its_draft(name, count):
    content = released.HUB_IDS[name]()
    whole, cut = generations.parse(content), generations.parse(slices.first_layers(content, count))
    assert cut.num_layers == count and cut.draft == whole.draft
    assert [(each.compress_ratio, each.has_engram, each.kv_source) for each in cut.layers] == [
        (each.compress_ratio, each.has_engram, each.kv_source) for each in whole.layers[:count]
    ]
    assert list(cut.dspark_layers) == list(range(count))[count - len(whole.dspark_layers) :]


def test_a_huge_engram_table_takes_one_byte_a_row_and_loads_by_shard():
    from vllm_dsv4_rocm.compat.vllm_v41 import load_engram_heads

    spec = generations.parse(tiny.config(model="v4.1", engram_vocab_size=3_000_000))
    entries = generations.schema(spec, "target")
    tables = {n: t for n, t in random_weights.stream(spec, 0, "cpu", True) if "engram.embed" in n}
    assert len(tables) == 2
    for name, table in tables.items():
        assert table.shape == entries[name].shape and table.dtype.itemsize == 1
        assert table.untyped_storage().nbytes() < 1.1 * len(table)
        tensors.check_values(name, table[-1000:], entries[name], spec)
        kind = torch.uint8 if name.endswith("scale") else table.dtype
        shard = torch.empty(1000, table.shape[1], dtype=kind)
        shard.engram_vocab_start = len(table) - 1000
        load_engram_heads(shard, table)
        values = shard.view(table.dtype).float()
        assert torch.equal(values, table[-1000:].float()) and len(values.unique(dim=0)) > 200


def made_up(ttft_ms, user_rate, **changes):
    """Stock's figures are all 100."""

    def server(title, ttft_ms, user_rate):
        rates = {"user_rate": user_rate, "gpu_rate": 100, "hit_rate": 0.97, "least_hit_rate": 0.96}
        rest = {"p90_ttft_ms": 200, "drafts": 900, "acceptance_length": 3.7}
        point = Point(concurrency=4, ttft_ms=ttft_ms, **rates, **rest)
        return Server(title=title, source="", command="", gpus=8, points=[point], cold_ms=100)

    run = Run(
        machine={"device": "8 x MI300X"},
        model=PRO_0813,
        layers=61,
        is_slice=False,
        has_real_weights=False,
        is_on_cpu=False,
        load=conversations.AGENTIC,
        drafted=6,
        acceptance_length=3.75,
        ours=server("This plugin", ttft_ms, user_rate),
        stock=server("Stock vLLM", 100, 100),
        difference=Difference(0.3, 0.3, 1.0),
    )
    return dataclasses.replace(run, **changes)


@pytest.mark.parametrize(
    ("run", "finding", "step"),
    [
        (made_up(80, 104), "this plugin is faster. Our rows: 1 ahead, 3 level, 0 behind.", "Serve"),
        (made_up(120, 90), "stock vLLM is faster. Our rows: 0 ahead, 2 level, 2 behind.", "Keep"),
        (made_up(120, 120), "mixed. Our rows: 1 ahead, 2 level, 1 behind.", "Keep"),
        (made_up(104, 96), "level. Our rows: 0 ahead, 4 level, 0 behind.", "Either"),
        (made_up(80, 100, is_slice=True), "this plugin is faster on this slice.", "Compare"),
        (made_up(80, 100, layers=8), "FAILED", "Adopt neither"),
        (made_up(80, 100, difference=Difference(0, float("nan"), 1)), "FAILED", "Adopt neither"),
    ],
)
def test_the_verdict_can_go_either_way(run, finding, step):
    assert verdict.finding(run).startswith(finding) and verdict.next_step(run).startswith(step)
    assert ("**behind**" in report.summary(run)) == (step == "Keep")


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("gpu7.corp.example:41:41 [0] NCCL INFO", "HOST:41:41 [0] NCCL INFO"),
        ("tcp://10.1.2.3:5557, 10.1.2.4 and fd00::7", "tcp://HOST ADDRESS and ADDRESS"),
        ("http://127.0.0.1:8000 POST /v1/completions /health 12:30:45 c10::Error", None),
        ('File "/home/alice/env/lib/site-packages/vllm/envs.py"', 'File ".../vllm/envs.py"'),
        ("init=file:///nfs/team/store", "init=file://PATH"),
        ("/opt/team/vllm_dsv4_rocm/cli/serve.py:3", ".../vllm_dsv4_rocm/cli/serve.py:3"),
        (
            "dir=/nfs/projects/x ~/.cache/vllm torchinductor_alice",
            "dir=PATH PATH torchinductor_USER",
        ),
        (
            "key=abc123xyz, 8192 tokens/s, sk-flag, corp/tuned",
            "key=REDACTED, 8192 tokens/s, REDACTED, MODEL",
        ),
    ],
)
def test_the_scrubber_hides_the_machine_and_keeps_the_rest(line, kept, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.corp.example")
    monkeypatch.setenv("LOGNAME", "alice")
    environment = {"AWS_SECRET_ACCESS_KEY": "abc123xyz\n", "USE_KEY": "1", "MAX_TOKENS": "819200"}
    scrub = privacy.Scrubber(environment, ["--hf-token", "sk-flag"], {"corp/tuned": "MODEL"})
    assert scrub(line) == (kept or line)
