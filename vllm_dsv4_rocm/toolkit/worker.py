"""A child process for functions that may crash it or hang it, such as an untried kernel."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from unittest import mock

from vllm_dsv4_rocm.errors import ending, one_line
from vllm_dsv4_rocm.runtime.crash_note import gpu_fault

Result = TypeVar("Result")


class Failure(Exception):
    """A call raised, outlasted its time or ended its process. The text says how."""


def _end_with_parent() -> None:
    """Even in a call that hangs. The kernel's own signal would come when a parent's thread ends."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _serve(parent: Connection, prepare: Callable[[], object]) -> None:
    # Ctrl-C reaches the whole process group, and it is the parent that decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Libraries print, and the parent's output may be JSON.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    prepare()
    while True:
        try:
            function, args = parent.recv()
        except (EOFError, ConnectionError):
            return
        result, problem = None, None
        try:
            result = function(*args)
        except Exception as error:  # A kernel can fail to compile or launch in many ways.
            problem = str(error) if isinstance(error, Failure) else one_line(error)
        parent.send((result, problem, problem is not None and gpu_fault() is not None))


class Worker:
    def __init__(
        self, prepare: Callable[[], object], environment: Mapping[str, str] | None = None
    ) -> None:
        """The process starts at once, and first runs `prepare`. So does any that replaces it."""
        self._prepare, self._lock, self._is_closed = prepare, threading.Lock(), False
        self._environment = environment
        self._start()

    def _start(self) -> None:
        # A forked process cannot use the GPU.
        context = multiprocessing.get_context("spawn")
        self._link, theirs = context.Pipe()
        self._process: BaseProcess = context.Process(
            target=_serve, args=(theirs, self._prepare), daemon=True
        )
        if self._environment is None:
            self._process.start()
        else:
            with mock.patch.dict(os.environ, self._environment, clear=True):
                self._process.start()
        theirs.close()

    def _replace(self) -> str:
        """Say how the old process ended."""
        with self._lock:
            self._process.kill()
            self._process.join()
            status = self._process.exitcode
            if not self._is_closed:
                self._start()
        return ending(status)

    def call(self, seconds: float | None, function: Callable[..., Result], *args: Any) -> Result:
        """Raises `Failure` if the function does, outlasts `seconds`, or ends its process."""
        try:
            self._link.send((function, args))
            if not self._link.poll(seconds):
                self._replace()
                raise Failure(f"it had not ended after {seconds:g} s")
            result, problem, has_faulted = self._link.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            raise Failure(f"its process ended with {self._replace()}") from None
        if has_faulted:
            self._replace()
        if problem is not None:
            raise Failure(problem)
        return result

    def close(self) -> None:
        """Another thread's call then fails."""
        self._is_closed = True
        self._replace()
