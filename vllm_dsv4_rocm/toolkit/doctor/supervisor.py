"""Run checks in a worker, so that a kernel that takes its process down fails only its own."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vllm_dsv4_rocm.toolkit.worker import Failure, Worker


class Finding(NamedTuple):
    check: str
    backend: str
    status: str
    """passed, failed or skipped."""
    detail: str = ""


class Job(NamedTuple):
    check: str
    backend: str
    run: Callable[[], Finding | None]
    advice: str = ""
    """What to do if it fails."""

    def failed(self, problem: str) -> Finding:
        return Finding(self.check, self.backend, "failed", f"{problem}. {self.advice}".strip())


def job(check: str, backend: str, problem: Callable[[], str | None], avoid: str) -> Job:
    """It fails if `problem` finds one. `avoid` is the setting that does without what it checks."""

    def run() -> Finding:
        found = problem()
        return made.failed(found) if found else Finding(check, backend, "passed")

    made = Job(check, backend, run, f"Avoid it with {avoid}.")
    return made


def skipped(check: str, backend: str, why: str) -> Job:
    return Job(check, backend, lambda: Finding(check, backend, "skipped", why))


_jobs: list[Job] = []
"""In the worker. They hold closures, so the parent names them by number."""


def _prepare(list_jobs: Callable[[], Sequence[Job]]) -> None:
    _jobs.extend(list_jobs())


def _description(number: int) -> Job | None:
    return _jobs[number]._replace(run=type(None)) if number < len(_jobs) else None


def _run(number: int) -> Finding | None:
    import torch

    finding = _jobs[number].run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # So that a fault shows in the job that caused it.
    return finding


def run(list_jobs: Callable[[], Sequence[Job]]) -> Iterator[Finding]:
    """`list_jobs` is pickled, and must give the same jobs in each process."""
    with contextlib.closing(Worker(functools.partial(_prepare, list_jobs))) as worker:
        for number in itertools.count():
            try:
                described = worker.call(None, _description, number)
            except Failure as failure:
                yield Finding("the other checks", "", "failed", f"Not run, as {failure}.")
                return
            if described is None:
                return
            try:
                finding = worker.call(None, _run, number)
            except Failure as failure:
                finding = described.failed(str(failure))
            if finding is not None:
                yield finding
