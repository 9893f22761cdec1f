"""Run servers that stand or fall together."""

import contextlib
import ctypes
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vllm_dsv4_rocm.errors import SetupError, ending

GRACE_S = 30
"""From SIGTERM to SIGKILL."""
_POLL_S = 0.2
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def end_with_parent(number: signal.Signals) -> None:
    """Have this process get the signal when its parent ends, however it ends."""
    _prctl(_PR_SET_PDEATHSIG, int(number))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Service:
    name: str
    host: str
    port: int
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """Laid over this process's own variables."""
    log: Callable[[str], None] | None = None
    """Takes each line of its output. Without one, they go to stderr after its name."""

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    def as_shell(self) -> str:
        pairs = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*pairs, shlex.join(self.argv)])

    def status(self, path: str, key: str | None) -> int | None:
        """That of a GET, or None while nothing answers. No proxy is ever asked."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connection = http.client.HTTPConnection(self.host, self.port, timeout=5)
        with contextlib.closing(connection):
            try:
                connection.request("GET", path, headers=headers)
                return connection.getresponse().status
            except (OSError, http.client.HTTPException):
                return None


class Stopped(Exception):
    """A signal asked for the end."""


class _Child:
    """A process group."""

    def __init__(self, service: Service) -> None:
        self.name, self.last_line = service.name, ""
        self._log = service.log or (lambda line: sys.stderr.write(f"[{self.name}] {line}\n"))
        self.process = subprocess.Popen(
            service.argv,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **service.env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            # So that even SIGKILL for the supervisor leaves no server holding the GPUs.
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )
        self._relay = threading.Thread(target=self._copy_output, daemon=True)
        self._relay.start()

    def _copy_output(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                self.last_line = line.strip() or self.last_line
                # If our own reader has gone, the child must still be drained, or it would block.
                with contextlib.suppress(OSError):
                    self._log(line.rstrip())

    def kill(self) -> None:
        """Also the workers, which outlive a server that has crashed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._relay.join(timeout=2)


class Supervisor:
    def __init__(self, key: str | None) -> None:
        self._key = key
        self._children: list[_Child] = []
        self._signals = 0

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def check(self) -> None:
        """Raises `Stopped` on a signal, and `SetupError` when a server has ended."""
        if self._signals:
            raise Stopped
        for child in self._children:
            if (status := child.process.poll()) is not None:
                self._children.remove(child)
                child.kill()
                raise SetupError(
                    f"The {child.name} server ended with {ending(status)}, so all are stopped. "
                    f"Its last line was: {child.last_line[:500] or '(none)'}"
                )

    def start(self, services: Sequence[Service], timeout_s: float) -> None:
        """Start them at once, and return when all are healthy."""
        for service in services:
            self._children.append(_Child(service))
        waiting, deadline = list(services), time.monotonic() + timeout_s
        while waiting := [s for s in waiting if s.status("/health", self._key) != 200]:
            self.check()
            if time.monotonic() > deadline:
                raise SetupError(
                    f"The {waiting[0].name} server was not healthy after {timeout_s} seconds, "
                    "so all are stopped. Read its log, or raise --timeout."
                )
            time.sleep(_POLL_S)
        self.check()

    def watch(self) -> None:
        """Until `check` raises."""
        while True:
            self.check()
            time.sleep(_POLL_S)

    def stop(self) -> None:
        """Another signal cuts the grace short."""
        signals, deadline = self._signals, time.monotonic() + GRACE_S
        for child in reversed(self._children):
            child.process.terminate()
        while self._signals == signals and time.monotonic() < deadline:
            if all(child.process.poll() is not None for child in self._children):
                break
            time.sleep(_POLL_S)
        while self._children:
            self._children.pop().kill()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """However the block ends, every server ends with it. A signal ends it without an error."""
        wanted = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        # nohup has set SIGHUP to be ignored, and means it.
        heeded = [number for number in wanted if signal.getsignal(number) != signal.SIG_IGN]
        earlier = {number: signal.signal(number, self._on_signal) for number in heeded}
        try:
            with contextlib.suppress(Stopped):
                yield
        finally:
            self.stop()
            for number, handler in earlier.items():
                signal.signal(number, handler)
