"""Run checks in a child process, and go on in a new one when a kernel takes it down."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from vllm_dsv4_rocm.errors import ending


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


class _Started(NamedTuple):
    number: int
    if_it_dies: Finding


_DONE = "done"


def _work(list_jobs: Callable[[], Sequence[Job]], first: int, parent: Connection) -> None:
    # Libraries print, and the parent's output may be JSON.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    jobs = list_jobs()
    import torch

    for number, job in enumerate(jobs[first:], first):
        parent.send(_Started(number, job.failed("The process ended with {how}")))
        finding = job.run()
        if torch.cuda.is_initialized():
            # After a fault every later call would fail too, so the process ends in this job.
            torch.cuda.synchronize()
        parent.send(finding)
    parent.send(_DONE)


def _messages(child: Connection) -> Iterator[object]:
    while True:
        try:
            yield child.recv()
        except EOFError:
            return


def run(list_jobs: Callable[[], Sequence[Job]]) -> Iterator[Finding]:
    """`list_jobs` is pickled, and must give the same jobs in each process."""
    # A forked process cannot use the GPU.
    context, first = multiprocessing.get_context("spawn"), 0
    while True:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(list_jobs, first, writer), daemon=True)
        process.start()
        writer.close()
        last: object = None
        for last in _messages(reader):
            if isinstance(last, Finding):
                yield last
        process.join()
        if last == _DONE:
            return
        how = ending(process.exitcode)
        if not isinstance(last, _Started):
            yield Finding("the other checks", "", "failed", f"The process ended with {how}.")
            return
        yield last.if_it_dies._replace(detail=last.if_it_dies.detail.format(how=how))
        first = last.number + 1
