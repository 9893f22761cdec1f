"""Run every available backend of every op against its reference, on this device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dsv4_kernels.cases import CASES, Case, Draw, dense, plain
from dsv4_kernels.cases.large import LARGE_CASES
from dsv4_kernels.device import detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import backends, self_check, settings
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.streams import Streams

_FAR_BYTES = 30 << 30
"""A far case holds up to five buffers of 4.5 GiB at once."""


class Finding(NamedTuple):
    check: str
    backend: str
    status: str
    """passed, failed or skipped."""
    detail: str = ""


def _cases(device: torch.device) -> list[Case]:
    # The interpreter would take minutes over all of them.
    return self_check.CASES if device.type == "cpu" else CASES + LARGE_CASES


def _check(case: Case, backend: str, function: Callable[..., Any], device: torch.device) -> Finding:
    if case.far and device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < _FAR_BYTES:
            return Finding(str(case), backend, "skipped", "it needs 30 GiB of free memory")
    if problem := self_check.problem(case, function, device, detect(device)):
        flag = settings.variable(OPS[case.op].family)
        avoid = "reference" if backend == "triton" else "triton"
        return Finding(str(case), backend, "failed", f"{problem}. Avoid it with {flag}={avoid}.")
    return Finding(str(case), backend, "passed")


def _replays_equal(device: torch.device) -> bool:
    """Three side streams and the main one feed a sum, under a graph whose input then changes."""
    linear, streams = OPS["linear"].on(detect(device)), Streams(device, True)
    # Each is a different length, so the branches finish out of order.
    cases = [plain(dense.linear, "", "fp8", 8, 2048, 1024 << shift) for shift in range(4)]
    calls = [case.make(Draw(device, seed=seed)).args for seed, case in enumerate(cases)]

    def step() -> torch.Tensor:
        with streams.fork(8) as fork:
            results = []
            for index, args in enumerate(calls[1:]):
                with fork.side(index):
                    results.append(linear(*args))
            results.append(linear(*calls[0]))
        return torch.stack(results)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(5):
        for x, *_rest in calls:
            x.normal_()
        graph.replay()
        if not replayed.equal(step()):
            return False
    return True


def _graph_replay(device: torch.device) -> Finding:
    name = "graph replay with streams"
    if device.type == "cpu":
        return Finding(name, "triton", "skipped", "a CPU has no graphs")
    try:
        problem = None if _replays_equal(device) else "a replay differed from an eager run"
    except RuntimeError as error:
        problem = one_line(error)
    if problem is None:
        return Finding(name, "triton", "passed")
    flag = settings.variable("multi_stream")
    return Finding(name, "triton", "failed", f"{problem}. Avoid it with {flag}=0.")


def run(device: torch.device) -> Iterator[Finding]:
    cases, target = _cases(device), detect(device)
    self_check.compile_ahead(cases, device, target)
    for family, names in settings.BACKEND_CHOICES.items():
        for backend in (name for name in names if name not in ("auto", "reference")):
            if why := backends.unavailable(family, backend, device, target):
                yield Finding(family, backend, "skipped", why)
                continue
            for case, function in backends.own_checks(family, backend, target, cases):
                yield _check(case, backend, function, device)
    yield _graph_replay(device)
