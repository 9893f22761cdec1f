"""A library that takes the process down in the self-check."""

import ctypes
import multiprocessing
import os
import resource
import signal
from types import SimpleNamespace

import pytest
import torch

from tests.runtime.test_self_check import build, library
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.layers.aiter import selection as layer_swaps
from vllm_dsv4_rocm.runtime import crash_note
from vllm_dsv4_rocm.runtime.state import Choice

CRASHES = {
    -signal.SIGABRT: lambda *_: os.abort(),
    -signal.SIGSEGV: lambda *_: ctypes.string_at(0),
    3: lambda *_: ctypes.CDLL(None)._exit(3),
}


def in_a_child(action):
    """Its exit code, and all that it and its own children wrote to stderr."""
    reading, writing = os.pipe()

    def run():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGABRT, signal.SIGSEGV):  # pytest would print its own traceback.
            signal.signal(number, signal.SIG_DFL)
        os.dup2(writing, 2)
        torch.set_num_threads(1)
        action()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    os.close(writing)
    with open(reading) as stderr:  # noqa: PTH123
        said = stderr.read()
    child.join()
    return child.exitcode, said


@pytest.mark.cpu
@pytest.mark.parametrize("status", CRASHES, ids=["abort", "segmentation fault", "exit"])
def test_a_crash_names_the_library_and_the_flag(status, device, monkeypatch):
    monkeypatch.setitem(BACKENDS, "library", library(CRASHES[status]))
    assert in_a_child(lambda: build(device, self_check="0")) == (
        status,
        "vllm-dsv4-rocm: a process died while it was checking library's mhc kernels. "
        "Avoid it with VLLM_DSV4_ROCM_MHC=triton.\n",
    )


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("moe", "status", "part", "flag"),
    [
        ("aiter", -signal.SIGABRT, "AITER's experts", "MOE"),
        ("triton", -signal.SIGSEGV, "AITER's MXFP4 indexer", "INDEXER"),
    ],
)
def test_so_does_one_in_a_trial_layer(moe, status, part, flag, monkeypatch):
    monkeypatch.setattr(layer_swaps, "problem", CRASHES[status])
    config = SimpleNamespace(attention_config=SimpleNamespace(indexer_kv_dtype="mxfp4"))
    runtime = SimpleNamespace(choices={"moe": Choice(moe, "")}, flags=settings.load({}))
    ended, said = in_a_child(
        lambda: layer_swaps.choose_layer_swaps(config, SimpleNamespace(layers=()), str, runtime)
    )
    assert ended == status and f"{part}. Avoid it with VLLM_DSV4_ROCM_{flag}=triton." in said


@pytest.mark.cpu
def test_a_crash_after_the_check_is_not_blamed_on_it():
    def action():
        with crash_note.checking("one", ""):
            pass
        with pytest.raises(KeyError), crash_note.checking("another", ""):
            raise KeyError
        os.abort()

    assert in_a_child(action) == (-signal.SIGABRT, "")


def test_a_fault_that_raises_is_not_blamed_on_the_next_backend(device, monkeypatch):
    def fail():
        raise RuntimeError("HIP error: an illegal memory access was encountered")

    def fault(*_):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", fail)
        fail()

    monkeypatch.setitem(BACKENDS, "library", library(fault))
    with pytest.raises(SetupError, match=r"faulted .* library's mhc .*illegal.*_MHC=triton\.$"):
        build(device, self_check="0")
