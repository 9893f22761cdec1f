"""The checks of every available backend of every op against its reference, on one device."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from dsv4_kernels.cases import CASES, QUICK_CASES, Case, served
from dsv4_kernels.cases.large import LARGE_CASES
from dsv4_kernels.cases.served import Launch
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.backends.interface import FAMILIES, Backend
from vllm_dsv4_rocm.backends.reference import REFERENCE
from vllm_dsv4_rocm.backends.triton import TRITON
from vllm_dsv4_rocm.compat import triton_interpreter
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.runtime import selection, self_check, tuning
from vllm_dsv4_rocm.runtime.state import on_triton
from vllm_dsv4_rocm.toolkit.doctor import graph_check
from vllm_dsv4_rocm.toolkit.doctor.supervisor import Finding, Job, job, skipped
from vllm_dsv4_rocm.toolkit.recipes.deploy import Deployment

_PAST_4_GIB_BYTES = 30 << 30
"""A case past 4 GiB holds up to five buffers of 4.5 GiB at once."""


def _if_memory_allows(wanted: Job, device: torch.device) -> Job:
    def run() -> Finding | None:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < _PAST_4_GIB_BYTES:
            return Finding(
                wanted.check, wanted.backend, "skipped", "it needs 30 GiB of free memory"
            )
        return wanted.run()

    return wanted._replace(run=run)


def _why_skipped(family: str, backend: Backend, gpu: Gpu) -> str | None:
    if not backend.doctor_checks_unasked and settings.load().backends[family] != backend.name:
        return f"it runs only with {settings.variable(family)}={backend.name}"
    return backend.unavailable(family, gpu)


def _op_jobs(
    cases: Sequence[Case], deployed: Sequence[Case], device: torch.device, gpu: Gpu
) -> Iterator[Job]:
    for family, backend in itertools.product(FAMILIES, BACKENDS.values()):
        if backend is REFERENCE or family not in backend.families:
            continue
        if why := _why_skipped(family, backend, gpu):
            yield skipped(family, backend.name, why)
            continue
        fallback = REFERENCE if backend is TRITON else TRITON
        avoid = f"{settings.variable(family)}={fallback.name}"
        for case, function in backend.checks(family, gpu, cases, deployed):
            problem = functools.partial(self_check.problem, case, function, device, gpu)
            made = job(str(case), backend.name, problem, avoid)
            yield _if_memory_allows(made, device) if case.past_4_gib else made


def _graph_job(device: torch.device, gpu: Gpu) -> Job:
    name = "graph replay with streams"
    if gpu.interpreted:
        return skipped(name, "triton", "a CPU has no graphs")

    def problem() -> str | None:
        try:
            equal = graph_check.replays_equal(device, gpu)
        except RuntimeError as error:
            return one_line(error)
        return None if equal else "a replay differed from an eager run"

    return job(name, "triton", problem, f"{settings.variable('multi_stream')}=0")


def jobs(
    device: torch.device, gpu: Gpu, cases: Sequence[Case], launches: Sequence[Launch] = ()
) -> list[Job]:
    """For some fixed `cases`, and for a case made from each of a deployment's `launches`."""
    deployed = [served.case_for(launch) for launch in launches]

    compile_all = functools.partial(self_check.compile_ahead, launches, cases, device, gpu)
    return [
        Job("compiling the kernels", "triton", compile_all),
        *_op_jobs([*cases, *deployed], deployed, device, gpu),
        _graph_job(device, gpu),
    ]


def on_this_machine(name: str, deployed: Deployment | None) -> list[Job]:
    """For the device `name`: the fixed cases, and each launch of a deployment."""
    device = torch.device(name)
    gpu = tuning.in_use(detect(device))
    if gpu.interpreted:
        triton_interpreter.patch()
        # The interpreter would take minutes over all cases, and has no binaries to list.
        return jobs(device, gpu, QUICK_CASES)
    torch.cuda.set_device(device)
    if deployed is None:
        return jobs(device, gpu, CASES + LARGE_CASES)
    from vllm_dsv4_rocm.toolkit.doctor import deployment  # It needs a supported vLLM.

    engine, flags = deployment.engine_for(deployed), settings.load()
    launches = engine.launches(selection.unchecked_runtime(flags, device, gpu))
    layer_jobs = deployment.layer_jobs(engine, on_triton(flags, device, gpu))
    return jobs(device, gpu, CASES + LARGE_CASES, launches) + layer_jobs
