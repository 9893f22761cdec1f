"""Two ranks on the CPU, of which the second goes wrong. test_doctor.py has two that are well."""

import functools
import multiprocessing
import os
import signal
from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist

from vllm_dsv4_rocm.toolkit.doctor import ranks


def miscount(tensor, all_reduce):
    all_reduce(tensor)
    tensor[-1] += 1


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*_):
    signal.pause()


def plant(fault, right=dist.all_reduce):
    dist.all_reduce = lambda x: fault(x, right) if dist.get_rank() == 1 else right(x)


def lose_a_bit():
    right = torch.Tensor.copy_
    torch.Tensor.copy_ = lambda self, source: right(self, source)[0].add_(1)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        pytest.param(miscount, "on rank 1, 1 of 32768 sums were wrong.", marks=pytest.mark.full),
        (die, "on rank 1, its process ended with SIGKILL."),
        pytest.param(hang, "rank 1, it had not ended after 5 s.", marks=pytest.mark.full),
    ],
)
def test_a_fault_ends_in_one_row_and_leaves_no_process(fault, problem, monkeypatch):
    before = set(multiprocessing.active_children())
    findings = ranks.run(["cpu", "cpu"], functools.partial(plant, fault))
    assert [next(findings).status for _ in range(2)] == ["passed", "passed"]
    if fault is hang:
        monkeypatch.setattr(ranks, "TIMEOUT_S", 5)
    (summed,) = findings
    assert summed.status == "failed" and problem in summed.detail
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.full
def test_a_card_with_bad_memory_fails_its_own_row():
    card, summed = ranks.run(["cpu"], lose_a_bit)
    assert card.status == "failed" and card.detail.startswith("a copy in its memory came out wrong")
    assert summed.status == "skipped"


def test_a_card_of_another_kind_fails():
    call, usual = Future(), ranks._Card("gfx942 with 304 compute units", "")
    call.set_result(ranks._Card("gfx1036 with 2 compute units", ""))
    found = ranks._card_finding("GPU 8", call, usual)
    assert found.status == "failed" and "it is gfx1036" in found.detail
