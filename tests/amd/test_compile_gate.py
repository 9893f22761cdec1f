"""Every launch of Flash and Pro, built for each AMD architecture with no GPU."""

import json
import subprocess
import sys

import pytest

from dsv4_kernels.gpus import AMD_GPUS

MATRIX_KERNELS = {
    "_linear",
    "_up",
    "_down",
    "_route_up",
    "_down_combine",
    "_project_combine",
    "_logits",
    "_candidate_logits",
    "_prefill_logits",
    "_paged",
    "_gathered",
    "_mix",
}


@pytest.mark.cpu
@pytest.mark.full
@pytest.mark.parametrize("architecture", AMD_GPUS)
def test_everything_builds_and_fits(architecture):
    command = ["-m", "vllm_dsv4_rocm", "doctor", "--compile-for", architecture, "--json"]
    done = subprocess.run([sys.executable, *command], text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    gpu, kernels = AMD_GPUS[architecture], json.loads(done.stdout)["kernels"]
    for kernel in kernels:
        name = kernel.pop("name")
        assert {key: type(value) for key, value in kernel.items()} == dict.fromkeys(
            ("vgprs", "spills", "lds_bytes", "matrix_instructions"), int
        )
        assert kernel["lds_bytes"] <= gpu.lds_bytes
        assert not kernel["spills"], name
        kernel["name"] = name.removesuffix("_kernel")
    expected = MATRIX_KERNELS | ({"_fp8_linear"} if gpu.fp8_gemm else set())
    assert {k["name"] for k in kernels if k["matrix_instructions"]} == expected
