"""Each layout that `plan` ranks for a load, through `vllm serve` under vLLM's ROCm platform."""

import shlex

import pytest

from tests.amd.test_commands import check_the_plan, checkpoint_of, output_of, real_card, started
from tests.emulated import on
from tests.toolkit.commands import PRO_0813


@pytest.mark.full
@on("gfx942")
def test_vllm_starts_every_ranked_layout():
    load = ("--recipe", "agentic", "--concurrency", "64", "--request-length", "200000")
    with real_card("mi300x"), checkpoint_of(PRO_0813) as folder:
        report, errors = output_of("plan", folder, "--gpu", "mi300x", *load)
        assert report["holds_load"] and len(report["layouts"]) == 7, errors
        for layout in report["layouts"]:
            words = shlex.split(layout["command"])[1:]
            check_the_plan(layout, started(output_of(*words, "--gpu", "mi300x")[0]))
