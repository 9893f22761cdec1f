"""Check one workload against its reference, and time it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsv4_kernels.cases import Call, Draw
from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm.bench import timing
from vllm_dsv4_rocm.bench.workloads import Workload

_MOST_CALLS = 16
# A graph holds about this much traffic, so that the replay's own latency does not count.
_GRAPH_BYTES, _GRAPH_FLOP = 500e6, 100e9


def make_calls(workload: Workload, device: torch.device, target: Target) -> list[Call]:
    """Calls over separate memory, so that none finds another's data in a cache."""
    share = max(workload.moved / _GRAPH_BYTES, workload.flop / _GRAPH_FLOP)
    count = max(1, min(_MOST_CALLS, int(1 / share)))
    return [workload.case.make(Draw(device, target.fnuz_window, seed)) for seed in range(count)]


def run(workload: Workload, ops: dict[str, Callable[..., Any]], call: Call) -> Any:
    result = ops[workload.case.op](*call.args)
    if workload.then is not None:
        workload.then(ops, call, result)
    return result


def kernels(target: Target) -> dict[str, Callable[..., Any]]:
    return {name: op.on(target) for name, op in OPS.items()}


def time_ours(workload: Workload, calls: list[Call], target: Target) -> float:
    ops = kernels(target)
    return timing.microseconds([functools.partial(run, workload, ops, call) for call in calls])
