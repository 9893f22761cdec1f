"""The speed gate: no call's modelled time rises. `times.json` holds the present ones.

After a change that lowers some, rewrite it with `python -m tests.amd.test_times`.
"""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dsv4_kernels import dims
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.tiles import ANY
from dsv4_kernels.tiles.linear import LinearTile
from tests import emulated
from tests.harness import ROOT, TIMEOUT
from tests.marks import CI_GPU, full_unless

pytestmark = pytest.mark.cpu

STORED = Path(__file__).with_name("times.json")
GPU = torch.device("cuda", 0)
DRAFTED = "drafted, at 128K"


def survey(architecture, *options):
    command = [sys.executable, ROOT / "tools/amd_times.py", architecture, "--json", *options]
    done = subprocess.run(command, text=True, capture_output=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def times_by_step(calls):
    steps = {}
    for call in calls:
        steps.setdefault(call["step"], {})[call["name"]] = round(call["summed"], 1)
    return steps


@pytest.mark.parametrize(
    ("architecture", "steps"),
    [(CI_GPU, DRAFTED), *(pytest.param(name, "", marks=full_unless(False)) for name in AMD_GPUS)],
)
def test_no_call_gets_slower_and_nothing_spills(architecture, steps):
    calls = survey(architecture, "--steps", steps)
    stored = json.loads(STORED.read_text())[architecture]
    stored, found = {name: x for name, x in stored.items() if steps in name}, times_by_step(calls)
    assert {step: x.keys() for step, x in found.items()} == {s: x.keys() for s, x in stored.items()}
    assert not [(s, name) for s in found for name in found[s] if found[s][name] > stored[s][name]]
    assert not [call["name"] for call in calls if any(x["spills"] for x in call["launches"])]


def wo_a_on_gfx942(**fields):
    """Flash's, for eight tokens."""
    from amdcost import survey
    from amdcost.workloads import STEPS, workloads

    gpu = AMD_GPUS["gfx942"]
    tiles = dataclasses.replace(gpu.tiles, linear_wide={ANY: LinearTile(block_m=16, **fields)})
    steps = next(each for each in STEPS if each.name == "Flash EP8")._replace(batches=(8,))
    chosen = [each for each in workloads(gpu, (steps,)) if each.name == "linear: fp8 8192 x 4096"]
    (call,) = survey(dataclasses.replace(gpu, tiles=tiles), chosen)
    return call.launches[0]


@emulated.on("gfx942")
def test_the_model_sees_the_bytes_and_bank_conflicts():
    """Triton leaves a 3-D dot's operands unswizzled, so that 16 rows fall on one bank."""
    launch = wo_a_on_gfx942(block_n=16, warp_split_k=4, num_stages=2)
    assert launch.memory == pytest.approx(8192 * 4096 / 4.1e6, rel=0.03)
    assert launch.lds > 2 * launch.memory


@emulated.on("gfx942")
def test_the_model_sees_a_load_that_is_not_prefetched():
    plain, prefetched = (wo_a_on_gfx942(block_n=64, num_stages=stages) for stages in (1, 3))
    assert plain.latency > 1.3 * prefetched.latency


@emulated.on("gfx942")
def test_the_model_sees_a_few_compute_units_with_double_work():
    """256 and 512 workgroups on 304 compute units: the second do half as much each, twice."""
    split = {"block_n": 64, "num_stages": 2, "programs_per_cu": 2}
    few, many = (wo_a_on_gfx942(split_k=count, **split) for count in (2, 4))
    assert (few.workgroups, many.workgroups) == (256, 512)
    assert many.matrix == pytest.approx(few.matrix)


@pytest.mark.parametrize(("batch", "most"), [(7, 18), (28, 21), (112, 21)])
@emulated.on("gfx942", "gfx950")
def test_launches_a_layer_in_drafted_steps(batch, most):
    from amdcost.workloads import STEPS, workloads
    from dsv4_kernels.registry import OPS
    from vllm_dsv4_rocm.compat import triton_jit

    gpu, steps, count = detect(GPU), STEPS[0]._replace(batches=(batch,)), 0
    for each in workloads(gpu, (steps,)):
        with triton_jit.held_back() as launches:
            OPS[each.launch.op].triton(gpu, *each.launch.args)
        assert launches or each.launch.op != "linear", "it has gone to BLAS"
        count += each.times * len(launches)
    # The spans, the draft's input and the head's mHC belong to no layer.
    assert (count - 4) / steps.engine.spec.num_layers <= most


@pytest.mark.parametrize("name", ["index_logits: decode", "sparse_mla: C128 decode"])
@emulated.on("gfx942")
def test_a_million_tokens_among_255_short_requests_fill_the_gpu(name, monkeypatch):
    """The step takes about as long as one whose requests share those tokens evenly."""
    from amdcost import survey
    from amdcost.workloads import STEPS, Workload, workloads

    gpu, steer = detect(GPU), Workload._steer
    steps = next(x for x in STEPS if x.name == "Pro TP8")._replace(batches=(256,), context=1 << 20)
    chosen = [each for each in workloads(gpu, (steps,)) if each.name == name]

    def microseconds(first, others):
        def with_lengths(self, field, tensor):
            steer(self, field, tensor)
            if field == "spans":
                tensor[:, dims.SPAN_END], tensor[0, dims.SPAN_END] = others, first
                tensor[:, dims.SPAN_FIRST] = tensor[:, dims.SPAN_END] - 128

        monkeypatch.setattr(Workload, "_steer", with_lengths)
        return next(survey(gpu, chosen)).launches[0].summed

    assert microseconds(1 << 20, 8192) < 2 * microseconds(12288, 12288)


if __name__ == "__main__":
    times = {architecture: times_by_step(survey(architecture)) for architecture in AMD_GPUS}
    STORED.write_text(json.dumps(times, indent=1) + "\n")
