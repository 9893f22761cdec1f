"""`doctor`, with faults planted in its kernels."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from dsv4_kernels.cases import QUICK_CASES
from dsv4_kernels.gpus import AMD_GPUS
from tests.backends.idle import IDLE_FLYDSL
from tests.harness import ROOT
from tests.toolkit.commands import PRO_0813
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.toolkit.doctor import no_gpu, op_checks, ranks, supervisor
from vllm_dsv4_rocm.toolkit.recipes import machine


def doctor(*options):
    return subprocess.run(
        [sys.executable, "-m", "tests.toolkit.planted_doctor", *options],
        env=os.environ | {"HF_TOKEN": "hf_secret", "VLLM_API_KEY": "hf_secret"},
        cwd=ROOT,
        text=True,
        capture_output=True,
    )


@pytest.mark.full
def test_it_goes_on_after_a_fault_and_names_each_flag_and_no_secret():
    done = doctor()
    assert done.returncode == 1 and "hf_secret" not in done.stdout + done.stderr
    progress, summary = done.stdout.split("Checks: ")
    assert progress.index("failed: rms_norm") < progress.index("passed: route: hash [triton]\n")
    assert "ended with SIGABRT. Avoid it with VLLM_DSV4_ROCM_KV_INSERT=reference" in summary
    assert "failed: mhc_post: ragged [triton]" in summary
    assert "VLLM_DSV4_ROCM_MHC=reference" in summary
    verdict, step = summary.splitlines()[-2:]
    assert verdict.startswith("Verdict: FAILED") and step.startswith("Next: Do what each failure")


@pytest.mark.cpu
def test_it_takes_what_serve_takes_and_its_json_stays_whole(checkpoint):
    flags = ["--recipe", "cpu", "-tp", "2", "--load-format", "dummy", "--api-key", "hf_secret"]
    done = doctor("--json", *flags[:4], checkpoint(), *flags[4:])
    report = json.loads(done.stdout)
    assert {"device", "versions", "flags", "checks"} < set(report) and not report["ok"]
    assert report["deployment"] == {"recipe": "cpu", "handover": None, "notices": []}
    assert "--load-format dummy" in report["checkpoint"]["notes"][0] and done.returncode == 1
    statuses = {check["check"]: check["status"] for check in report["checks"]}
    first = ("the deployment", "rank 0", "rank 1", "all-reduce among 2 ranks")
    assert list(statuses.items())[:4] == [(check, "passed") for check in first]
    assert "ended with SIGABRT. Avoid it with VLLM_DSV4_ROCM_KV_INSERT=reference" in done.stdout
    assert statuses["rms_norm: query and KV"] == statuses["mhc_post: ragged"] == "failed"
    assert statuses["route: hash"] == "passed" and "passed: route: hash" in done.stderr
    assert "hf_secret" not in done.stdout + done.stderr


@pytest.fixture
def examine(monkeypatch, capsys):
    """Gives the status and the lines of a run in this process, less the ranks and the ops."""
    for module in (ranks, supervisor):
        monkeypatch.setattr(module, "run", lambda _: ())
    with mock.patch.dict(os.environ):
        yield lambda *words: (cli.main(["doctor", *map(str, words)]), capsys.readouterr().out)


@pytest.mark.cpu
def test_with_no_gpu_it_fails_unless_the_cpu_was_asked_for(examine):
    assert examine()[0] == 0
    assert "VLLM_DSV4_ROCM_CPU=1 hides them" in examine("--recipe", "tp")[1]
    del os.environ["VLLM_DSV4_ROCM_CPU"]
    status, out = examine()
    assert status == 1 and "failed: a GPU: PyTorch sees none. " in out and "--recipe cpu" in out
    assert examine("--recipe", "cpu")[0] == 0


@mock.patch.dict(os.environ, clear=True)
def test_the_cause_of_no_gpu_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert f"no {tmp_path}/kfd. Give a container --device=/dev/kfd" in no_gpu.cause(tmp_path)
    (tmp_path / "kfd").touch()
    assert "dri holds no GPU" in no_gpu.cause(tmp_path)
    (tmp_path / "dri").mkdir()
    (tmp_path / "dri/renderD128").touch()
    assert "rocminfo" in no_gpu.cause(tmp_path)
    os.environ["HIP_VISIBLE_DEVICES"] = "9"
    assert no_gpu.cause(tmp_path).startswith("HIP_VISIBLE_DEVICES='9'")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open any file.
    assert f"--group-add {(tmp_path / 'kfd').stat().st_gid}" in no_gpu.cause(tmp_path)
    monkeypatch.setattr(torch.version, "hip", None)
    assert "not built for ROCm" in no_gpu.cause(tmp_path)


@pytest.mark.cpu
def test_what_serve_refuses_fails(examine, checkpoint):
    status, out = examine(checkpoint(), "--block-size", "1", "--load-format", "dummy")
    assert status == 1 and "failed: the deployment: V4's caches need --block-size 256" in out
    assert "Verdict: FAILED. The deployment did not pass" in out


@pytest.mark.cpu
def test_a_hub_model_need_not_be_downloaded_yet(examine, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    status, out = examine("some-one/tiny", "--hf-config-path", checkpoint(), "--api-key", "k3y")
    assert status == 0 and "not downloaded yet" in out and "k3y" not in out
    assert "Verdict: every check that ran has passed, and this plugin's model class serves" in out
    assert examine("some-one/tiny")[0] == 1


def test_a_model_that_does_not_fit_fails_with_no_word_of_serves_options(hub, monkeypatch, capsys):
    monkeypatch.setattr(machine, "present", lambda: machine.of_cards("mi300x", 2))
    with mock.patch.dict(os.environ):
        status = cli.main(["doctor", PRO_0813, "--recipe", "tp"])
    out = capsys.readouterr().out
    assert status == 1 and "It would fit with" in out and "--force" not in out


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
