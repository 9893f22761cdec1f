"""Run a test's body on an emulated AMD GPU, with the stand-in for AITER installed.

vLLM settles its platform and AITER's presence as it is imported. So each GPU gets one process,
which serves all of its tests.
"""

import functools
import importlib
import inspect
import os
import sys
import traceback

import pytest

import rocm_on_cpu
from tests.emulator.child import ONE_THREAD
from tests.harness import ROOT, TIMEOUT
from vllm_dsv4_rocm.toolkit.worker import Worker

WITH_AITER = {
    "PYTHONPATH": os.pathsep.join(
        str(ROOT / folder) for folder in ("tests/stand_ins/aiter_site", ".", "kernels", "emulator")
    ),
    "VLLM_ROCM_USE_AITER": "1",
}


def _follow_python_path():
    """A spawned process gets its parent's path, which lacks the stand-in and the platform."""
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)


def new_gpu(architecture, **variables):
    inherited = os.environ | WITH_AITER | ONE_THREAD | {"HF_HUB_OFFLINE": "1"} | variables
    return Worker(_follow_python_path, rocm_on_cpu.environment(architecture, inherited))


_gpu = functools.cache(new_gpu)


def on(*architectures):
    """Decorates a test. Of pytest's fixtures, the body may ask for `monkeypatch` only."""

    def decorate(body):
        def test(architecture, **parameters):
            job = (body.__module__, body.__name__, parameters)
            if failure := _gpu(architecture).call(TIMEOUT, _failure, *job):
                pytest.fail(failure, pytrace=False)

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
