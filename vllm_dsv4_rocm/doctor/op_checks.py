"""The checks of every available backend of every op against its reference, on one device."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsv4_kernels.cases import CASES, Case, served
from dsv4_kernels.cases.large import LARGE_CASES
from dsv4_kernels.device import Target, detect
from dsv4_kernels.recording import Launch
from vllm_dsv4_rocm import backends, self_check, settings
from vllm_dsv4_rocm.doctor import graph_check
from vllm_dsv4_rocm.doctor.supervisor import Finding, Job
from vllm_dsv4_rocm.errors import one_line

_FAR_BYTES = 30 << 30
"""A far case holds up to five buffers of 4.5 GiB at once."""


def job(check: str, backend: str, problem: Callable[[], str | None], avoid: str) -> Job:
    """It fails if `problem` finds one. `avoid` is the setting that does without what it checks."""

    def run() -> Finding:
        found = problem()
        return made.failed(found) if found else Finding(check, backend, "passed")

    made = Job(check, backend, run, f"Avoid it with {avoid}.")
    return made


def skipped(check: str, backend: str, why: str) -> Job:
    return Job(check, backend, lambda: Finding(check, backend, "skipped", why))


def _if_memory_allows(wanted: Job, device: torch.device) -> Job:
    def run() -> Finding | None:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < _FAR_BYTES:
            return Finding(
                wanted.check, wanted.backend, "skipped", "it needs 30 GiB of free memory"
            )
        return wanted.run()

    return wanted._replace(run=run)


def _unwanted(family: str, backend: str) -> str | None:
    """FlyDSL comes with AITER, so its presence does not mean that anyone wants our kernel."""
    if backend == "flydsl" and settings.load().backends[family] != backend:
        return f"it runs only with {settings.variable(family)}={backend}"
    return None


def _op_jobs(
    cases: Sequence[Case], deployed: Sequence[Case], device: torch.device, target: Target
) -> Iterator[Job]:
    for family, names in settings.BACKEND_CHOICES.items():
        for backend in (name for name in names if name not in ("auto", "reference")):
            why = _unwanted(family, backend)
            if why := why or backends.unavailable(family, backend, device, target):
                yield skipped(family, backend, why)
                continue
            avoid = (
                f"{settings.variable(family)}={'reference' if backend == 'triton' else 'triton'}"
            )
            for case, function in backends.own_checks(family, backend, target, cases, deployed):
                problem = functools.partial(self_check.problem, case, function, device, target)
                made = job(str(case), backend, problem, avoid)
                yield _if_memory_allows(made, device) if case.far else made


def _graph_job(device: torch.device, target: Target) -> Job:
    name = "graph replay with streams"
    if target.interpreted:
        return skipped(name, "triton", "a CPU has no graphs")

    def problem() -> str | None:
        try:
            equal = graph_check.replays_equal(device, target)
        except RuntimeError as error:
            return one_line(error)
        return None if equal else "a replay differed from an eager run"

    return job(name, "triton", problem, f"{settings.variable('multi_stream')}=0")


def jobs(
    device: torch.device, target: Target, cases: Sequence[Case], launches: Sequence[Launch] = ()
) -> list[Job]:
    """For some fixed `cases`, and for a case made from each of a deployment's `launches`."""
    deployed = [served.case_for(launch) for launch in launches]

    def compile_all() -> None:
        self_check.compile_launches(launches, target)
        self_check.compile_ahead(cases, device, target)

    return [
        Job("compiling the kernels", "triton", compile_all),
        *_op_jobs([*cases, *deployed], deployed, device, target),
        _graph_job(device, target),
    ]


def on_this_machine(name: str, content: dict[str, Any] | None, ranks: int) -> list[Job]:
    """For the device `name`, and the model of a config.json at a tensor-parallel size."""
    device = torch.device(name)
    target = detect(device)
    if target.interpreted:
        # The interpreter would take minutes over all cases, and has no binaries to list.
        return jobs(device, target, self_check.CASES)
    if content is None:
        return jobs(device, target, CASES + LARGE_CASES)
    from vllm_dsv4_rocm.doctor.deployment import Deployment

    deployment = Deployment(content, ranks, device, target)
    return jobs(device, target, CASES + LARGE_CASES, deployment.launches) + deployment.layer_jobs()
