"""What `bench` does around its clock. Nothing here is timed."""

import dataclasses
import json

import pytest

from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm.cli import bench
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.bench import engine, ops, report, timing, workloads

CEILINGS = timing.Ceilings(bytes_per_us=1e6, flop_per_us=1e8)
MACHINE = {"device": "a test", "vllm-dsv4-rocm": "0"}
STEP = "decode step, batch 1, context 8192"


def test_results_are_written_three_ways_and_only_over_earlier_results(tmp_path):
    results = [report.Result("op", "T=1", 2, 4, 10), report.Result("op", "T=2", 2, note="why")]
    bench._claim(tmp_path)
    text, data, picture = report.write(results, MACHINE, tmp_path)
    assert results[0].cells()[2:] == ["4.0", "10.0", "2.50x", "2.0", "2.0x"]
    assert "- op T=2: why" in text.read_text(encoding="utf-8")
    assert [report.Result(**row) for row in json.loads(data.read_text())["results"]] == results
    assert picture.read_bytes().startswith(b"\x89PNG")
    bench._claim(tmp_path)
    data.write_text("{}")
    with pytest.raises(SetupError, match="holds other files"):
        bench._claim(tmp_path)


def test_a_wrong_op_is_not_timed(device, monkeypatch):
    route = OPS["route"]

    def wrong(gpu, *args):
        weights, ids = route.reference(*args)
        return weights * 2, ids

    monkeypatch.setitem(OPS, "route", dataclasses.replace(route, triton=wrong))
    result = ops.benchmark(workloads.route(3), device, CEILINGS)
    assert result.ours_us is None and result.note.startswith("WRONG RESULT")


def test_an_engine_that_disagrees_with_itself_gets_no_time():
    good, bad = (
        engine.results(engine.Slice(), CEILINGS, {"drift": drift, STEP: 5}, {STEP: 9})[0]
        for drift in (0.1, 0.3)
    )
    assert (good.shape, good.ours_us, good.vllm_us) == (STEP, 5, 9)
    assert bad.ours_us is None and bad.note.startswith("WRONG RESULT")


def test_a_failed_engine_gives_its_error(tmp_path):
    (tmp_path / "config.json").write_text("{")
    assert "Error" in engine._in_child(tmp_path, engine.Slice(), True)["error"]
