"""The speed gate: no hot loop's modelled ceiling drops. `ceilings.json` holds the present ones.

After a change that raises some, rewrite it with `python -m tests.amd.test_hot_loops`.
"""

import dataclasses
import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from amdcost import survey
from amdcost.workloads import workloads
from dsv4_kernels import dims
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.tiles import ANY
from dsv4_kernels.tiles.linear import LinearTile
from tests.emulator.child import in_child
from tests.harness import ROOT, TIMEOUT
from tests.marks import CI_GPU, full_unless

pytestmark = pytest.mark.cpu

STORED = Path(__file__).with_name("ceilings.json")
LONG_STREAM_MEGABYTES = 4


def on(*architectures):
    """One worker takes all of an architecture, so that it surveys it once."""
    groups = [
        pytest.param(name, marks=[pytest.mark.xdist_group(name), *full_unless(name == CI_GPU)])
        for name in architectures
    ]
    return pytest.mark.parametrize("architecture", groups)


@functools.cache
def loops_of(architecture):
    command = [sys.executable, ROOT / "tools/hot_loops.py", architecture, "--json"]
    done = subprocess.run(command, text=True, capture_output=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr[-4000:]
    return {loop["name"]: loop for loop in json.loads(done.stdout)["loops"]}


def names_where(architecture, holds):
    return [name for name, loop in loops_of(architecture).items() if holds(loop)]


@on(*AMD_GPUS)
def test_no_ceiling_drops_and_nothing_spills(architecture):
    stored = json.loads(STORED.read_text())[architecture]
    assert loops_of(architecture).keys() == stored.keys()
    assert not names_where(architecture, lambda loop: loop["ceiling"] < stored[loop["name"]])
    assert not names_where(architecture, lambda loop: loop["spills"])


@on("gfx942", "gfx950")
def test_only_attention_with_many_heads_is_short_of_the_bandwidth(architecture):
    def is_short(loop):
        idles = loop["workgroups"] < loop["compute_units"]
        return (
            loop["ceiling"] < 0.9
            or loop["load_bytes"] < 16
            or (idles and loop["megabytes"] >= LONG_STREAM_MEGABYTES)
        )

    many_heads, most_heads = names_where(architecture, is_short)
    assert "64 heads" in many_heads and "128 heads" in most_heads
    assert loops_of(architecture)[many_heads]["ceiling"] >= 0.9
    assert loops_of(architecture)[most_heads]["ceiling"] >= 0.55
    assert not names_where(architecture, lambda loop: loop["exposed_waits"])


@on("gfx942")
def test_the_model_counts_a_window_that_is_fetched_before_the_first_product(architecture):
    (name,) = names_where(architecture, lambda loop: "128 heads" in loop["name"])
    # Two workgroups of 64 heads share each block of 64 keys.
    assert loops_of(architecture)[name]["bytes"] == 64 * dims.KV_ROW_BYTES // 2


def thin_linear_on_gfx942(tile):
    gpu = AMD_GPUS["gfx942"]
    tiles = dataclasses.replace(gpu.tiles, linear_wide={ANY: tile})
    chosen = [load for load in workloads() if "thin: wo_a, Flash EP8, batch 8" in load.name]
    (loop,) = survey(dataclasses.replace(gpu, tiles=tiles), chosen)
    return loop


def test_the_model_sees_bank_conflicts():
    """Triton leaves a 3-D dot's operands unswizzled, so that 16 rows fall on one bank."""
    tile = LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2)
    loop = in_child(thin_linear_on_gfx942, tile)
    # 16 x 512 bytes of weights, at 5.3 TB/s over 304 compute units of 2.1 GHz.
    assert (loop.bytes, loop.memory) == (8192, 987)
    assert loop.limit == "lds" and loop.ceiling < 0.4


def test_the_model_sees_a_load_that_is_not_prefetched():
    tile = LinearTile(block_m=16, block_n=64, num_stages=1)
    assert in_child(thin_linear_on_gfx942, tile).exposed_waits


if __name__ == "__main__":
    ceilings = {
        architecture: {name: loop["ceiling"] for name, loop in loops_of(architecture).items()}
        for architecture in AMD_GPUS
    }
    STORED.write_text(json.dumps(ceilings, indent=1) + "\n")
