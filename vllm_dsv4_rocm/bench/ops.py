"""One op's result: checked, then timed beside vLLM's kernel on the same inputs."""

import torch
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

from dsv4_kernels.cases import check
from dsv4_kernels.device import detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.bench import measure, timing
from vllm_dsv4_rocm.bench.peers import PEERS
from vllm_dsv4_rocm.bench.report import Result
from vllm_dsv4_rocm.bench.workloads import Workload
from vllm_dsv4_rocm.errors import one_line


def _fill_in(result: Result, workload: Workload, device: torch.device) -> None:
    target, case = detect(device), workload.case
    if wrong := check(case, OPS[case.op].on(target), device, target.fnuz_window):
        result.note = f"WRONG RESULT, not timed. {wrong[0]}"
        return
    calls = measure.make_calls(workload, device, target)
    result.ours_us = measure.time_ours(workload, calls, target)
    if workload.group not in PEERS:
        return
    if not is_workspace_manager_initialized():
        init_workspace_manager(device)
    try:
        with compat.rocm_kernels_on_cuda():
            peers = [peer for call in calls if (peer := PEERS[workload.group](*call.args))]
            result.vllm_us = timing.microseconds(peers) if peers else None
    except Exception as error:  # Its ROCm path raises on several GPUs.
        result.note = f"vLLM's kernel failed with {one_line(error)}"


def benchmark(workload: Workload, device: torch.device, ceilings: timing.Ceilings) -> Result:
    result = Result(
        workload.group, workload.case.name, ceilings.floor(workload.moved, workload.flop)
    )
    try:
        _fill_in(result, workload, device)
    except torch.OutOfMemoryError:
        result.note = "skipped for lack of GPU memory"
    torch.cuda.empty_cache()
    return result
