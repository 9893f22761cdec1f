"""Improve the tables one slot at a time, most often where a step spends most of its time.

A step's cost is the sum of its calls, and every size of step counts alike. Candidates compile
while others are timed, so each is judged against whatever is best by the time it is ready.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.toolkit.tune import candidates
from vllm_dsv4_rocm.toolkit.tune.work import Candidate, Slot, Trace, Work, tile_in, trace, with_tile
from vllm_dsv4_rocm.toolkit.worker import Failure

MIN_GAIN = 0.01
"""A candidate must save this much, and again when both tiles are timed anew."""
_HOPELESS = 0.15
"""Once a candidate is this far behind, its other calls are not timed."""
_MAX_PENDING = 3
"""For one slot. More would be changes to a tile that has lost by the time they are compiled."""


class Pool(Protocol):
    """Each method raises `Failure`, or its future does."""

    jobs: int

    def compile(self, gpu: Gpu, launches: Sequence[Launch]) -> futures.Future[None]: ...

    def microseconds(self, gpu: Gpu, work: Work) -> float:
        """Only of a result that is right."""

    def check(self, gpu: Gpu, launch: Launch) -> None:
        """As the self-check would."""


class Rejection(NamedTuple):
    where: str
    tile: str
    problem: str

    def __str__(self) -> str:
        return f"rejected for {self.where}: {self.problem}. It was {self.tile}."


class _Trial(NamedTuple):
    slot: Slot
    tile: Candidate
    step: str | None
    """The name of the small change that made it, if one did."""
    base: Candidate
    launches: set[Hashable]
    compiled: futures.Future[None]


@dataclass
class _Effort:
    spent: float = 0
    tried: set[Candidate] = field(default_factory=set)
    is_exhausted: bool = False
    challenger: Candidate = None
    """While no tile at all is best, the tile that came closest. Small changes may yet repay."""
    challengers_gain: float = -_HOPELESS


class Search:
    def __init__(self, gpu: Gpu, works: Sequence[Work], pool: Pool) -> None:
        self.start = self.gpu = gpu
        self.before: dict[Work, float] = {}
        self.after: dict[Work, float] = {}
        """Microseconds for one call, or infinity if no tile has worked."""
        self.rejections: list[Rejection] = []
        self.winners: dict[Slot, None] = {}
        """The slots that have changed, in order."""
        self.num_trials = 0
        self._pool = pool
        self._traces = {work: trace(gpu, work.launch) for work in works}
        self.works = [work for work in works if self._traces[work].slots]
        """Those that have tiles."""
        self._times: dict[tuple[Work, Hashable], float] = {}
        self._efforts: dict[Slot, _Effort] = defaultdict(_Effort)
        self._pending: list[_Trial] = []
        self._wins, self._tries = Counter[str | None](), Counter[str | None]()
        self._take_stock()

    def _take_stock(self) -> None:
        """Weigh each call by its step, and each slot by the calls that read it."""
        steps: dict[int, float] = defaultdict(float)
        for work, time in self.after.items():
            steps[work.batch] += work.count * time if math.isfinite(time) else 0
        self.weights = {work: work.count / (steps[work.batch] or 1) for work in self.after}
        self._readers: dict[Slot, list[Work]] = defaultdict(list)
        for work in self.works:
            for slot in sorted(self._traces[work].slots):
                self._readers[slot].append(work)
        self._shares = {
            slot: sum(map(self._share, works))
            for slot, works in self._readers.items()
            if all(work in self.after for work in works)
        }

    def _share(self, work: Work) -> float:
        return min(1, self.weights[work] * self.after[work])

    def _priority(self, slot: Slot, waiting: int = 0) -> float:
        """By the root, since the gains from one slot fall off as it is tried."""
        return math.sqrt(self._shares.get(slot, 0)) / (1 + self._efforts[slot].spent + waiting)

    def _reject(self, where: object, tile: object, problem: object) -> None:
        self.rejections.append(Rejection(str(where), str(tile), str(problem)))

    def _time(self, gpu: Gpu, work: Work, traced: Trace, anew: bool = False) -> float:
        key = work, traced.launches
        if anew or key not in self._times:
            self._times[key] = math.inf  # It stays so if the pool fails.
            self._times[key] = self._pool.microseconds(gpu, work)
        return self._times[key]

    def _time_in_use(self, work: Work, anew: bool = False) -> None:
        try:
            self.after[work] = self._time(self.gpu, work, self._traces[work], anew)
        except Failure as failure:
            self.after[work] = math.inf
            self._reject(work.name, "the tile in use", failure)

    def _base(self, slot: Slot) -> Candidate:
        """The tile to which small changes are made."""
        return tile_in(self.gpu, slot) or self._efforts[slot].challenger

    def _offers(self, slot: Slot) -> Iterator[tuple[str | None, Candidate]]:
        """Each with its step. The steps that have paid elsewhere come first."""
        near = candidates.borrowed(self.gpu, slot, self.winners)
        for tile in (*candidates.starts(self.gpu, slot), *near):
            yield None, tile
        if any(trial.slot == slot and trial.step is None for trial in self._pending):
            return  # One of those may yet replace the tile that a step would change.
        if (base := self._base(slot)) is not None:
            steps = candidates.steps(self.gpu, base)
            for name in sorted(steps, key=lambda x: -(self._wins[x] + 1) / (self._tries[x] + 3)):
                yield name, steps[name]

    def _changes(self, slot: Slot, gpu: Gpu) -> dict[Work, Trace]:
        """The calls that would launch something else with `gpu`, the costliest first."""
        works = sorted(self._readers[slot], key=self._share, reverse=True)
        try:
            traces = {work: trace(gpu, work.launch) for work in works}
        except Exception as error:  # A launcher can refuse a tile in many ways.
            self._reject(slot, tile_in(gpu, slot), one_line(error))
            return {}
        return {w: new for w, new in traces.items() if new.launches != self._traces[w].launches}

    def _submit(self, slot: Slot, tile: Candidate, step: str | None) -> bool:
        """False for a tile that the table forbids, or that would change nothing."""
        try:
            gpu = with_tile(self.gpu, slot, tile)
        except ValueError:
            return False
        if changes := self._changes(slot, gpu):
            compiled = self._pool.compile(gpu, [work.launch for work in changes])
            launches = {traced.launches for traced in changes.values()}
            self._pending.append(_Trial(slot, tile, step, self._base(slot), launches, compiled))
        return bool(changes)

    def _propose(self) -> bool:
        """Have one more candidate compiled."""
        waiting = Counter(trial.slot for trial in self._pending)
        busy = {(x.slot.table, x.tile) for x in self._pending if not x.compiled.done()}
        for slot in sorted(self._shares, key=lambda slot: -self._priority(slot, waiting[slot])):
            effort = self._efforts[slot]
            if effort.is_exhausted or waiting[slot] >= _MAX_PENDING:
                continue
            for step, tile in self._offers(slot):
                if tile in effort.tried:
                    continue
                if (slot.table, tile) in busy:
                    break  # A neighbour is compiling it, after which it costs little.
                effort.tried.add(tile)
                if self._submit(slot, tile, step):
                    return True
            else:
                effort.is_exhausted = True
        return False

    def _gain(self, trial: _Trial, gpu: Gpu, changes: dict[Work, Trace], anew: bool) -> float:
        """The part of these calls' time that the candidate saves."""
        total = sum(self.weights[work] * self.after[work] for work in changes)
        saved = 0.0
        for work, traced in changes.items():
            if anew and math.isfinite(self.after[work]):
                self._time_in_use(work, anew)
            time = self._time(gpu, work, traced, anew)
            if not math.isfinite(time):
                return -math.inf
            saved += self.weights[work] * (self.after[work] - time)
            if saved < -_HOPELESS * total:
                return -math.inf
        return saved / total if math.isfinite(total) else 1

    def _judge(self, trial: _Trial) -> bool:
        """Whether the tables have changed."""
        slot, tile, step, base, launches, compiled = trial
        effort = self._efforts[slot]
        effort.is_exhausted = False
        if slot not in self._shares or (step and base != self._base(slot)):
            # The GPU's time is scarcer than the compilers'. The tile may be offered again.
            effort.tried.remove(tile)
            return False
        gpu = with_tile(self.gpu, slot, tile)
        if not (changes := self._changes(slot, gpu)):
            return False
        if not {traced.launches for traced in changes.values()} <= launches:
            # Another slot of the same call has changed meanwhile.
            self._submit(slot, tile, step)
            return False
        self.num_trials += 1
        effort.spent += 1
        self._tries[step] += 1
        try:
            compiled.result()
            if (gain := self._gain(trial, gpu, changes, anew=False)) >= MIN_GAIN:
                gain = self._gain(trial, gpu, changes, anew=True)
        except Failure as failure:
            self._reject(slot, tile, failure)
            return False
        in_use = tile_in(self.gpu, slot)
        if gain < MIN_GAIN:
            if in_use is None and gain >= effort.challengers_gain + MIN_GAIN:
                effort.challenger, effort.challengers_gain = tile, gain
            return False
        if tile is None and gain < _HOPELESS:
            effort.challenger, effort.challengers_gain = in_use, -gain
        self._wins[step] += 1
        effort.spent /= 2
        self.winners[slot] = None
        self.adopt(gpu, self._readers[slot])
        return True

    def adopt(self, gpu: Gpu, works: Sequence[Work]) -> None:
        """Make these tiles the best so far. They differ from the last only for `works`."""
        self.gpu = gpu
        for work in works:
            self._traces[work] = trace(gpu, work.launch)
            self._time_in_use(work)
        for effort in self._efforts.values():
            effort.is_exhausted = False
        self._take_stock()

    def _time_start(self, work: Work, compiled: futures.Future[None]) -> None:
        try:
            compiled.result()
        except Failure as failure:
            self._times[work, self._traces[work].launches] = math.inf
            self._reject(work.name, "the tile in use", failure)
        self._time_in_use(work)
        self.before[work] = self.after[work]
        self._take_stock()

    def run(self, is_over: Callable[[], bool]) -> Iterator[bool]:
        """Yields often, and says whether the tables have changed. It ends if all has been tried."""
        untimed = deque((work, self._pool.compile(self.gpu, [work.launch])) for work in self.works)
        while not is_over():
            jobs = [job for _, job in untimed] + [trial.compiled for trial in self._pending]
            compiling = [job for job in jobs if not job.done()]
            # A few more than there are compilers, so that none waits for a timing to end.
            for _ in range(self._pool.jobs + 2 - len(compiling)):
                if not self._propose():
                    break
            ready = [trial for trial in self._pending if trial.compiled.done()]
            if untimed and untimed[0][1].done():
                self._time_start(*untimed.popleft())
                yield False
            elif ready:
                trial = max(ready, key=lambda trial: self._priority(trial.slot))
                self._pending.remove(trial)
                yield self._judge(trial)
            elif untimed or self._pending:
                futures.wait(compiling, 0.2, futures.FIRST_COMPLETED)
                yield False
            else:
                return
        for job in [job for _, job in untimed] + [trial.compiled for trial in self._pending]:
            job.cancel()
