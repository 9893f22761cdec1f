"""The recorded launches, and the cases that the self-check and `doctor` make of them."""

import dataclasses

import torch

from dsv4_kernels.cases import served
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS
from tests.emulated import on
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released, tiny
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.runtime import selection, self_check

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
MI300X_BYTES = 192 << 30
SMALL = {"max_model_len": 512, "max_num_batched_tokens": 64, "max_num_seqs": 4}


def launches(content, memory=MI300X_BYTES, **options):
    from vllm_dsv4_rocm.models.launches import unstarted

    config = unstarted.engine_config(content, **options)
    return unstarted.launches(config, settings.load({}), detect(GPU), memory)


@on("gfx942", "gfx950")
def test_no_batch_size_reaches_a_binary_that_the_list_lacks(monkeypatch):
    from vllm_dsv4_rocm.models.launches import record

    def binaries():
        content, most = released.config("flash"), {"max_num_batched_tokens": 2100}
        return self_check.binaries_of(launches(content, 1, tensor_parallel_size=4, **most))

    listed = binaries()
    monkeypatch.setattr(record, "batches", lambda most: [*range(1, 70), *range(70, most, 29)])
    assert binaries() == listed


@on("gfx942")
def test_cases_run_the_binaries_of_a_cache_over_2_gib():
    content, gpu = tiny.config(), detect(GPU)
    small = self_check.binaries_of(launches(content, 1 << 30, **SMALL))
    large = [x for x in launches(content, **SMALL) if not x.binaries <= small]
    assert {x.op for x in large} == {"kv_insert", "compress", "index_logits", "sparse_mla"}
    for launch in large:
        case = served.case_for(launch)
        with triton_jit.watching() as ran:
            assert not self_check.problem(case, OPS[case.op].on(gpu), CPU, gpu), str(case)
        assert ran == launch.binaries, str(case)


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
    choice = selection.build_runtime(flags, CPU, detect(GPU), listed).choices["moe"]
    assert choice.backend == "reference" and "experts: fp4, batch of" in choice.reason


@on("gfx950")
def test_doctor_checks_the_launches_and_layers_that_serve_would_run(monkeypatch):
    from vllm_dsv4_rocm.models.launches import unstarted
    from vllm_dsv4_rocm.toolkit.doctor import op_checks
    from vllm_dsv4_rocm.toolkit.doctor.deployment import Deployment

    monkeypatch.setitem(unstarted._DEFAULTS, "max_num_batched_tokens", 330)
    deployment = Deployment(tiny.config(index_n_heads=64), 2, CPU, detect(GPU))
    jobs = op_checks.jobs(CPU, detect(GPU), [], deployment.launches)
    checked = [job.check for job in jobs if job.backend == "triton"]
    assert {str(served.case_for(launch)) for launch in deployment.launches} < set(checked)
    assert [job.run()[:3] for job in deployment.layer_jobs()] == [
        ("moe: experts in a small layer", "aiter", "passed"),
        ("indexer: MXFP4 keys in a small layer", "aiter", "passed"),
    ]
