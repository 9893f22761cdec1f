"""What `doctor` makes of a deployment on a node of emulated GPUs, up to the checks themselves."""

import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from dsv4_kernels.device import detect
from tests.emulated import on
from vllm_dsv4_rocm.checkpoint import released, tiny

CARDS = {"gfx942": "mi300x", "gfx950": "mi355x"}
FLASH, PRO = (released.config(name, draft="dspark") for name in ("flash", "pro"))


def examine(monkeypatch, config, *words, **variables):
    """The report, the devices of the ranks, and the arguments of the list of op checks."""
    import vllm  # noqa: F401  Otherwise the commands, which see no real GPU, would choose the CPU.

    from vllm_dsv4_rocm import cli
    from vllm_dsv4_rocm.toolkit.doctor import ranks, supervisor
    from vllm_dsv4_rocm.toolkit.recipes import machine

    devices, listings, out = [], [], io.StringIO()
    others = {name: value for name, value in os.environ.items() if "AITER" not in name}
    # An emulated GPU is alone, and has 2 GiB.
    node = machine.of_cards(CARDS[detect(torch.device("cuda:0")).name])
    monkeypatch.setattr(machine, "present", lambda: node)
    monkeypatch.setattr(ranks, "run", lambda given: devices.extend(given) or ())
    monkeypatch.setattr(supervisor, "run", lambda listing: listings.extend(listing.args) or ())
    with (
        mock.patch.dict(os.environ, others | variables, clear=True),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(out),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        cli.main(["doctor", folder, "--json", "--load-format", "dummy", *words])
    return json.loads(out.getvalue()), devices, listings


@on("gfx942")
def test_it_checks_the_gpus_and_the_draft_of_the_deployment(monkeypatch):
    words = ["--recipe", "agentic", "-tp", "4", "--device-ids", "4,5,6,7"]
    report, devices, (device, deployment) = examine(monkeypatch, FLASH, *words)
    assert report["ok"] and report["deployment"]["handover"] is None, report
    assert devices == ["cuda:4", "cuda:5", "cuda:6", "cuda:7"] and device == "cuda:4"
    skipped = [check["check"] for check in report["checks"] if check["status"] == "skipped"]
    assert skipped == ["GPU 0", "GPU 1", "GPU 2", "GPU 3"]
    assert deployment.flags.value("spec_method") == "dspark"
    assert report["flags"]["VLLM_ROCM_USE_AITER"] == "1"


@pytest.mark.full
@on("gfx942")
def test_what_does_not_fit_fails_before_any_check(monkeypatch):
    report, devices, listing = examine(monkeypatch, PRO, "-tp", "2", VLLM_ROCM_USE_AITER="0")
    (check,) = report["checks"]
    assert check["status"] == "failed" and "GiB" in check["detail"] and not devices + listing
    assert report["flags"]["VLLM_ROCM_USE_AITER"] == "0"


@pytest.mark.full
@on("gfx950")
def test_a_hand_over_is_named_and_leaves_our_kernels_out(monkeypatch):
    report, devices, listing = examine(monkeypatch, PRO, "--recipe", "mi355x-agentx")
    assert report["ok"] and "monokernel" in report["deployment"]["handover"], report
    assert len(devices) == 8 and not listing and "INT4" in report["checks"][0]["detail"]


@pytest.mark.full
@on("gfx950")
def test_the_jobs_follow_a_draft_and_expert_parallelism(monkeypatch):
    from vllm_dsv4_rocm import settings
    from vllm_dsv4_rocm.runtime.state import on_triton
    from vllm_dsv4_rocm.toolkit.doctor import deployment

    words = ["--recipe", "agentic", "-tp", "1", "-dp", "2", "--enable-expert-parallel"]
    report, devices, listing = examine(monkeypatch, tiny.config(draft="dspark"), *words)
    assert devices == ["cuda:0", "cuda:1"], report
    engine = deployment.engine_for(listing[1])
    assert engine.config.speculative_config.method == "dspark"
    runtime = on_triton(settings.load(), torch.device("cpu"), detect(torch.device("cuda:0")))
    assert engine.launches(runtime)
    # The recipe keeps the index keys in FP8.
    assert [job.run()[:3] for job in deployment.layer_jobs(engine, runtime)] == [
        ("moe: experts in a trial layer", "aiter", "passed")
    ]
