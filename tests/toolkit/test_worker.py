"""A worker outlives whatever a candidate does to its process."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from vllm_dsv4_rocm.toolkit.worker import Failure, Worker


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(int)) as made:
        yield made


@pytest.mark.parametrize(
    ("call", "problem", "is_replaced"),
    [
        ((60, int, "x"), "ValueError: invalid literal", False),
        ((60, signal.raise_signal, signal.SIGTERM), "its process ended with SIGTERM", True),
        ((60, os._exit, 3), "its process ended with status 3", True),
        ((0.1, signal.pause), "it had not ended after 0.1 s", True),
    ],
)
def test_a_failure_is_named_and_the_next_call_works(call, problem, is_replaced, worker):
    before = worker.call(60, os.getpid)
    with pytest.raises(Failure, match=problem):
        worker.call(*call)
    assert (worker.call(60, os.getpid) != before) == is_replaced


def test_ctrl_c_is_left_to_the_parent(worker):
    assert worker.call(60, signal.raise_signal, signal.SIGINT) is None


def test_a_hung_worker_ends_when_its_parent_is_killed():
    hang = "import os, signal, time; os.kill(os.getppid(), signal.SIGKILL); time.sleep(90)"
    script = f"from {Worker.__module__} import Worker; Worker(int).call(None, exec, {hang!r})"
    # The pipe stays open for as long as the worker lives.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert done.returncode == -signal.SIGKILL
