"""tools/data_parallel.py over the stand-in for DeepEP."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import rocm_on_cpu
from tests.amd.spread import on_references
from tests.deployment.stand_in import WITH_STAND_IN
from tests.harness import ROOT

pytestmark = pytest.mark.cpu

TOOL = ROOT / "tools/data_parallel.py"
# PyTorch sees no emulated GPU, so the tool would choose the CPU platform.
ON_EMULATOR = (
    "-c",
    "import runpy, sys; from vllm_dsv4_rocm.cli import support; "
    "support.use_best_device = lambda: None; "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')",
)


def passed(environment, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], text=True, capture_output=True, env=environment
    )
    print(done.stdout[-600:])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return [line for line in done.stdout.splitlines() if line.startswith("PASSED: ")]


@pytest.mark.full
def test_the_smoke_test_passes():
    """On its defaults: high throughput at DP2."""
    (line,) = passed(os.environ | WITH_STAND_IN, TOOL)
    assert "over deepep_high_throughput" in line


@pytest.mark.full
def test_steps_are_split_and_experts_move_on_two_emulated_gpus():
    """With the references for kernels, since the emulator is slow over these prompts."""
    environment = rocm_on_cpu.environment("gfx942", os.environ | WITH_STAND_IN | on_references())
    _, split, moved = passed(environment, *ON_EMULATOR, TOOL, "--enable-dbo", "--enable-eplb")
    assert "two halves" in split and "changed ranks" in moved


@pytest.mark.parametrize(
    ("changes", "holds"),
    [
        ({}, [True, True, True]),
        ({"split_steps": 0}, [True, False, True]),
        ({"moved_experts": 0}, [True, True, False]),
        ({"rounds": [[torch.zeros(3)], [torch.ones(3)]]}, [False, True, True]),
        ({"rounds": [[torch.zeros(3)], [torch.full((3,), torch.nan)]]}, [False, True, True]),
    ],
)
def test_it_fails_if_one_rank_did_less_than_was_asked(changes, holds):
    tool = SimpleNamespace(**runpy.run_path(str(TOOL)))
    args = SimpleNamespace(backend="deepep_low_latency", enable_dbo=True, enable_eplb=True)
    sound = tool.Outcome([[torch.zeros(3)]] * 2, split_steps=2, moved_experts=1)
    single = tool.Outcome([[torch.zeros(3)] * 2])
    found = tool.findings(args, [sound, sound._replace(**changes)], single)
    assert [each for each, _ in found] == holds
