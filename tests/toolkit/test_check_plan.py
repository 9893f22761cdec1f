"""tools/check_plan.py: its judgement, a rehearsal on an emulated GPU, and the real check."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.harness import ROOT, TIMEOUT

TOOL = ROOT / "tools/check_plan.py"
# The emulator tells only vLLM that there is a GPU, and PyTorch must not believe it for long.
REHEARSAL = f"""
import runpy
from unittest import mock
import torch
from vllm_dsv4_rocm.toolkit.recipes import machine, session

with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1):
    machine.present = mock.Mock(return_value=machine.present())
    assert not session._platform_variables()
runpy.run_path({str(TOOL)!r}, run_name="__main__")
"""


def run(*words):
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.mark.parametrize(
    ("planned", "is_judged", "status"),
    [(105, True, 0), (95, True, 0), (106, True, 1), (94, True, 1), (200, False, 0)],
)
def test_it_fails_beyond_five_percent(planned, is_judged, status, capsys):
    tool = runpy.run_path(str(TOOL))
    assert tool["report"]("a GPU", [tool["Figure"]("Weights", planned, 100, is_judged)]) == status
    assert ("failed" in capsys.readouterr().out) == bool(status)


@pytest.mark.full
@pytest.mark.cpu
def test_it_reads_a_real_engine_and_fails_where_no_memory_is_counted(tmp_path):
    (script := tmp_path / "rehearsal.py").write_text(REHEARSAL)
    flags = "--shapes tiny --draft mtp --max-model-len 1024 --max-num-batched-tokens 16"
    flags += " --max-num-seqs 2 --gpu-memory-utilization 0.125 -cc.cudagraph_capture_sizes=[2]"
    done = run(ROOT / "tools/emulate.py", "gfx942", script, *flags.split())
    assert re.search(r"Weights and draft +\S+ +0.000 +failed", done.stdout), done.stderr[-8000:]
    assert re.search(r"vLLM may use +0.250 +0.250", done.stdout) and done.returncode == 1


@pytest.mark.full
@pytest.mark.gpu
def test_the_plan_is_within_five_percent_of_real_engines():
    done = run(TOOL)
    assert done.returncode == 0, done.stdout + done.stderr[-8000:]
