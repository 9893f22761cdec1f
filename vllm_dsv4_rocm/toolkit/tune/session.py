"""One run of the tuner: search, check as a server would, compare with AITER, and save all along."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.dims import next_power_of_2
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import num_tokens
from dsv4_kernels.tiles import ANY
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.tune import comparison, report
from vllm_dsv4_rocm.toolkit.tune.pool import Processes
from vllm_dsv4_rocm.toolkit.tune.search import Pool, Rejection, Search
from vllm_dsv4_rocm.toolkit.tune.work import Slot, Work, tile_in, trace, with_tile
from vllm_dsv4_rocm.toolkit.worker import Failure

_PROGRESS_SECONDS = 10


def _problem(pool: Pool, gpu: Gpu, launch: Launch, compiled: Future[None]) -> str | None:
    try:
        compiled.result()
        pool.check(gpu, launch)
    except Failure as failure:
        return str(failure)
    return None


def verify(
    search: Search, pool: Pool, shipped: Gpu, list_launches: Callable[[Gpu], Sequence[Launch]]
) -> None:
    """Run a server's self-check, and take back the tiles that any failed launch has read.

    A tile also serves sizes and calls that were not timed, for which it may get other binaries.
    This run's tiles are suspected first, and then those of a run that was stopped before its check.
    """
    passed = set()
    while True:
        gpu, checks = search.gpu, []
        for launch in list_launches(gpu):
            slots, launches = trace(gpu, launch)
            key = launches, launch.binaries
            tuned = {slot for slot in slots if tile_in(gpu, slot) != tile_in(shipped, slot)}
            if tuned and key not in passed:
                suspects = tuned & search.winners.keys() or tuned
                checks.append((launch, key, suspects, pool.compile(gpu, [launch])))
        guilty: dict[Slot, str] = {}
        for launch, key, suspects, compiled in checks:
            if problem := _problem(pool, gpu, launch, compiled):
                guilty |= dict.fromkeys(suspects, problem)
            else:
                passed.add(key)
        if not guilty:
            return
        for slot, problem in guilty.items():
            search.rejections.append(Rejection(str(slot), str(tile_in(gpu, slot)), problem))
            earlier = search.start if slot in search.winners else shipped
            gpu = with_tile(gpu, slot, tile_in(earlier, slot))
            search.winners.pop(slot, None)
        search.adopt(gpu, list(search.before))


def _judge_together(timings: Sequence[comparison.Timings], search: Search) -> report.Result:
    """Each size of step counts alike, as in the search."""
    weights = {work.batch: weight / work.count for work, weight in search.weights.items()}
    ours, theirs = (
        sum(weights[each.work.batch] * each.work.count * getattr(each, side) for each in timings)
        for side in ("triton_us", "aiter_us")
    )
    if not math.isfinite(ours):
        return report.Result("aiter", "Triton failed")
    detail = f"AITER takes {theirs / ours:.2f} times as long"
    return report.Result("aiter" if theirs < ours else "triton", detail)


def judge(timings: Sequence[comparison.Timings], search: Search) -> report.Result:
    """A winner for each power of two that was timed, which serves down to the one before."""
    by_bound = defaultdict(list)
    for each in timings:
        by_bound[next_power_of_2(num_tokens(each.work.launch.args))].append(each)
    winners = [(n, str(_judge_together(by_bound[n], search).faster)) for n in sorted(by_bound)]
    table = {n: name for (n, name), (_, later) in itertools.pairwise(winners) if name != later}
    if not table or timings[0].work.family in tuning.WHOLE_FAMILIES:
        return _judge_together(timings, search)
    details = (f"{name} at {n}" for n, name in winners)
    return report.Result(table | {ANY: winners[-1][1]}, ", ".join(details))


class Session:
    def __init__(
        self,
        shipped: Gpu,
        start: tuning.Tuning,
        works: Sequence[Work],
        pool: Pool,
        path: Path,
        about: Mapping[str, Any],
    ) -> None:
        self.search = Search(replace(shipped, tiles=start.tiles), works, pool)
        self.comparisons: dict[str, report.Result] = {}
        self._shipped, self._earlier, self._works = shipped, start.faster, works
        self._pool, self._path, self._about = pool, path, about
        self._num_reported = 0

    def save(self) -> None:
        faster = {
            **self._earlier,
            **{family: each.faster for family, each in self.comparisons.items()},
        }
        about = {**self._about, **report.about(self.search, self.comparisons)}
        try:
            tuning.save(
                self._path, self._shipped, tuning.Tuning(self.search.gpu.tiles, faster), about
            )
        except OSError as error:
            raise SetupError(f"Cannot write {self._path}: {error.strerror}.") from None

    def _report_rejections(self) -> None:
        for rejection in self.search.rejections[self._num_reported :]:
            display.note(f"  {rejection}")
        self._num_reported = len(self.search.rejections)

    def _progress(self, seconds_left: float) -> str:
        search, left = self.search, "{}:{:02} left".format(*divmod(int(max(0, seconds_left)), 60))
        if len(search.before) < len(search.works):
            return f"{left}: timed {len(search.before)} of {len(search.works)} calls as they are"
        return (
            f"{left}: {search.num_trials} candidates, {len(search.winners)} tiles replaced, "
            f"{report.gain(search):.1%} of a step saved"
        )

    def improve(self, deadline: float, clock: Callable[[], float] = time.monotonic) -> None:
        """Until the `deadline`, but not before every call has been timed with the tile in use."""
        search, next_line = self.search, clock()

        def is_over() -> bool:
            return clock() > deadline and len(search.before) == len(search.works)

        for has_changed in search.run(is_over):
            if has_changed:
                self.save()
            self._report_rejections()
            if clock() >= next_line:
                display.note(self._progress(deadline - clock()))
                next_line = clock() + _PROGRESS_SECONDS

    def verify(self, list_launches: Callable[[Gpu], Sequence[Launch]]) -> None:
        with display.progress("Running the self-check on the new tiles."):
            verify(self.search, self._pool, self._shipped, list_launches)
        self._report_rejections()
        self.save()

    def compare_backends(self, pool: Processes, engine: UnstartedEngine) -> None:
        gpu = self.search.gpu
        for family in gpu.aiter_families:
            if why := AITER.unavailable(family, gpu):
                display.note(f"No comparison with AITER for {family}: {why}.")
                continue
            try:
                with display.progress(f"Timing AITER for {family}. It may first build modules."):
                    timings = pool.on_gpu(
                        comparison.SECONDS, comparison.run, gpu, engine, family, self._works
                    )
            except Failure as failure:
                # That says nothing of its speed, and start-up checks AITER for itself.
                display.warn(f"No comparison with AITER for {family}: {failure}.")
                continue
            if timings:
                self.comparisons[family] = judge(timings, self.search)
                self.save()

    def broken(self) -> list[str]:
        """The calls for which no tile worked."""
        return [work.name for work, time in self.search.after.items() if not math.isfinite(time)]
