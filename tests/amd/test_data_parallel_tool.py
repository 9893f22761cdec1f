"""tools/data_parallel.py over the stand-in for DeepEP."""

import os
import subprocess
import sys

import pytest

from tests.deployment.stand_in import WITH_STAND_IN
from tests.harness import ROOT

pytestmark = [pytest.mark.cpu, pytest.mark.full]


def test_the_smoke_test_passes():
    """On its defaults: high throughput at DP2."""
    done = subprocess.run(
        [sys.executable, ROOT / "tools/data_parallel.py"],
        text=True,
        capture_output=True,
        env=os.environ | WITH_STAND_IN | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    assert "PASSED: over deepep_high_throughput" in done.stdout
