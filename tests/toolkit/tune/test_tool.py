"""tools/tune.py keeps its options and the keys of its JSON."""

import json
import runpy
from dataclasses import replace

import pytest
import torch

from dsv4_kernels import gpus
from dsv4_kernels.tiles.linear import LinearTile
from tests.harness import ROOT
from tests.toolkit.tune.made_up import MadeUpLab
from vllm_dsv4_rocm.cli import tune
from vllm_dsv4_rocm.toolkit.bench import timing
from vllm_dsv4_rocm.toolkit.tune import lab
from vllm_dsv4_rocm.toolkit.tune.work import Slot, with_tile
from vllm_dsv4_rocm.toolkit.tune.worker import Failure


class Lab(MadeUpLab):
    def close(self):
        """It has no processes."""

    def microseconds(self, gpu, work):
        if work.name == "linear T=128 256x4096 bf16":
            raise Failure("wrong result")
        return super().microseconds(gpu, work)


@pytest.fixture
def main(monkeypatch):
    gpu, slot = gpus.AMD_GPUS["gfx942"], Slot("linear_bf16_thin", 8)
    best = LinearTile(block_m=16, block_n=16, num_stages=3)
    start = with_tile(gpu, slot, replace(best, num_stages=2))
    monkeypatch.setattr(tune, "hardware", lambda: (torch.device("cpu"), start))
    monkeypatch.setattr(lab, "Processes", lambda *_: Lab(with_tile(gpu, slot, best)))
    monkeypatch.setattr(timing, "ceilings", lambda: timing.Ceilings(1e6, 1e8))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a made-up GPU")
    return runpy.run_path(str(ROOT / "tools/tune.py"))["main"]


def test_it_writes_each_workloads_times_and_fails_if_one_has_none(main, tmp_path, capsys):
    assert main(["linear_bf16_thin", "--json", str(tmp_path / "times.json")]) == 1
    times = json.loads((tmp_path / "times.json").read_text())
    assert list(times) == [f"linear T={tokens} 256x4096 bf16" for tokens in (8, 32, 64, 128)]
    best, *others = times["linear T=8 256x4096 bf16"].items()
    assert best[0] == "16,16,1,3,1,4,3" and best[1] < dict(others)["BLAS"]
    shown = capsys.readouterr().out
    assert "NO WORKING TILE" in shown and "linear_bf16_thin={" in shown


def test_an_unknown_kernel_gets_the_choices(main, capsys):
    with pytest.raises(SystemExit):
        main(["gemm"])
    assert "paged_few_heads" in capsys.readouterr().err
