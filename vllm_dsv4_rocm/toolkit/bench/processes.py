"""Run engines in child processes, as many at once as the GPU's memory holds."""

import dataclasses
import importlib.util
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.checkpoint import memory
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.toolkit.bench.jobs import Figures, Job
from vllm_dsv4_rocm.toolkit.bench.plans import Plan
from vllm_dsv4_rocm.toolkit.recipes import book

# Activations, scratch and graphs. It is an estimate, so an engine that runs out starts again alone.
_WORKING_BYTES = 6 << 30
_POLL_SECONDS = 0.5


def served_environment(gpu: Gpu, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables with which `dsv4-rocm serve` would start on this GPU. The user's own win."""
    if not gpu.is_amd:
        return dict(given)
    has_aiter = importlib.util.find_spec("aiter") is not None
    return book.load()["tp"].variables(gpu.name if has_aiter else None) | dict(given)


def _environment(gpu: Gpu, is_ours: bool) -> dict[str, str]:
    variables = served_environment(gpu) | cpu.LOCAL_ENVIRONMENT
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    variables[settings.variable("enable")] = f"{is_ours:d}"
    if not gpu.is_amd:
        # vLLM's NVIDIA class needs DeepGEMM, whose warm-up would build every size of batch.
        variables |= {"VLLM_USE_DEEP_GEMM": f"{not is_ours:d}", "VLLM_DEEP_GEMM_WARMUP": "skip"}
    return variables


def make_job(plan: Plan, is_ours: bool, scratch: Path, logs: Path, timeline: bool) -> Job:
    name = f"{plan.name}-{'ours' if is_ours else 'peer'}"
    (scratch / name).mkdir()
    trace = logs / f"{name}.timeline.json" if timeline else None
    return Job(plan, is_ours, scratch / name, scratch / "lock", logs / f"{name}.log", trace)


def _needed_bytes(plan: Plan) -> int:
    return memory.weight_bytes(parse(plan.config), 1) + plan.cache_bytes + _WORKING_BYTES


def groups(jobs: Sequence[Job], free_bytes: int) -> list[list[Job]]:
    """Each job joins the first group that has room for it."""
    found: list[list[Job]] = []
    needs = {job.folder: _needed_bytes(job.plan) for job in jobs}
    for job in jobs:
        for group in found:
            if sum(needs[member.folder] for member in (*group, job)) <= free_bytes:
                group.append(job)
                break
        else:
            found.append([job])
    return found


def _start(job: Job, gpu: Gpu) -> subprocess.Popen[bytes]:
    job.save(Figures())
    (job.folder / Job.FILE).write_bytes(pickle.dumps(job))
    command = [sys.executable, "-m", f"{__package__}.child", str(job.folder)]
    with job.log.open("w") as log:
        return subprocess.Popen(
            command, env=_environment(gpu, job.is_ours), stdout=log, stderr=subprocess.STDOUT
        )


def _run_together(jobs: Sequence[Job], gpu: Gpu) -> Iterator[None]:
    children = []
    try:
        for job in jobs:
            children.append(_start(job, gpu))
        while any(child.poll() is None for child in children):
            time.sleep(_POLL_SECONDS)
            yield
    finally:
        for child in children:
            child.kill()
            child.wait()
    for job, child in zip(jobs, children, strict=True):
        if child.returncode and not (figures := job.figures()).error:
            job.save(dataclasses.replace(figures, error=f"exit status {child.returncode}"))
    yield


def _ran_out_of_memory(job: Job) -> bool:
    if not job.figures().error:
        return False
    log = job.log.read_text(errors="replace").lower()
    return any(words in log for words in ("out of memory", "free memory on device", "alloc_failed"))


def run(
    jobs: Sequence[Job], gpu: Gpu, free_bytes: int, announce: Callable[[str], None]
) -> Iterator[None]:
    """Run every job, yielding often so that the caller can read their figures."""
    waiting = groups(jobs, free_bytes)
    while waiting:
        group = waiting.pop(0)
        announce(f"starting {'; '.join(map(str, group))}")
        yield from _run_together(group, gpu)
        if len(group) > 1:
            waiting += [[job] for job in group if _ran_out_of_memory(job)]
