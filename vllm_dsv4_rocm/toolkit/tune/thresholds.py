"""Move each threshold to where the steps that it changes are fastest.

A threshold changes which calls a step makes, so the skeleton lists the steps anew for each value.
This comes before the search for tiles, which would favour the calls that it has tuned.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from dsv4_kernels.gpus import Gpu
from dsv4_kernels.tiles import Thresholds
from vllm_dsv4_rocm.compat.triton_jit import described
from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.tune.search import Pool
from vllm_dsv4_rocm.toolkit.tune.work import Work, trace
from vllm_dsv4_rocm.toolkit.worker import Failure

MIN_GAIN = 0.03
"""Of the calls that change, each of which is timed only once."""

ListWorks = Callable[[Gpu], Sequence[Work]]
_Calls = dict[Hashable, Work]


class _Trial(NamedTuple):
    name: str
    gpu: Gpu
    """With the one threshold moved."""
    dropped: list[Work]
    added: list[Work]
    compiled: list[Future[None]]


def _with(gpu: Gpu, name: str, value: int) -> Gpu:
    moved = replace(gpu.tiles.thresholds, **{name: value})
    return replace(gpu, tiles=replace(gpu.tiles, thresholds=moved))


def _neighbours(name: str, value: int) -> list[int]:
    # No step is rounded to FP8 that the manual says is not. The timer cannot see the host's wait.
    least = Thresholds.max_tokens_in_bf16 if name == "max_tokens_in_bf16" else 1
    return [other for other in (value // 2, 2 * value) if other >= least]


def _calls(gpu: Gpu, list_works: ListWorks) -> _Calls:
    def identity(work: Work) -> Hashable:
        launch = work.launch
        return work.batch, work.count, described(launch.args), trace(gpu, launch).launches

    return {identity(work): work for work in list_works(gpu)}


def _trials(gpu: Gpu, list_works: ListWorks, pool: Pool) -> Iterator[_Trial | None]:
    """None for a value that changes no step."""
    before = _calls(gpu, list_works)
    for name, value in vars(gpu.tiles.thresholds).items():
        for moved in (_with(gpu, name, other) for other in _neighbours(name, value)):
            after = _calls(moved, list_works)
            dropped = [work for key, work in before.items() if key not in after]
            added = [work for key, work in after.items() if key not in before]
            jobs = [pool.compile(gpu, [work.launch]) for work in dropped]
            jobs += [pool.compile(moved, [work.launch]) for work in added]
            yield _Trial(name, moved, dropped, added, jobs) if jobs else None


def _by_step(pool: Pool, gpu: Gpu, works: Sequence[Work]) -> dict[int, float]:
    microseconds: dict[int, float] = defaultdict(float)
    for work in works:
        microseconds[work.batch] += work.count * pool.microseconds(gpu, work)
    return microseconds


def _gain(pool: Pool, gpu: Gpu, trial: _Trial) -> float:
    """Each size of step counts alike, and none may get slower."""
    for job in trial.compiled:
        job.result()
    before, after = _by_step(pool, gpu, trial.dropped), _by_step(pool, trial.gpu, trial.added)
    gains = [1 - after[size] / before[size] if before[size] else -1 for size in before | after]
    return statistics.mean(gains) if min(gains) >= 0 else -math.inf


def choose(gpu: Gpu, list_works: ListWorks, pool: Pool, is_over: Callable[[], bool]) -> Gpu:
    """With each threshold halved, doubled or kept. A later run may move it further."""
    trials = []
    for trial in _trials(gpu, list_works, pool):
        trials += [trial] if trial else []
        if is_over():
            break
    chosen, gains = gpu, defaultdict[str, float](lambda: MIN_GAIN)
    for trial in trials:
        value = getattr(trial.gpu.tiles.thresholds, trial.name)
        if is_over():
            for job in trial.compiled:
                job.cancel()
            continue
        try:
            gain = _gain(pool, gpu, trial)
        except Failure as failure:
            display.note(f"  rejected for {trial.name}: {failure}. It was {value}.")
            continue
        if gain >= gains[trial.name]:
            display.note(f"  {trial.name} = {value} saves {gain:.0%} of the calls that it changes.")
            chosen, gains[trial.name] = _with(chosen, trial.name, value), gain
    return chosen
