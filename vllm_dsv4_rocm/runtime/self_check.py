"""Run cases on the user's own GPU, which each chosen backend must pass before it serves."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import triton

from dsv4_kernels import cases
from dsv4_kernels.cases.served import Binary, Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm.backends.interface import Check
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.errors import one_line


def binaries_of(launches: Iterable[Launch]) -> set[Binary]:
    return {binary for launch in launches for binary in launch.binaries}


def compile_launches(launches: Iterable[Launch], gpu: Gpu) -> dict[str, Any]:
    """Compile them side by side, and give the kernels by hash."""
    with triton_jit.compiling_only() as built:
        for launch in launches:
            OPS[launch.op].triton(gpu, *launch.args)
    return built


def compile_ahead(
    launches: Iterable[Launch], fixed: Iterable[cases.Case], device: torch.device, gpu: Gpu
) -> None:
    """Compile what is about to be checked. A failure comes again, and is reported, in its case."""
    with contextlib.suppress(Exception):
        compile_launches(launches, gpu)
    if device.type == "cpu":
        return
    with contextlib.suppress(Exception), triton_jit.compiling_only():
        for case in fixed:
            if not case.past_4_gib:
                OPS[case.op].triton(gpu, *case.make(cases.Rng(device, gpu.fnuz_window)).args)


def first_race(kernels: Iterable[Any]) -> str | None:
    return next(filter(None, map(triton_jit.known_race, kernels)), None)


def unwritable_cache() -> str | None:
    """Triton's folder, if no kernel can be compiled into it."""
    folder = triton.knobs.cache.dir
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"A full disk fails here.")
    except OSError as error:
        return f"{folder} ({error.strerror})"
    return None


def problem(
    case: cases.Case, function: Callable[..., Any], device: torch.device, gpu: Gpu
) -> str | None:
    """How `function` fails `case`, if it does."""
    try:
        with triton_jit.watching() as ran:
            wrong = cases.check(case, function, device, gpu.fnuz_window)
    except Exception as error:  # A kernel can fail to compile or launch in many ways.
        return one_line(error)
    return wrong[0] if wrong else first_race(ran.values())


def first_problem(checks: Iterable[Check], device: torch.device, gpu: Gpu) -> str | None:
    for case, function in checks:
        if found := problem(case, function, device, gpu):
            return f"{case}: {found}"
    return None
