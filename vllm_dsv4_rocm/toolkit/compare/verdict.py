"""What a comparison comes to. It is the same rule whichever server wins."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vllm_dsv4_rocm.toolkit.bench.results import MAX_DIFFERENCE
from vllm_dsv4_rocm.toolkit.compare.results import Point, Run, Server

TIE = 1.05
"""On an H100, engines of the same code differ by up to 5%, and servers of a slice by 7%."""
_DEEPEST_MEASURED = 12
"""Of the slices on which `MAX_DIFFERENCE` has held, on an H100."""
_STANDARD_ERRORS = 4


class Row(NamedTuple):
    measure: str
    concurrency: int
    ours: float | None
    stock: float | None
    is_time: bool = False

    @property
    def gain(self) -> float | None:
        """Over 1 where ours is better."""
        if not (self.ours and self.stock):
            return None
        return self.stock / self.ours if self.is_time else self.ours / self.stock

    @property
    def outcome(self) -> str:
        if self.gain is None:
            return ""
        return "ahead" if self.gain > TIE else "behind" if self.gain < 1 / TIE else "level"


def rows(run: Run) -> Iterator[Row]:
    """Those for which a server has a figure."""
    measures = {
        "ttft_ms": "Time to first token, ms",
        "user_rate": "Tokens/s a user",
        "gpu_rate": "Tokens/s a GPU",
    }
    for name, title in measures.items():
        ours, stock = ({p.concurrency: getattr(p, name) for p in s.points} for s in run.servers)
        for users in sorted(ours | stock):
            yield Row(title, users, ours.get(users), stock.get(users), name == "ttft_ms")
    if run.ours.cold_ms:
        yield Row("A cold prompt, ms", 1, run.ours.cold_ms, run.stock.cold_ms, is_time=True)


def allowed_difference(layers: int) -> float:
    """Each layer's rounding is taken to add independently."""
    return MAX_DIFFERENCE * math.sqrt(max(1, layers / _DEEPEST_MEASURED))


def has_missed(point: Point) -> bool:
    return not point.hit_rate or point.hit_rate < point.least_hit_rate


def _has_strayed(point: Point, run: Run) -> bool:
    """A draft's accepted tokens deviate by at most half of their range."""
    if run.acceptance_length is None or point.acceptance_length is None:
        return run.acceptance_length != point.acceptance_length
    allowed = _STANDARD_ERRORS * run.drafted / 2 / math.sqrt(point.drafts)
    return abs(point.acceptance_length - run.acceptance_length) > allowed


def _faults(server: Server, run: Run) -> Iterator[str]:
    if server.error:
        yield f"{server.title}: {server.error.rstrip('.')}"
    # With more users, a cache that overflows is a result, and shows in the times.
    if server.points and has_missed(server.points[0]):
        yield f"{server.title}: the prefix cache missed even at the lowest concurrency"
    if any(_has_strayed(point, run) for point in server.points):
        yield f"{server.title}: the acceptance length is not the one that was set"


def _disagrees(run: Run) -> bool:
    found, allowed = run.difference, allowed_difference(run.layers)
    return found is not None and not (found.prompt <= allowed and found.reply <= allowed)


def problems(run: Run) -> list[str]:
    """What makes the figures unfit to compare. Being slower does not."""
    found = [fault for server in run.servers for fault in _faults(server, run)]
    if _disagrees(run):
        allowed = allowed_difference(run.layers)
        found.append(f"The servers' log-probabilities differ by more than {allowed:.2f}")
    return found


def _count(run: Run, outcome: str) -> int:
    return sum(row.outcome == outcome for row in rows(run))


def finding(run: Run) -> str:
    if failed := problems(run):
        return f"FAILED. {'. '.join(failed)}."
    if not run.is_finished:
        return "none, as the run is unfinished."
    if run.is_on_cpu:
        return "the rehearsal passed. It ran this plugin twice on a CPU, and says nothing of speed."
    ahead, level, behind = (_count(run, each) for each in ("ahead", "level", "behind"))
    if ahead and behind:
        outcome = "mixed"
    else:
        outcome = (
            "this plugin is faster" if ahead else "stock vLLM is faster" if behind else "level"
        )
    where = " on this slice" * run.is_slice
    return f"{outcome}{where}. Our rows: {ahead} ahead, {level} level, {behind} behind."


def is_good(run: Run) -> bool:
    has_lost = _count(run, "behind") and not run.is_on_cpu
    return run.is_finished and not problems(run) and not has_lost


def next_step(run: Run) -> str:
    if run.ours.error:
        return "Read ours.log, and run `dsv4-rocm plan` and `dsv4-rocm doctor`."
    if run.stock.error:
        return "Read stock.log. --stock-flags changes that server's settings."
    if _disagrees(run):
        return "Adopt neither on this evidence. Try --layers 8, and `dsv4-rocm needle` on each."
    if problems(run):
        return "Read the logs, and lower --context or --concurrency if the cache is too small."
    if not run.is_finished:
        return "Run it again, perhaps with fewer values of --concurrency."
    if run.is_on_cpu or run.is_slice:
        return "Compare the whole model on your GPUs."
    if _count(run, "behind"):
        return "Keep stock vLLM if those rows are your load, or run `dsv4-rocm tune` and repeat."
    if not _count(run, "ahead"):
        return "Either serves this load. `dsv4-rocm tune` may change that."
    return "Serve with `dsv4-rocm serve MODEL --recipe agentic`, and accept it with `needle`."
