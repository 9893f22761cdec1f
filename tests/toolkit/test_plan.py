"""`dsv4-rocm plan`, and `serve` on what it says."""

import dataclasses
import json
import os
import re
import shlex
import sys

import pytest

from tests.harness import ROOT
from tests.toolkit.commands import FLASH, FLASH_0731, PRO, PRO_0813, dry_run, parse, refusal, run
from vllm_dsv4_rocm.toolkit.recipes import machine

pytestmark = pytest.mark.usefixtures("hub")

README = (ROOT / "README.md").read_text()


MILLION = 1_000_000


def load(concurrency, length):
    return "--concurrency", concurrency, "--request-length", length


@pytest.fixture
def plan(capsys):
    def report(model, card, gpus, *flags):
        status, out, err = run(
            capsys, "plan", model, "--gpu", card, "--gpus", gpus, *flags, "--json"
        )
        found = json.loads(out)
        assert (status, err) == (int(not found["fits"] or found["holds_load"] is False), "")
        return found

    return report


def test_it_compares_the_layouts_and_recommends_one(plan):
    found = plan(PRO, "mi300x", 8)
    layouts = {each["layout"]: each for each in found["layouts"]}
    assert list(layouts) == ["TP8", "TP4 PP2", "TP2 PP4", "PP8", "DP8, deepep-ll", "DP8, deepep-ht"]
    assert (found["layout"], found["fits"], found["remedies"]) == ("TP8", True, [])
    assert (round(found["weights_gib"]), round(found["cache_gib_for_one_request"], 1)) == (
        102,
        23.3,
    )
    # Twice DeepEP's hint for Pro at 256 tokens, and vLLM's buffer.
    assert layouts["DP8, deepep-ll"]["deepep_gib"] == round(11_286_884_608 / machine.GIB + 1, 2)
    assert layouts["DP8, deepep-ht"]["graphs_gib"] == found["draft_gib"] == 0


@pytest.mark.parametrize(("card", "gpus"), [("mi300x", 8), ("mi250", 16), ("mi355x", 6)])
def test_serve_takes_each_command_exactly_if_it_fits(card, gpus, plan, capsys):
    for layout in plan(PRO, card, gpus)["layouts"]:
        words = [*shlex.split(layout["command"])[1:], "--gpu", card, "--json"]
        if layout["fits"]:
            args = parse(dry_run(capsys, *words[1:]))
            sizes = (
                args.tensor_parallel_size,
                args.pipeline_parallel_size,
                args.data_parallel_size,
            )
            assert sizes[0] * sizes[1] * sizes[2] == gpus
        else:
            assert "GiB short" in refusal(capsys, *words)


@pytest.mark.parametrize(
    ("model", "card", "gpus", "flags", "nearest"),
    [
        (PRO, "mi250", 8, "", "16 GPUs on 2 nodes"),
        (PRO, "mi300x", 1, "", "8 GPUs"),
        (FLASH, "r9700", 4, "", "8 GPUs"),
        (PRO, "mi300x", 8, "--recipe deepep-ht", "fewer batched tokens"),
        (FLASH, "r9700", 8, "-tp 8 --gpu-memory-utilization 0.85", "a shorter context"),
    ],
)
def test_every_remedy_for_a_shortfall_fits(model, card, gpus, flags, nearest, plan):
    found = plan(model, card, gpus, *flags.split())
    assert not found["fits"] and found["shortfall_gib"] > 0 and found["weights_gib"] > 0
    assert found["remedies"][0]["change"] == nearest
    for remedy in found["remedies"]:
        assert plan(model, card, remedy["gpus"] or gpus, *flags.split(), *remedy["flags"])["fits"]


@pytest.mark.parametrize("flags", ["--recipe decode", "--enable-dbo"])
def test_no_remedy_is_a_pipeline_that_would_not_start(flags, plan):
    found = plan(PRO, "mi250", 8, "-tp", 8, *flags.split())
    assert [each["change"] for each in found["remedies"]] == ["slow offload to host memory"]


def test_a_gpu_that_shares_the_hosts_memory_is_not_told_to_offload(plan):
    assert [each["gpus"] for each in plan(FLASH, "strix-halo", 1)["remedies"]] == [2]


def test_the_longest_context_is_the_last_that_fits(plan):
    words = (PRO, "mi300x", 8, "--recipe", "deepep-ht")
    longest = plan(*words)["longest_context"]
    assert plan(*words, "--max-model-len", longest)["fits"]
    assert not plan(*words, "--max-model-len", longest + 1)["fits"]
    assert plan(*words, "--max-model-len", "auto")["settings"]["max_model_len"] == longest


def test_requests_are_counted_against_the_cache_and_apart_from_the_sequences(plan):
    def count(length, *flags, key="requests"):
        return plan(FLASH, "mi300x", 8, "-tp", 8, "--request-length", length, *flags)[key][
            str(length)
        ]

    # Flash keeps 3.8 GiB for a million tokens, beside 12.5 for the batches in flight.
    assert count(1 << 20, "--kv-cache-memory-bytes", 52 * machine.GIB) == 10
    assert count(1024, "--concurrency", 16, key="requests_running") == 32
    assert count(1024, "--concurrency", 16) > 1000
    assert count(8192, "--max-model-len", 4096) == 0


def test_a_load_ranks_the_layouts_and_gets_the_widest_that_holds_it(plan, capsys):
    found = plan(FLASH_0731, "mi300x", 8, "--recipe", "agentic", *load(64, MILLION))
    held = {
        each["layout"].removesuffix(", agentic"): each["requests"][str(MILLION)]
        for each in found["layouts"]
    }
    assert list(held.values()) == sorted(held.values(), reverse=True)
    assert held["TP8"] < 64 <= held["DP2 TP4"] < held["DP4 TP2"] < held["DP8"]
    assert (found["layout"], found["holds_load"]) == ("DP2 TP4, agentic", True)
    assert (found["served_by"], found["notices"]) == ("vllm-dsv4-rocm", [])
    args = parse(dry_run(capsys, *shlex.split(found["command"])[2:], "--gpu", "mi300x"))
    assert (args.data_parallel_size, args.tensor_parallel_size) == (2, 4)
    assert args.enable_expert_parallel and args.speculative_config["method"] == "dspark"


def test_every_remedy_for_a_load_holds_it(plan):
    flags = ("-tp", 8, "--gpu-memory-utilization", 0.9, *load(38, MILLION))
    found = plan(FLASH, "mi300x", 8, *flags)
    assert (found["fits"], found["holds_load"]) == (True, False)
    assert [each["change"] for each in found["remedies"]] == [
        "fewer batched tokens",
        "more of each GPU's memory",
        "16 GPUs on 2 nodes",
    ]
    for remedy in found["remedies"]:
        assert plan(FLASH, "mi300x", remedy["gpus"] or 8, *flags, *remedy["flags"])["holds_load"]


@pytest.mark.parametrize(
    ("flags", "status", "cause", "step"),
    [
        (load(64, MILLION), 1, "its cache holds only", "--gpus 16"),
        ((*load(4, 8192), "--max-model-len", 4096), 1, "--max-model-len ends at 4,096", "len 8192"),
        (load(4, 2 * MILLION), 1, "the model's context ends at 1,048,576", "a smaller load"),
        ((*load(64, 8192), "--max-num-seqs", 8), 0, "--max-num-seqs lets only 8 run", "serve"),
        (("--kv-cache-memory-bytes", 8 << 30), 1, "fix its cache at 8.0", "--max-num-batched"),
        (("--max-model-len", 4096, "--gpu-memory-utilization", 0.1), 1, "for weights", "0.95"),
    ],
)
def test_a_shortfall_names_its_cause(flags, status, cause, step, capsys):
    found, out, _ = run(capsys, "plan", FLASH, "--gpu", "mi300x", "-tp", 8, *flags)
    assert found == status and cause in out.splitlines()[-2] and step in out.splitlines()[-1], out


def test_the_host_has_a_cache_for_each_data_parallel_rank(plan):
    def on_host(*flags):
        found = plan(FLASH, "mi300x", 8, *flags, "--kv-offloading-size", 200, *load(1, 1 << 20))
        return found["host_cache_gib"], found["requests_on_host"][str(1 << 20)]

    # Flash keeps 3.8 GiB for a million tokens, of which every tensor-parallel rank has a copy.
    assert on_host("-tp", 8) == (200, 6)
    assert on_host("-dp", 2, "-ep") == (400, 24)
    assert on_host("-tp", 4, "-pp", 2)[1] == 12


def test_a_cache_in_host_memory_holds_the_conversations_that_the_gpus_cannot(plan):
    words = (PRO, "mi300x", 8, "-tp", 8, *load(100, 200_000))
    remedies = {each["change"]: each["flags"] for each in plan(*words)["remedies"]}
    assert remedies["a cache in host memory"] == ["--kv-offloading-size", "1024"]
    found = plan(*words, "--kv-offloading-size", 1024)
    assert found["holds_load"] and found["requests"]["200000"] < 100


def spent(report):
    """All that a rank of the DeepEP recipes may use, by its parts."""
    parts = ("weights", "activations", "graphs", "deepep", "dbo", "eplb", "cache", "block_tables")
    return sum(report[f"{part}_gib"] for part in parts)


def test_dbo_and_the_heaps_are_counted(plan):
    found = plan(PRO, "mi300x", 8, "--recipe", "deepep-ll", "--enable-dbo")
    # A receive buffer and a workspace, each of 256 BF16 rows for every expert.
    assert found["dbo_gib"] == round(2 * 384 * 256 * 7168 * 2 / machine.GIB, 2)
    assert spent(found) == pytest.approx(found["allowed_gib"], abs=0.05)
    found = plan(FLASH, "mi300x", 16, "--recipe", "mori")
    assert (found["mori_gib"], found["deepep_gib"], found["dbo_gib"]) == (6, 0, 0)


def test_eplb_is_counted(plan):
    words = (PRO_0813, "mi355x", 8, "--recipe", "deepep-ll", "--spec-method", "dspark")
    words += ("--spec-tokens", 5)
    plain = plan(*words)
    found = plan(*words, "--enable-eplb", "--eplb-config", '{"num_redundant_experts":32}')
    # Three FP4 matrices, with a scale for every 32 values. A rank has 4 more, and 52 in all.
    expert_gib = 3 * 7168 * 3072 * (1 / 2 + 1 / 32) / machine.GIB
    more = found["weights_gib"] - plain["weights_gib"]
    assert more == pytest.approx(61 * 4 * expert_gib, rel=0.01)
    assert found["draft_gib"] == plain["draft_gib"]
    assert plain["eplb_gib"] == 0 < found["eplb_gib"] - 52 * expert_gib < 0.25
    assert found["deepep_gib"] == round(12_227_458_304 / machine.GIB + 1, 2)
    assert spent(found) + found["draft_gib"] == pytest.approx(found["allowed_gib"], abs=0.05)


def test_dbo_follows_vllms_rules_for_rocm(plan, capsys):
    found = plan(FLASH, "mi300x", 8, "-dp", 8, "-ep", "--enable-dbo")
    assert found["dbo_gib"] == 8 * 16384 * 4096 * 2 / machine.GIB
    words = ("--gpu", "mi300x", "--recipe", "deepep-ht", "--enable-dbo", "--async-scheduling")
    assert "Async scheduling is not compatible" in refusal(capsys, "plan", FLASH, *words)


@pytest.mark.parametrize(
    ("model", "gpus", "recipe", "sizes"),
    [
        (FLASH, 4, "prefill", (4, 1, 1)),
        (FLASH, 4, "mori", (1, 1, 4)),
        (PRO, 16, "decode", (16, 1, 1)),
        (PRO_0813, 16, "agentic", (8, 2, 1)),
    ],
)
def test_a_recommended_command_keeps_its_sizes_on_a_whole_node(
    model, gpus, recipe, sizes, plan, capsys
):
    words = shlex.split(plan(model, "mi300x", gpus, "--recipe", recipe)["command"])[2:]
    assert "--tensor-parallel-size" in words
    args = parse(dry_run(capsys, *words, "--gpu", "mi300x"))
    assert (
        args.tensor_parallel_size,
        args.pipeline_parallel_size,
        args.data_parallel_size,
    ) == sizes


def test_it_says_who_serves_and_what_would_not_start(plan, capsys):
    assert plan(PRO_0813, "mi355x", 8, "--recipe", "mi355x-agentx")["served_by"] == "vllm"
    refused = plan(FLASH, "mi300x", 2, "--recipe", "decode")["refused"]
    assert list(refused) == ["PP2, decode"] and "NIXL" in refused["PP2, decode"]
    words = ("plan", FLASH, "--gpu", "mi250", "-tp", 8, "--offload-group-size", 8)
    assert "AITER" in refusal(capsys, *words)


def test_what_this_machine_lacks_is_not_recommended(capsys, monkeypatch):
    here = dataclasses.replace(machine.of_cards("mi300x", 2), is_present=True)
    monkeypatch.setattr(machine, "present", lambda: here)
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    found = json.loads(run(capsys, "plan", FLASH, "--json")[1])
    assert [each["layout"] for each in found["layouts"]] == ["TP2", "PP2"]
    assert "deep_ep does not import" in found["refused"]["DP2, deepep-ll"]
    words = ("plan", FLASH, "-tp", 2, "--kv-offloading-size", 1 << 20)
    assert "Lower --kv-offloading-size" in refusal(capsys, *words)


def test_a_fixed_cache_must_hold_a_request_and_fit_the_gpu(plan):
    for size, fits in ((16, False), (17, True), (190, False)):
        flags = ("-tp", 8, "--kv-cache-memory-bytes", size * machine.GIB)
        assert plan(FLASH, "mi300x", 8, *flags)["fits"] == fits


def test_the_driver_and_the_margin_count_only_where_the_gpus_rest_cannot_hold_them(plan):
    def taken(*flags):
        found = plan(FLASH, "r9700", 8, "-tp", 8, *flags)
        return found["allowed_gib"], found["runtime_gib"], found["margin_gib"]

    assert taken() == (32, 2, 2)
    assert taken("--gpu-memory-utilization", 0.90625) == (29, 0, 1)
    assert taken("--gpu-memory-utilization", 0.75) == (24, 0, 0)
    # On ROCm, NIXL needs a cache of fixed size, for which vLLM keeps no margin.
    assert taken("--recipe", "prefill") == (29.44, 0, 0)


def test_nodes_that_the_flags_leave_idle_are_left_out(plan):
    for flags, nodes in (("-tp 8", 1), ("-tp 8 -pp 2", 2), ("-pp 4", 4)):
        found = plan(PRO, "mi300x", 32, *flags.split())
        assert (found["nodes"], found["gpus"]) == (nodes, 8 * nodes)


def test_with_no_gpu_serve_does_not_fetch_a_model_that_the_host_cannot_hold(capsys, monkeypatch):
    monkeypatch.setattr(machine, "present", lambda: None)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1 << 12, "SC_PHYS_PAGES": 1 << 24}.get)
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("it started"))
    assert "do not fit in this machine's 64" in refusal(capsys, "serve", FLASH)
    status, out, err = run(capsys, "serve", FLASH, "--dry-run")
    assert status == 0 and "vllm serve" in out and "warning: PyTorch sees no GPU" in err


def test_the_readmes_table_is_what_plan_says(plan):
    """The fewest GPUs, in powers of two, on which some layout fits with vLLM's defaults."""
    rows = re.findall(r"^\| (`.*?) \| (\d+) \| (\d+) \| (\d+) \|$", README, re.M)
    assert len(rows) >= 7
    for names, memory_gib, *counts in rows:
        card, *alike = re.findall(r"`([\w-]+)`", names)
        for name in (card, *alike):
            assert machine.CARDS[name][1:3] == (machine.CARDS[card].architecture, int(memory_gib))
        for model, count in zip((FLASH, PRO), map(int, counts), strict=True):
            assert plan(model, card, count)["fits"], (model, card)
            assert count == 1 or not plan(model, card, count // 2)["fits"], (model, card)


def test_any_card_can_be_named_by_its_architecture_and_memory(plan, capsys):
    figures = ("memory_gib", "weights_gib", "cache_gib", "margin_gib")
    named, general = (plan(FLASH, card, 8, "-tp", 8) for card in ("w7900", "GFX1101:48"))
    assert [named[key] for key in figures] == [general[key] for key in figures]
    for wrong in ("mi400", "gfx942", "gfx942:0", "gfx942:1.5"):
        with pytest.raises(SystemExit):
            run(capsys, "plan", FLASH, "--gpu", wrong)
        assert "or ARCH:GIB" in capsys.readouterr().err


def test_a_card_has_its_own_compute_units(capsys):
    words = ("plan", PRO, "--gpu", "mi308x", "--recipe", "deepep-ll")
    assert "this GPU has 80 compute units" in refusal(capsys, *words)


def test_the_draft_is_counted(plan):
    found = plan(PRO_0813, "mi355x", 8, "--recipe", "mi355x-agentx")
    # Three layers like the target's 61, and the Markov head.
    assert found["draft_gib"] == pytest.approx(found["weights_gib"] * 3 / 61 + 0.5, rel=0.1)


def test_piped_output_is_plain_and_ends_with_a_verdict_and_the_next_step(capsys):
    status, out, err = run(capsys, "plan", FLASH, "--gpu", "MI300X", "--api-key", "sesame")
    assert (status, err) == (0, "") and out.isascii() and "\x1b" not in out and "sesame" not in out
    verdict, step = out.splitlines()[-2:]
    assert verdict.startswith("Verdict: It fits on 8 x MI300X as TP8")
    assert step.startswith(f"Next: dsv4-rocm serve {FLASH} --tensor-parallel-size 8")
    status, out, _ = run(capsys, "plan", PRO, "--gpu", "mi300x", "--recipe", "deepep-ht")
    assert status == 1 and "GiB short" in out.splitlines()[-2]
    assert "--max-num-batched-tokens" in out.splitlines()[-1]


def test_the_card_defaults_to_this_machines(capsys, monkeypatch):
    monkeypatch.setattr(machine, "present", lambda: machine.of_cards("mi325x", 2))
    found = json.loads(run(capsys, "plan", FLASH, "--json")[1])
    assert (found["gpu"], found["gpus"], found["memory_gib"]) == ("MI325X", 2, 256)
    assert "Add --force" in refusal(capsys, "serve", PRO)
    monkeypatch.setattr(machine, "present", lambda: None)
    assert "Name one with --gpu" in refusal(capsys, "plan", FLASH)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a MODEL"),
        (f"{FLASH} --gpus 12", "equal nodes of 8"),
        (f"{FLASH} --gpus 2 -tp 4", "4 ranks on a node of 2 GPUs"),
        ("s3://bucket/flash", "object storage"),
        (f"{FLASH} --block-size 16", "--block-size 256"),
        (f"{FLASH} -ep --enable-eplb --eplb-config.num_redundant_experts 3", "Model 'the target'"),
    ],
)
def test_what_cannot_be_planned_gets_one_line(words, message, capsys):
    assert message in refusal(capsys, "plan", "--gpu", "mi300x", *words.split())


@pytest.mark.parametrize(
    ("words", "stops"),
    [
        (f"{PRO} --gpu mi250", True),
        (f"{PRO} --gpu mi300x --gpus 1", True),
        (f"{FLASH} --arch gfx1201 -tp 4", True),
        (f"{FLASH} --arch gfx1201 -tp 4 --force", False),
        (f"{PRO} --arch gfx942 -tp 1", False),
    ],
)
def test_serve_stops_what_cannot_fit_once_the_card_is_settled(words, stops, capsys):
    status, out, err = run(capsys, "serve", *words.split(), "--dry-run")
    assert (status, "vllm serve" in out, err.count("\n")) == (stops, not stops, 1)
    assert "GiB short" in err and "It would fit with" in err and ("warning" in err) != stops
