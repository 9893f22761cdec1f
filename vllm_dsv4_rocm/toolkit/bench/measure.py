"""Check one workload against its reference, and time it."""

import functools
from typing import Any

import torch

from dsv4_kernels.cases import Inputs, Rng
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import Ops, triton_ops
from vllm_dsv4_rocm.toolkit.bench import timing
from vllm_dsv4_rocm.toolkit.bench.workloads import Workload

_MAX_CALLS = 16
# A graph holds about this much traffic, so that the replay's own latency does not count.
_GRAPH_BYTES, _GRAPH_FLOP = 500e6, 100e9


def make_calls(workload: Workload, device: torch.device, gpu: Gpu) -> list[Inputs]:
    """Calls over separate memory, so that none finds another's data in a cache."""
    share = max(workload.moved / _GRAPH_BYTES, workload.flop / _GRAPH_FLOP)
    count = max(1, min(_MAX_CALLS, int(1 / share)))
    return [workload.case.make(Rng(device, gpu.fnuz_window, seed)) for seed in range(count)]


def run(workload: Workload, ops: Ops, inputs: Inputs) -> Any:
    result = getattr(ops, workload.case.op)(*inputs.args)
    if workload.then is not None:
        workload.then(ops, inputs, result)
    return result


def time_ours(workload: Workload, calls: list[Inputs], gpu: Gpu) -> float:
    ops = triton_ops(gpu)
    return timing.microseconds([functools.partial(run, workload, ops, inputs) for inputs in calls])
