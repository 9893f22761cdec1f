"""One op's result: checked, then timed beside vLLM's kernel on the same inputs."""

import torch
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

from dsv4_kernels.cases import check
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.toolkit.bench import measure, peer_choice, timing
from vllm_dsv4_rocm.toolkit.bench.results import Result
from vllm_dsv4_rocm.toolkit.bench.workloads import Workload


def _fill_in(result: Result, workload: Workload, device: torch.device) -> None:
    gpu, case = tuning.in_use(detect(device)), workload.case
    if wrong := check(case, OPS[case.op].on(gpu), device, gpu.fnuz_window):
        result.note = f"WRONG RESULT, not timed. {wrong[0]}"
        return
    calls = measure.make_calls(workload, device, gpu)
    result.ours_us = measure.time_ours(workload, calls, gpu)
    if (peer := peer_choice.on_this_gpu().get(workload.group)) is None:
        return
    if not is_workspace_manager_initialized():
        init_workspace_manager(device)
    try:
        if prepared := [call for inputs in calls if (call := peer.prepare(*inputs.args))]:
            result.vllm_us = timing.microseconds(prepared)
            result.peer, result.stands_in_for = peer.name, peer.stands_in_for
    except Exception as error:  # Its ROCm path raises on several GPUs.
        result.note = f"{peer.name} failed with {one_line(error)}"


def benchmark(workload: Workload, device: torch.device, ceilings: timing.Ceilings) -> Result:
    result = Result(
        workload.group, workload.case.name, ceilings.roofline(workload.moved, workload.flop)
    )
    try:
        _fill_in(result, workload, device)
    except torch.OutOfMemoryError:
        result.note = "skipped for lack of GPU memory"
    torch.cuda.empty_cache()
    return result
