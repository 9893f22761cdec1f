"""Run a test's body on an emulated AMD GPU, with the stand-in for AITER installed.

vLLM settles its platform and AITER's presence as it is imported. So each GPU gets one process,
which serves all of its tests.
"""

import atexit
import functools
import importlib
import inspect
import os
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import connection
from pathlib import Path

import pytest

from tests.harness import ROOT, TIMEOUT, stop

WITH_AITER = {
    "PYTHONPATH": os.pathsep.join(
        str(ROOT / folder) for folder in ("tests/stand_ins/aiter_site", ".", "kernels", "emulator")
    ),
    "VLLM_ROCM_USE_AITER": "1",
}


class _Gpu:
    def __init__(self, architecture):
        self._scratch = tempfile.TemporaryDirectory()
        address, self._log = (Path(self._scratch.name, name) for name in ("socket", "log"))
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, ROOT / "tools/emulate.py", architecture, __file__, address],
                env=os.environ | WITH_AITER | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        atexit.register(stop, self._process)
        deadline = time.monotonic() + TIMEOUT
        while not address.with_suffix(".ready").exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._fail("did not start")
            time.sleep(0.1)
        self._link = connection.Client(str(address))

    def _fail(self, how):
        stop(self._process)
        pytest.fail(f"{self._log.read_text()[-8000:]}\nThe emulated GPU {how}.", pytrace=False)

    def run(self, *job):
        try:
            self._link.send(job)
            if not self._link.poll(TIMEOUT):
                self._fail("took too long")
            failure = self._link.recv()
        except (EOFError, ConnectionError):
            self._fail("ended")
        if failure:
            pytest.fail(failure, pytrace=False)


_gpu = functools.cache(_Gpu)


def on(*architectures):
    """Decorates a test. Of pytest's fixtures, the body may ask for `monkeypatch` only."""

    def decorate(body):
        def test(architecture, **parameters):
            _gpu(architecture).run(body.__module__, body.__name__, parameters)

        names = [name for name in inspect.signature(body).parameters if name != "monkeypatch"]
        test.__signature__ = inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                for name in ("architecture", *names)
            ]
        )
        test.__name__, test.__doc__, test.body = body.__name__, body.__doc__, body
        groups = [
            pytest.param(name, marks=[pytest.mark.cpu, pytest.mark.xdist_group(f"aiter-{name}")])
            for name in architectures
        ]
        return pytest.mark.parametrize("architecture", groups)(test)

    return decorate


def _failure(module, name, parameters):
    from aiter import _gpu as stand_in

    stand_in.CALLS.clear()
    try:
        body = getattr(importlib.import_module(module), name).body
        with pytest.MonkeyPatch.context() as patch:
            if "monkeypatch" in inspect.signature(body).parameters:
                parameters["monkeypatch"] = patch
            body(**parameters)
    except (Exception, stand_in.Abort, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def _serve(address):
    with connection.Listener(str(address)) as listener:
        address.with_suffix(".ready").touch()
        link = listener.accept()
    while True:
        try:
            job = link.recv()
        except EOFError:
            return
        link.send(_failure(*job))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
