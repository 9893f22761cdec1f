"""Our times beside those of an earlier run."""

from typing import NamedTuple

from vllm_dsv4_rocm.toolkit.bench.results import Result, Run

# A time must grow by both of these to count. Untuned.
_SLOWER, _SLOWER_US = 1.05, 0.3
# A floor follows the work and the GPU. It is all that format 1 tells of an engine's depth.
_SAME_FLOOR = 1.2


class Change(NamedTuple):
    now: Result
    before_us: float
    is_same_work: bool
    """False for another GPU, depth, draft or limit on the context."""

    @property
    def is_regression(self) -> bool:
        if not self.is_same_work:
            return False
        if self.now.ours_us is None:
            return self.now.has_failed
        return self.now.ours_us > max(self.before_us * _SLOWER, self.before_us + _SLOWER_US)


def _settings(run: Run) -> dict[str, tuple[int, ...]]:
    return {rank.name: (rank.layers, rank.drafted, rank.max_model_len) for rank in run.ranks}


def changes(run: Run, earlier: Run) -> list[Change]:
    """One for each of the run's rows that the earlier run timed."""
    rows = {str(result): result for result in earlier.results}
    ours, theirs = _settings(run), _settings(earlier)
    is_same_gpu = run.machine.get("device") == earlier.machine.get("device")
    found = []
    for now in run.results:
        if (before := rows.get(str(now))) is None or not before.ours_us:
            continue
        low, high = sorted((now.floor_us, before.floor_us))
        is_same_work = is_same_gpu and high <= low * _SAME_FLOOR
        if now.group in ours and now.group in theirs:
            is_same_work &= ours[now.group] == theirs[now.group]
        found.append(Change(now, before.ours_us, is_same_work))
    return found
