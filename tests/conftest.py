"""Tests use the GPU when there is one, and otherwise the CPU with Triton's interpreter."""

import functools
import json
import os
import signal

import pytest
import torch
from hypothesis import settings

from vllm_dsv4_rocm import cpu

HAS_GPU = torch.cuda.is_available()
# Triton reads these when it is first imported.
os.environ.update(cpu.LOCAL_ENVIRONMENT if HAS_GPU else cpu.ENVIRONMENT | cpu.LOCAL_ENVIRONMENT)

pytest.register_assert_rewrite("tests.agreement")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not HAS_GPU:
        from vllm_dsv4_rocm.compat import triton_interpreter

        triton_interpreter.patch()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cpu") and HAS_GPU:
        pytest.skip("runs on the CPU platform; set CUDA_VISIBLE_DEVICES= to hide the GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda:0" if HAS_GPU else "cpu")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, for the arguments of `tiny.config`."""
    from vllm_dsv4_rocm.checkpoint import tiny

    @functools.cache
    def write(text):
        folder = tmp_path_factory.mktemp("checkpoint")
        tiny.write(folder, json.loads(text))
        return folder

    return lambda *args, **changes: write(json.dumps(tiny.config(*args, **changes)))
