"""`doctor`, with faults planted in its kernels."""

import json
import os
import subprocess
import sys

from dsv4_kernels.cases import QUICK_CASES
from dsv4_kernels.gpus import AMD_GPUS
from tests.backends.idle import IDLE_FLYDSL
from tests.harness import ROOT
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.toolkit.doctor import op_checks, supervisor


def doctor(*options):
    return subprocess.run(
        [sys.executable, "-m", "tests.toolkit.planted_doctor", *options],
        env=os.environ | {"HF_TOKEN": "hf_secret", "VLLM_API_KEY": "hf_secret"},
        cwd=ROOT,
        text=True,
        capture_output=True,
    )


def test_it_goes_on_after_a_fault_and_names_each_flag_and_no_secret():
    done = doctor()
    assert done.returncode == 1 and "hf_secret" not in done.stdout + done.stderr
    progress, summary = done.stdout.split("Checks: ")
    assert progress.index("failed: rms_norm") < progress.index("passed: route: hash [triton]\n")
    assert "ended with SIGABRT. Avoid it with VLLM_DSV4_ROCM_KV_INSERT=reference" in summary
    assert "failed: mhc_post: ragged [triton]" in summary
    assert "VLLM_DSV4_ROCM_MHC=reference" in summary
    verdict, step = summary.splitlines()[-2:]
    assert verdict.startswith("Verdict: FAILED") and step.startswith("Next: Serve with the flag")


def test_json_stays_whole_and_progress_goes_to_stderr():
    done = doctor("--json")
    report = json.loads(done.stdout)
    assert set(report) == {"device", "versions", "flags", "checks", "ok"} and not report["ok"]
    statuses = {check["check"]: check["status"] for check in report["checks"]}
    assert statuses["rms_norm: query and KV"] == statuses["mhc_post: ragged"] == "failed"
    assert statuses["route: hash"] == "passed" and "passed: route: hash" in done.stderr
    assert "hf_secret" not in done.stdout


def test_a_child_that_dies_before_any_check_is_reported_once():
    (finding,) = supervisor.run(os.abort)
    assert finding[2:] == ("failed", "Not run, as its process ended with SIGABRT.")


def test_flydsl_is_launched_only_when_asked(device, monkeypatch):
    monkeypatch.setitem(BACKENDS, "flydsl", IDLE_FLYDSL)

    def flydsl_findings():
        jobs = op_checks.jobs(device, AMD_GPUS["gfx90a"], QUICK_CASES)
        return [job.run() for job in jobs if job.backend == "flydsl"]

    (unasked,) = flydsl_findings()
    assert unasked[2:] == ("skipped", "it runs only with VLLM_DSV4_ROCM_KV_INSERT=flydsl")
    monkeypatch.setenv("VLLM_DSV4_ROCM_KV_INSERT", "flydsl")
    assert [finding.status for finding in flydsl_findings()] == ["failed"]
