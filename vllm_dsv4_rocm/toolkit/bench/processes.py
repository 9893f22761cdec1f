"""Run engines in child processes, one at a time, so that each has a quiet GPU."""

import dataclasses
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.toolkit.bench.jobs import Figures, Job
from vllm_dsv4_rocm.toolkit.bench.plans import Plan
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes
from vllm_dsv4_rocm.toolkit.servers import end_with_parent

_POLL_SECONDS = 0.5


def served_environment(gpu: Gpu, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables with which `dsv4-rocm serve` would start on this GPU. The user's own win."""
    if not gpu.is_amd:
        return dict(given)
    has_aiter = importlib.util.find_spec("aiter") is not None
    return load_recipes()["tp"].variables(gpu.name if has_aiter else None) | dict(given)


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
    return Job(plan, is_ours, scratch / name, logs / f"{name}.log", trace)


def run(job: Job, gpu: Gpu) -> Iterator[None]:
    """It yields often, so that the caller can read the figures so far."""
    job.save(Figures())
    (job.folder / Job.FILE).write_bytes(pickle.dumps(job))
    command = [sys.executable, "-m", f"{__package__}.child", str(job.folder)]
    with job.log.open("w") as log:
        child = subprocess.Popen(
            command,
            env=_environment(gpu, job.is_ours),
            stdout=log,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: end_with_parent(signal.SIGKILL),
        )
    try:
        while child.poll() is None:
            time.sleep(_POLL_SECONDS)
            yield
    finally:
        child.kill()
        child.wait()
    if child.returncode and not (figures := job.figures()).error:
        job.save(dataclasses.replace(figures, error=f"exit status {child.returncode}"))
    yield
