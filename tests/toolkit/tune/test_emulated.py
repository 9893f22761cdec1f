"""The timer, the comparison with AITER and the whole command, on emulated GPUs."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

from dsv4_kernels.device import detect
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS
from tests.emulated import on
from tests.harness import ROOT, TIMEOUT, stop
from tests.toolkit.tune.emulated_tune import count_waves
from tests.toolkit.tune.made_up import MadeUpPool
from vllm_dsv4_rocm import cli, settings
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.runtime import deployed, tuning
from vllm_dsv4_rocm.toolkit.tune import inputs, pool, timer
from vllm_dsv4_rocm.toolkit.tune.work import Slot, call, tile_in, with_tile
from vllm_dsv4_rocm.toolkit.worker import Failure

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def tiny_engine(**changes):
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    options = {"max_model_len": 1024, "max_num_batched_tokens": 600}
    return UnstartedEngine(tiny.config(**changes), options)


def works_of(engine, *args):
    from vllm_dsv4_rocm.toolkit.tune import deployment

    return deployment.works(engine, *args)


def first_of(op):
    return next(x for x in works_of(tiny_engine(), detect(GPU), [2], 300) if x.launch.op == op)


@on("gfx942")
def test_the_compilers_build_the_binaries_that_are_timed():
    """Otherwise the timer would compile each candidate again, one after another."""
    from dsv4_kernels.cases import Rng
    from vllm_dsv4_rocm.toolkit.tune.work import trace

    gpu = detect(GPU)
    for work in works_of(tiny_engine(), gpu, [1, 8, 600], 700):
        if trace(gpu, work.launch).slots:
            sent = ForkingPickler.loads(ForkingPickler.dumps(work.launch))
            with triton_jit.held_back() as built:
                call(gpu, sent.op, sent.args)
            args = inputs.timed_case(work).make(Rng(CPU, gpu.fnuz_window)).args
            with triton_jit.held_back() as timed:
                for copy in inputs.Copier(work).copies(args):
                    call(gpu, sent.op, copy)
            assert {x.binary() for x in timed} == {x.binary() for x in built}, work.name


@on("gfx942")
def test_a_kernel_that_writes_nothing_does_not_pass_on_earlier_values(monkeypatch):
    count_waves(monkeypatch.setattr)
    gpu = detect(GPU)
    for op in ("top_k", "linear"):
        work, sound = first_of(op), OPS[op]
        assert timer.microseconds(CPU, gpu, work) > 0

        def idle(*args, sound=sound):
            with triton_jit.dropping():
                return sound.triton(*args)

        monkeypatch.setitem(OPS, op, dataclasses.replace(sound, triton=idle))
        with pytest.raises(Failure, match=f"wrong result for {op}"):
            timer.microseconds(CPU, gpu, work)


@pytest.mark.full
@on("gfx942")
def test_every_kind_of_call_passes_the_timer_twice(monkeypatch):
    """The second time has the first one's inputs, which its copies must have left alone."""
    from vllm_dsv4_rocm.models.launches import steps

    count_waves(monkeypatch.setattr)
    monkeypatch.setattr(steps, "MAX_DECODE_TOKENS", 32)  # So that 64 tokens are a prefill.
    gpu = detect(GPU)
    works = works_of(tiny_engine(), gpu, [1, 64], 300)
    for work in {(work.launch.op, work.batch): work for work in works}.values():
        first, second = (timer.microseconds(CPU, gpu, work) for _ in range(2))
        assert first == second, work.name
    ops = {work.launch.op for work in works}
    assert {"sparse_mla", "experts", "route_up", "down_combine", "kv_insert", "write_caches"} <= ops


@on("gfx942")
def test_a_tile_that_outgrows_the_lds_never_runs():
    gpu, work = detect(GPU), first_of("linear")
    pool.build(gpu, [work.launch])
    with pytest.raises(Failure, match="bytes of LDS, and gfx942 has 16"):
        pool.build(dataclasses.replace(gpu, lds_bytes=16), [work.launch])


class Here(MadeUpPool):
    def on_gpu(self, seconds, function, *args):
        return function(CPU, *args)


def compared(family, tuned, aiter_is_faster, monkeypatch):
    """The tuning, and what AITER was timed on. A call that reaches AITER takes a made-up time."""
    from aiter._gpu import CALLS

    from vllm_dsv4_rocm.toolkit.bench import timing
    from vllm_dsv4_rocm.toolkit.tune.session import Session

    timed = set()

    def microseconds(calls):
        CALLS.clear()
        calls[0]()
        timed.update(CALLS)
        return (1 if aiter_is_faster else 100) if CALLS else 10

    monkeypatch.setattr(timing, "microseconds", microseconds)
    gpu = dataclasses.replace(detect(GPU), aiter_families=(family,))
    works = [work for work in works_of(tuned, gpu, [2, 4], 300) if work.family == family]
    with tempfile.TemporaryDirectory() as folder:
        path, here = tuning.path_for(Path(folder), gpu), Here(gpu)
        session = Session(gpu, tuning.Tuning(gpu.tiles), works, here, path, {})
        session.improve(-1, clock=lambda: 0)
        session.compare_backends(here, tuned)
        given = dict.fromkeys(settings.BACKEND_CHOICES, "reference")
        given |= {family: "auto", "self_check": "0", "tuning": folder}
        variables = {settings.variable(flag): value for flag, value in given.items()}
        flags = settings.load(variables | {"VLLM_ROCM_USE_AITER": "1"})
        return deployed.build_deployed_runtime(flags, CPU, gpu, lambda _: ()), timed


@pytest.mark.parametrize("faster", ["triton", "aiter"])
@on("gfx942")
def test_auto_follows_the_comparison_of_the_linears(faster, monkeypatch):
    from vllm_dsv4_rocm.models.layers.linear import FusedLinear

    runtime, timed = compared("linear", tiny_engine(), faster == "aiter", monkeypatch)
    assert timed == {"per_group_quant", "gemm_a8w8_blockscale"}
    assert runtime.choices["linear"].backend == faster
    assert ("faster than AITER" in runtime.choices["linear"].reason) == (faster == "triton")
    # Triton won with its GEMMs fused, so the layers must fuse them.
    assert FusedLinear(runtime)._fuses(torch.empty(1)) == (faster == "triton")


@pytest.mark.parametrize(
    ("family", "changes", "entry_point"),
    [("moe", {}, "fused_moe"), ("mhc", {"hidden_size": 4096}, "mhc_fused_post_pre")],
    ids=["moe", "mhc"],
)
@on("gfx950")
def test_other_ops_are_compared_too(family, changes, entry_point, monkeypatch):
    runtime, timed = compared(family, tiny_engine(**changes), False, monkeypatch)
    assert entry_point in timed and runtime.choices[family].backend == "triton"


@pytest.mark.full
@on("gfx950")
def test_aiters_side_of_each_comparison_can_be_captured(monkeypatch):
    from aiter._gpu import CALLS

    from vllm_dsv4_rocm.models.launches import steps
    from vllm_dsv4_rocm.toolkit.tune import comparison

    count_waves(monkeypatch.setattr)
    # So that 64 tokens are a prefill, and one long enough for OPUS.
    monkeypatch.setattr(steps, "MAX_DECODE_TOKENS", 32)
    monkeypatch.setattr("vllm_dsv4_rocm.backends.aiter.sparse_prefill._MIN_QUERIES", 64)
    monkeypatch.setattr("vllm_dsv4_rocm.runtime.self_check.first_problem", lambda *_: None)
    gpu, tuned = detect(GPU), tiny_engine(index_n_heads=64)
    works = works_of(tuned, gpu, [1, 64], 300)
    for family in ("linear", "indexer", "sparse_mla", "moe"):
        CALLS.clear()
        assert {each.work.batch for each in comparison.run(CPU, gpu, tuned, family, works)} == {
            1,
            64,
        }
        assert CALLS, family


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("pro -tp 3", "tensor"),
        ("nowhere", "neither a folder nor a hub id"),
        ("--batch 100000", "--batch goes up to"),
        ("--drafted 600", "No decode step holds"),
        ("--context 1000000 --batch 128", "--batch goes up to 67"),
        pytest.param("", "Tuning needs a GPU", marks=pytest.mark.cpu),
    ],
)
def test_a_refusal_is_one_line(words, cause, capsys):
    assert cli.main(["tune", *words.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.full
@pytest.mark.cpu
@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_command_tunes_an_emulated_gpu(is_stopped, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config()))
    folder, gpu = tmp_path / "tuned", AMD_GPUS["gfx942"]
    command = [sys.executable, ROOT / "tools/emulate.py", gpu.name]
    command += [Path(__file__).with_name("emulated_tune.py"), tmp_path, "--jobs", "1"]
    process = subprocess.Popen(
        [*command, "--batch", "1", "--max-model-len", "512", "--minutes", "60"],
        env=os.environ | {settings.variable("tuning"): str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        if is_stopped:
            next(line for line in process.stdout if "1 tiles replaced" in line)
            os.killpg(process.pid, signal.SIGINT)
        shown = process.communicate(timeout=TIMEOUT)[0]
    finally:
        stop(process)
    assert process.returncode == (130 if is_stopped else 0), shown
    assert "ms before  ms after" in shown and "Traceback" not in shown
    slot, tiles = Slot("short_top_k", 1), tuning.read(tuning.path_for(folder, gpu), gpu).tiles
    tile = tile_in(dataclasses.replace(gpu, tiles=tiles), slot)
    assert tile.num_warps < tile_in(gpu, slot).num_warps if is_stopped else tile.num_warps == 1
    assert tiles == with_tile(gpu, slot, tile).tiles
