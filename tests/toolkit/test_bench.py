"""What `bench` does around its clock. Nothing here is timed."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from dsv4_kernels import gpus
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.cli import bench
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import folders
from vllm_dsv4_rocm.toolkit.bench import (
    chart,
    child,
    compare,
    engine,
    ops,
    plans,
    processes,
    report,
    results,
    timing,
    tracing,
    verdict,
    workloads,
)
from vllm_dsv4_rocm.toolkit.bench.jobs import Figures
from vllm_dsv4_rocm.toolkit.bench.results import Result, Run

H100 = timing.Ceilings(bytes_per_us=3.06e6, flop_per_us=819e6)
MACHINE = {"device": "NVIDIA H100 80GB HBM3", "vllm-dsv4-rocm": "0"}
FORMAT_1 = Path(__file__).with_name("bench_format_1")
"""Release e16d32c's `report.write` wrote this, from five rows of its docs/performance.md."""
PEER = "vLLM's NVIDIA class"

UNREADABLE = [
    {"format": 3, "machine": MACHINE},
    {"machine": MACHINE, "results": [{"group": "op", "shape": "T=1", "floor_us": "fast"}]},
]


def figures(plan, over_floor, **changes):
    """Those of an engine that takes so many times the floor."""
    ideal = engine.ideal_figures(plan, H100)
    times = {
        name: {requests: us * over_floor for requests, us in getattr(ideal, name).items()}
        for name in ("prefill_us", "turn_us", "step_us", "layers_us")
    }
    usual = {"model_class": "This plugin", "drift": 0.03, "log_probabilities": [-1.0, -2.0, -3.0]}
    return Figures(**times | usual | changes)


def run_of(plan, ours, theirs=None):
    rank, rows = engine.summarize(plan, engine.ideal_figures(plan, H100), ours, theirs)
    return Run(MACHINE, rows, [rank])


def test_a_deployment_has_one_ranks_matrices_and_their_floors():
    plan = plans.make("pro-tp8")
    spec = parse(plan.config)
    assert (spec.num_heads, spec.o_groups, spec.vocab_size) == (16, 2, 16160)
    assert (spec.n_routed_experts, spec.moe_intermediate_size, spec.num_layers) == (384, 384, 12)
    assert plan.decodes == ((1, 8192), (8, 8192), (64, 8192), (256, 4096))
    floors = [row.floor_us for row in run_of(plan, Figures()).results[:5]]
    assert floors == pytest.approx([490, 1190, 4700, 7270, 135_000], rel=0.02)
    assert parse(plans.make("flash-ep8").config).n_routed_experts == 32


def test_the_agentic_work_has_drafts_turns_and_a_curve_for_each_batch():
    plan = plans.make("agentic")
    assert (plan.drafted, plan.max_model_len) == (6, 1 << 20)
    assert [layer.compress_ratio for layer in parse(plan.config).layers] == [128, 4] * 4
    run = run_of(plan, figures(plan, 2), figures(plan, 3, model_class=PEER))
    rows = {row.shape: row for row in run.results}
    assert rows["layers, batch 16, context 131072"].floor_us == pytest.approx(4200, rel=0.1)
    for shape in ("turn, 524288 + 2048", "prefill, 1 x 524288"):
        assert rows[shape].speed_up == pytest.approx(1.5)
    curves = chart.curves(run)
    assert {curve.name: len(curve.points) for curve in curves if not curve.is_peer} == {
        "agentic, batch 1": 3,
        "agentic, batch 4": 2,
        "agentic, batch 16": 2,
    }
    assert curves[1].points[2] == (524288, pytest.approx(1.5 * curves[0].points[2][1]))
    assert chart.draw(run).startswith(b"\x89PNG")


def test_v41s_rank_has_every_kind_of_layer_with_replay_on_and_off():
    replayed, exact = plans.make("v41-tp4"), plans.make("v41-tp4-exact")
    spec, whole = parse(exact.config), parse(released.config("v41-flash"))
    assert {layer.kind for layer in spec.layers} == {layer.kind for layer in whole.layers}
    assert (spec.num_heads, spec.moe_intermediate_size, spec.engram.num_heads) == (16, 576, 6)
    assert replayed.config == exact.config and replayed.replays and not exact.replays
    less, more = (engine.ideal_figures(plan, H100).prefill_us for plan in (replayed, exact))
    assert all(less[requests] < 0.7 * more[requests] for requests in more)
    with pytest.raises(SetupError, match="--layers of at least 10"):
        plans.make("v41-tp4", layers=8)


def test_a_plan_that_cannot_run_is_refused():
    plans.make("flash-ep8", contexts=[1047552], batches=[1], max_model_len=1 << 20)
    with pytest.raises(SetupError, match="--max-model-len of at least"):
        plans.make("pro-tp8", max_model_len=8192)
    with pytest.raises(SetupError, match="Lower --batch"):
        plans.make("flash-ep8", batches=[2048], drafted=6)


def test_the_table_and_the_verdict_name_the_peer_and_the_losses(tmp_path):
    plan = plans.make("pro-tp8")
    ours = figures(plan, 2, launches={plan.decodes[0]: 216})
    theirs = figures(plan, 3, model_class=PEER)
    theirs.layers_us[plan.decodes[2]] /= 2
    run = run_of(plan, ours, theirs)
    run.results.insert(0, Result("op", "T=1", 2, 4, 1, peer="Triton", stands_in_for="FlashMLA"))
    report.write(run, None, tmp_path, is_finished=True)
    text = tmp_path / report.TEXT
    lines = [" ".join(line.split()) for line in text.read_text(encoding="utf-8").splitlines()]
    assert f"| `pro-tp8`, 12 layers, ms | This plugin | {PEER} | Speed-up | Floor |" in str(lines)
    (loss,) = (line for line in lines if line.startswith("| Layers, batch 64,"))
    assert "| **0.75x, a loss** |" in loss and loss.endswith("| 2.0x |")
    assert any(line.startswith("| Launches a layer, batch 1 | 18.0 |") for line in lines)
    assert any(line.endswith("| Triton, standing in for FlashMLA |") for line in lines)
    assert lines[-1].endswith("passed, and faster than the real peer in 7 of 8 rows.")
    assert "dsv4-rocm tune" in verdict.next_step(run, None, tmp_path)
    assert results.load(tmp_path) == run
    assert (tmp_path / report.PICTURE).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"drift": 0.3}, "WRONG RESULT"),
        ({"drift": float("nan")}, "WRONG RESULT"),
        ({"log_probabilities": [-1.3, -2.3, -3.0]}, "differs from its peer by 0.30"),
        ({"log_probabilities": [-1.0, -2.0, float("nan")]}, "differs from its peer by nan"),
        ({"layers_us": {}}, "unfinished"),
    ],
)
def test_an_engine_that_is_wrong_or_unfinished_fails(changes, problem):
    plan = plans.make("flash-ep8", layers=2)
    run = run_of(plan, figures(plan, 2, **changes), figures(plan, 3, model_class=PEER))
    (found,) = verdict.problems(run, None)
    assert problem in found and verdict.lines(run, None)[-1].startswith("Verdict: FAILED")
    assert "dsv4-rocm doctor" in verdict.next_step(run, None, FORMAT_1)
    assert (run.results[-1].ours_us is None) == ("drift" in changes)


def test_a_folder_of_format_1_is_compared_and_replaced(tmp_path):
    earlier, plan = results.load(FORMAT_1), plans.make("flash-ep8")
    run = run_of(plan, figures(plan, 2.2))
    run.results += [Result("compressor", "C128 T=64", 0.2, 7), Result("mHC", "T=64 width=7168", 4)]
    assert [row.group for row in earlier.results] == ["compressor", "mHC", *["engine"] * 3]
    assert len(compare.changes(run, earlier)) == 2
    assert verdict.problems(run, earlier) == [
        "mHC T=64 width=7168 failed",
        "mHC T=64 width=7168 regressed",
    ]
    assert report.tables(run, earlier).count("REGRESSION") == 1
    folder = shutil.copytree(FORMAT_1, tmp_path / "out")
    before = json.loads((folder / folders.RESULTS).read_text())
    (folder / "results.png").write_bytes(b"the earlier run's chart")
    with report.output(folder) as output:
        report.write(run, earlier, output.path, is_finished=True)
        output.is_whole = True
    assert {path.name for path in folder.iterdir()} == {folders.RESULTS, report.TEXT, "results.png"}
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
    after = json.loads((folder / folders.RESULTS).read_text())
    assert set(before) < set(after) and set(before["results"][0]) < set(after["results"][0])


def test_other_work_is_no_regression_and_no_pass():
    usual, deep, long = (
        run_of(plan, figures(plan, over_floor))
        for plan, over_floor in (
            (plans.make("flash-ep8"), 2),
            (plans.make("flash-ep8", layers=43), 2),
            (plans.make("flash-ep8", max_model_len=1 << 20), 3),
        )
    )
    elsewhere = Run(MACHINE | {"device": "another"}, long.results)
    for run, earlier in ((deep, usual), (long, usual), (elsewhere, usual)):
        (problem,) = verdict.problems(run, earlier)
        assert compare.changes(run, earlier) and "nothing was compared" in problem
        assert "same work" in verdict.next_step(run, earlier, FORMAT_1)


def test_a_run_that_timed_nothing_fails():
    run = Run(MACHINE, [Result("op", "T=1", 2, note="skipped: too large")])
    assert verdict.problems(run, None) == ["nothing was timed"]


@pytest.mark.parametrize("text", ["{", "[]", "{}", *map(json.dumps, UNREADABLE)])
def test_other_files_are_neither_compared_nor_replaced(text, tmp_path, capsys):
    (tmp_path / folders.RESULTS).write_text(text)
    assert cli.main(["bench", "--compare", str(tmp_path)]) == 1
    assert "Name a folder that `bench` wrote" in capsys.readouterr().err
    with pytest.raises(SetupError, match="holds other files"), report.output(tmp_path):
        pass


def test_work_is_chosen_by_name():
    def choose(*words):
        chosen, planned = bench._choose(cli._parser().parse_args(["bench", *words]))
        return {work.group for work in chosen}, [plan.name for plan in planned]

    assert choose("pro-tp8", "flash-ep8", "mhc") == ({"mHC"}, ["pro-tp8", "flash-ep8"])
    assert choose("pr") == ({"prefill logits"}, [])
    assert choose()[1] == ["flash-ep8"]
    with pytest.raises(SetupError, match="Choose among pro-tp8"):
        choose("pro-tp3")


def test_a_wrong_op_is_not_timed(device, monkeypatch):
    route = OPS["route"]

    def wrong(gpu, *args):
        weights, ids = route.reference(*args)
        return weights * 2, ids

    monkeypatch.setitem(OPS, "route", dataclasses.replace(route, triton=wrong))
    result = ops.benchmark(workloads.route(3), device, H100)
    assert result.ours_us is None and result.note.startswith("WRONG RESULT")


def test_aiter_is_turned_on_only_where_it_exists(monkeypatch):
    def switch(name, **given):
        variables = processes.served_environment(gpus.find(name), given)
        return variables.get("VLLM_ROCM_USE_AITER")

    monkeypatch.setattr(processes.importlib.util, "find_spec", lambda name: None)
    assert switch("gfx942") is None
    monkeypatch.setattr(processes.importlib.util, "find_spec", lambda name: object())
    assert [switch(name) for name in ("gfx942", "gfx1100", "sm_90")] == ["1", None, None]
    assert switch("gfx942", VLLM_ROCM_USE_AITER="0") == "0"


@pytest.mark.parametrize("timeline", [False, True])
def test_nothing_is_timed_once_the_profiler_has_run(timeline, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def recording(kernels):
        yield
        kernels.append(tracing.Kernel(0.0, 2.5, 7, "kernel"))

    monkeypatch.setattr(tracing, "can_record", lambda: True)
    monkeypatch.setattr(tracing, "recording", recording)
    driver = mock.Mock(decoding=lambda requests: contextlib.nullcontext())
    driver.prefill_us.return_value, driver.decode_us.return_value = 9.0, (3.0, 2.0)
    driver.launches_in_graph.return_value = 216
    plan = plans.make("pro-tp8")
    job = processes.make_job(plan, True, tmp_path, tmp_path, timeline)
    child._time(driver, job, Figures(model_class="This plugin"))
    calls = [name for name, _, _ in driver.method_calls]
    assert "decode_us" not in calls[calls.index("launches_in_graph") :]
    run = run_of(plan, job.figures())
    assert run.ranks[0].ours.launches_a_layer == 18 and not verdict.problems(run, None)
    if timeline:
        assert set(json.loads(job.timeline.read_text())) == {"1", "8", "64", "256", "prefill"}


def test_a_turns_timeline_leaves_out_its_history(tmp_path, monkeypatch):
    ran = []

    @contextlib.contextmanager
    def recording(kernels):
        ran.clear()
        yield
        kernels += ran

    def conversation(turn):
        ran.append("history")
        return lambda: ran.append(f"{turn.new} tokens") or 5.0

    monkeypatch.setattr(tracing, "can_record", lambda: True)
    monkeypatch.setattr(tracing, "recording", recording)
    driver = mock.Mock(decoding=lambda _: contextlib.nullcontext(), conversation=conversation)
    driver.prefill_us.return_value, driver.decode_us.return_value = 9.0, (3.0, 2.0)
    driver.launches_in_graph.return_value = 152
    job = processes.make_job(plans.make("agentic"), True, tmp_path, tmp_path, timeline=True)
    child._time(driver, job, Figures())
    timeline = json.loads(job.timeline.read_text())
    assert timeline["turn 131072 + 256"] == ["256 tokens"]
    assert timeline["turn 524288 + 2048"] == ["2048 tokens"]


def test_a_failed_engine_gives_its_error(tmp_path):
    plan = dataclasses.replace(plans.make("flash-tp8", layers=1), max_model_len=-5)
    options = engine.Options(tmp_path, with_peer=False)
    *_, [(rank, rows)] = engine.benchmark([plan], gpus.INTERPRETER, H100, options, print)
    assert "Error" in rank.ours.error and rows[0].note == rank.ours.error
    assert "Traceback" in (tmp_path / "flash-tp8-ours.log").read_text()


@pytest.mark.parametrize(("drift", "status"), [(0.01, 0), (0.3, 1)])
def test_the_command_ends_with_a_verdict_and_a_step(drift, status, tmp_path, capsys, monkeypatch):
    plan = plans.make("flash-ep8", layers=2)
    run = run_of(plan, figures(plan, 2, drift=drift), figures(plan, 3, model_class=PEER))
    monkeypatch.setattr(bench, "use_best_device", lambda: "cuda:0")
    monkeypatch.setattr(bench, "_measure", lambda *_: run)
    assert cli.main(["bench", "--output", str(tmp_path)]) == status
    out = capsys.readouterr().out
    assert out.startswith(report.tables(run))
    finding, step = out.splitlines()[-2:]
    assert finding == verdict.lines(run, None)[-1] and step.startswith("Next: ")
    assert ("doctor" in step) == bool(status)
