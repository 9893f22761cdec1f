"""The whole command with real compilers and a real clock."""

import json
import os
import subprocess
import sys

import pytest

from dsv4_kernels.device import detect
from tests.harness import TIMEOUT
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.runtime import tuning


@pytest.mark.gpu
def test_a_short_run_times_every_call_and_writes_a_file_that_reads_back(device, tmp_path):
    words = "tune flash -tp 8 --minutes 1.5 --batch 1 64 --max-model-len 16384"
    done = subprocess.run(
        [sys.executable, "-m", "vllm_dsv4_rocm", *words.split()],
        env=os.environ | {settings.variable("tuning"): str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    path = tuning.path_for(tmp_path, detect(device))
    tuning.read(path, detect(device))
    times = json.loads(path.read_text())["about"]["microseconds"]
    assert "sparse_mla: C4 decode, batch of 64" in times
    assert all(each["before"] and each["after"] for each in times.values())
