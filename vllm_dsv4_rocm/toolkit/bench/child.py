"""One engine's process. It starts, warms up and is timed.

python -m vllm_dsv4_rocm.toolkit.bench.child JOB_FOLDER
"""

import contextlib
import dataclasses
import json
import os
import pickle
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_dsv4_rocm.compat import vllm_peer
from vllm_dsv4_rocm.errors import SetupError, one_line
from vllm_dsv4_rocm.toolkit.bench.deployments import DEPLOYMENTS
from vllm_dsv4_rocm.toolkit.bench.jobs import Figures, Job
from vllm_dsv4_rocm.toolkit.bench.plans import REPEATS, Plan, Requests

if TYPE_CHECKING:
    from vllm_dsv4_rocm.toolkit.bench.driver import Driver

_TIMELINE_STEPS = 4


def _warm_up(driver: "Driver", plan: Plan) -> None:
    """Meet each size of step once, on few tokens, for whatever compiles at its first use."""
    for number, length in plan.prefills:
        driver.prefill_us(Requests(number, min(length, 4 * plan.chunk)))
    for number, length in plan.decodes:
        driver.prefill_us(Requests(number, min(length, plan.chunk // number)))
        if number * length <= 8 * plan.chunk:
            with driver.decoding(Requests(number, length)):
                driver.step(1)


def _time(driver: "Driver", job: Job, figures: Figures) -> None:
    from vllm_dsv4_rocm.toolkit.bench.tracing import Kernel, can_record, recording

    plan, timeline = job.plan, dict[str, list[Kernel]]()
    has_one_context_a_batch = len(dict(plan.decodes)) == len(plan.decodes)

    def profile(requests: Requests) -> None:
        figures.launches[requests] = driver.launches_in_graph()
        job.save(figures)
        if job.timeline is not None:
            name = str(requests.number) if has_one_context_a_batch else "{} x {}".format(*requests)
            with recording(timeline.setdefault(name, [])):
                driver.step(_TIMELINE_STEPS)
            job.timeline.write_text(json.dumps(timeline))

    for requests in plan.prefills:
        repeats = REPEATS if requests.length <= 4 * plan.chunk else 1
        times = [driver.prefill_us(requests) for _ in range(repeats)]
        figures.prefill_us[requests] = statistics.median(times)
        job.save(figures)
    for turn in plan.turns:
        next_turn_us = driver.conversation(turn)
        figures.turn_us[turn] = statistics.median(next_turn_us() for _ in range(REPEATS))
        job.save(figures)
    # The profiler slows whatever follows it, so it starts after the last time is taken.
    *earlier, last = plan.decodes
    for requests in plan.decodes:
        with driver.decoding(requests):
            figures.step_us[requests], figures.layers_us[requests] = driver.decode_us()
            job.save(figures)
            if requests == last and can_record():
                profile(requests)
    if not can_record():
        figures.note = "this PyTorch cannot trace the GPU, so no launches were counted"
        job.save(figures)
        return
    for requests in earlier if job.timeline else earlier[:1]:
        with driver.decoding(requests):
            profile(requests)
    if job.timeline is not None:
        with recording(timeline.setdefault("prefill", [])):
            driver.prefill_us(Requests(1, min(plan.chunk, plan.max_model_len - 1)))
        for turn in plan.turns:
            next_turn_us = driver.conversation(turn)
            with recording(timeline.setdefault("turn {} + {}".format(*turn), [])):
                next_turn_us()
        job.timeline.write_text(json.dumps(timeline))


def as_one_rank(plan: Plan, is_ours: bool) -> contextlib.AbstractContextManager[None]:
    """A model that is built in the block has the kernels of a rank of the plan's deployment."""
    from vllm.platforms import current_platform

    if is_ours or not current_platform.is_cuda() or plan.config["model_type"] != "deepseek_v41":
        return contextlib.nullcontext()
    return vllm_peer.v41_linears_as_among(DEPLOYMENTS[plan.name].tensor_parallel)


def _run(job: Job, figures: Figures) -> None:
    from vllm_dsv4_rocm.toolkit.bench.driver import Driver

    began = time.perf_counter()
    with as_one_rank(job.plan, job.is_ours):
        driver = Driver(job.plan, job.is_ours, job.folder)
    figures.start_up_s, figures.model_class = time.perf_counter() - began, driver.model_class()
    if figures.model_class.startswith("vLLM") == job.is_ours:
        raise SetupError(f"The engine built {figures.model_class}. Is the plugin installed?")
    figures.log_probabilities, figures.drift = driver.log_probabilities()
    job.save(figures)
    _warm_up(driver, job.plan)
    _time(driver, job, figures)


def main(folder: Path) -> int:
    job, figures = pickle.loads((folder / Job.FILE).read_bytes()), Figures()
    try:
        _run(job, figures)
    except Exception as error:
        traceback.print_exc()
        job.save(dataclasses.replace(figures, error=one_line(error)))
        return 1
    return 0


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # An orderly exit takes seconds, for which the next engine would wait.
