"""The recorded launches, and the cases that the self-check and `doctor` make of them."""

import collections
import dataclasses
import json
import os
import pickle
import re
import tempfile
from pathlib import Path

import pytest
import torch

from dsv4_kernels.batch import MIN_PREFILL_TOKENS, Request, Run, prefill_run
from dsv4_kernels.cases import Rng, dense, served
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import ANY, Tile
from dsv4_kernels.tiles.linear import LinearTile
from tests.emulated import on
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released, tiny
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import deployed, selection, self_check, tuning
from vllm_dsv4_rocm.runtime.state import on_triton

CPU, GPU, META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")
MI300X_BYTES = 192 << 30
SMALL = {"max_model_len": 512, "max_num_batched_tokens": 64, "max_num_seqs": 4}


def launches(content, memory=MI300X_BYTES, **options):
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    runtime = on_triton(settings.load({}), CPU, detect(GPU))
    return UnstartedEngine(content, options, memory).launches(runtime)


@on("gfx942", "gfx950")
def test_no_batch_size_reaches_a_binary_that_the_list_lacks(monkeypatch):
    from vllm_dsv4_rocm.models.launches import record

    def binaries():
        content, most = released.config("flash"), {"max_num_batched_tokens": 2100}
        return self_check.binaries_of(launches(content, 1, tensor_parallel_size=4, **most))

    listed = binaries()
    monkeypatch.setattr(record, "batches", lambda most: [*range(1, 70), *range(70, most, 29)])
    assert binaries() == listed


@pytest.mark.full
@pytest.mark.parametrize("model", ["flash", "v41-flash"])
@on("gfx942")
def test_no_context_reaches_a_binary_that_the_list_lacks(model, monkeypatch):
    from vllm_dsv4_rocm.models.launches import dummy_run, record

    def binaries():
        drafts = {"method": "dspark", "num_speculative_tokens": 5}
        options = {"tensor_parallel_size": 4, "speculative_config": drafts}
        return self_check.binaries_of(
            launches(released.config(model, draft="dspark"), 1, **options)
        )

    def every_run(dummy, tokens):
        lengths = [max(tokens, 3**power) for power in range(13)]
        runs = [Run(0, tokens, length, None, each) for length in lengths for each in (1, 6)]
        if tokens >= MIN_PREFILL_TOKENS and not dummy.model.draft_block:
            runs += [prefill_run([Request(0, 0, tokens, length)], META) for length in lengths]
        return runs

    monkeypatch.setattr(record, "batches", lambda _: [6, 36, 65, 300])
    listed = binaries()
    monkeypatch.setattr(dummy_run.DummyRun, "_runs", every_run)
    assert not binaries() - listed


@on("gfx942")
def test_cases_run_the_binaries_of_a_cache_over_2_gib():
    content, gpu = tiny.config(), detect(GPU)
    small = self_check.binaries_of(launches(content, 1 << 30, **SMALL))
    large = [x for x in launches(content, **SMALL) if not x.binaries <= small]
    writers = {"kv_insert", "compress", "write_caches"}
    assert {x.op for x in large} == writers | {"index_logits", "gather_index_keys", "sparse_mla"}
    for launch in large:
        case = served.case_for(launch)
        with triton_jit.watching() as ran:
            assert not self_check.problem(case, OPS[case.op].on(gpu), CPU, gpu), str(case)
        assert ran.keys() == launch.binaries, str(case)


@on("gfx942")
def test_a_fault_in_one_served_tile_alone_is_caught(monkeypatch):
    """No fixed case of the self-check has FP4 experts in a long batch at these widths."""
    op, flags = OPS["experts"], settings.load({})
    others = dict.fromkeys(flags.backends, "reference")
    flags = dataclasses.replace(flags, backends=others | {"moe": "auto"})
    listed = launches(tiny.config(), 1, **SMALL)

    def wrong_when_long(gpu, x, *rest):
        return op.triton(gpu, x, *rest) * (1.03 if 16 < len(x) <= 64 else 1)

    monkeypatch.setitem(OPS, "experts", dataclasses.replace(op, triton=wrong_when_long))
    assert selection.build_runtime(flags, CPU, detect(GPU)).choices["moe"].backend == "triton"
    with pytest.raises(SetupError, match="experts: fp4, batch of"):
        selection.build_runtime(flags, CPU, detect(GPU), lambda _: listed)


@on("gfx942")
def test_an_unwritable_triton_cache_stops_start_up(monkeypatch):
    from dsv4_kernels.ops import rms_norm

    # Whatever this process has compiled would hide it.
    kernel = rms_norm._norm_kernel
    monkeypatch.setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder))
    # No folder can be made under a file, not even by root.
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
    with pytest.raises(SetupError, match=r"cannot write its cache in .*Set TRITON_CACHE_DIR"):
        selection.build_runtime(settings.load({}), CPU, detect(GPU))


@on("gfx942")
def test_a_tile_that_triton_compiles_with_a_race_is_refused_everywhere():
    from vllm_dsv4_rocm.toolkit.doctor import compile_gate
    from vllm_dsv4_rocm.toolkit.tune import pool

    shipped = detect(GPU)
    racy = LinearTile(block_m=256, block_n=128, block_k=64, num_warps=8, num_stages=2)
    tiles = dataclasses.replace(shipped.tiles, linear_bf16_thin={ANY: racy}, top_k={ANY: Tile()})
    gpu = dataclasses.replace(shipped, tiles=tiles)
    args = dense.linear(Rng(CPU), "bf16", 256, 256, 256).args
    launch = served.Launch("linear", args, frozenset(), 256)
    with pytest.raises(pool.Failure, match="race on LDS"):
        pool.build(gpu, [launch])
    built = map(compile_gate._resources, self_check.compile_launches([launch], gpu).values())
    assert "race on LDS" in compile_gate.problems("gfx942", list(built))[0]
    with tempfile.TemporaryDirectory() as folder:
        tuning.save(tuning.path_for(Path(folder), gpu), shipped, tuning.Tuning(tiles), {})
        others = {settings.variable(f): "reference" for f in settings.BACKEND_CHOICES}
        given = others | {settings.variable("linear"): "auto", settings.variable("tuning"): folder}
        flags = settings.load(given)
        runtime = deployed.build_deployed_runtime(flags, CPU, shipped, lambda _: [launch])
    assert list(tuning.tuned_tables(shipped, runtime.gpu.tiles)) == ["top_k"]
    assert re.search(r"not used: linear_bf16_thin \(.*race on LDS", runtime.tiles.reason)


@on("gfx950")
def test_doctor_checks_the_launches_and_layers_that_serve_would_run():
    from vllm_dsv4_rocm.toolkit.doctor import deployment, op_checks
    from vllm_dsv4_rocm.toolkit.recipes import deploy, machine
    from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(tiny.config(index_n_heads=64)))
        given = (*deploy.read([folder, "-tp", "2"]), os.environ, machine.of_cards("mi355x"))
        prepared = deploy.prepare(load_recipes()["tp"], *given)
    # As it reaches the process that checks.
    engine = deployment.engine_for(pickle.loads(pickle.dumps(prepared)))
    assert engine.config.parallel_config.tensor_parallel_size == 2
    runtime = on_triton(settings.load(), CPU, detect(GPU))
    listed = engine.launches(runtime)
    jobs = op_checks.jobs(CPU, detect(GPU), [], listed)
    checked = [job.check for job in jobs if job.backend == "triton"]
    assert {str(served.case_for(launch)) for launch in listed} < set(checked)
    assert [job.run()[:3] for job in deployment.layer_jobs(engine, runtime)] == [
        ("moe: experts in a trial layer", "aiter", "passed"),
        ("indexer: MXFP4 keys in a trial layer", "aiter", "passed"),
    ]
