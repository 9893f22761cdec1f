"""The speed gate: no hot loop's modelled ceiling drops. `ceilings.json` holds the present ones.

After a change that raises some, rewrite it with `python -m tests.amd.test_hot_loops`.
"""

import dataclasses
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dsv4_kernels import dims
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.tiles import ANY
from dsv4_kernels.tiles.linear import LinearTile
from tests import emulated
from tests.harness import ROOT, TIMEOUT
from tests.marks import CI_GPU, full_unless

pytestmark = pytest.mark.cpu

STORED = Path(__file__).with_name("ceilings.json")
LONG_STREAM_MEGABYTES = 4
FEW_HEADS, MANY_HEADS, MOST_HEADS = (
    f"{rank}, batch 64: sparse_mla: C4 decode" for rank in ("Pro TP8", "Flash EP8", "Pro EP8")
)
SHORT_GEMMS = {
    "gfx942": {
        "Pro TP8, batch 1: normed_linears: (fp8 8192) x 1536",
        "Pro TP8, batch 8: normed_linears: (fp8 8192) x 1536",
        "Flash EP8, batch 1: experts: fp4, down",
        "Flash EP8, batch 64: linear: fp8 8192 x 1024",
    },
    "gfx950": {
        "Flash EP8, batch 1: experts: fp4, down",
        "Flash EP8, batch 8: linears: (fp8 1536) x 4096",
        "Flash EP8, batch 8: linear: fp8 4096 x 2048",
    },
}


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
def test_only_the_known_loops_are_short_of_the_bandwidth(architecture):
    def is_short(loop):
        idles = loop["workgroups"] < loop["compute_units"]
        return (
            loop["ceiling"] < 0.9
            or loop["load_bytes"] < 16
            or (idles and loop["megabytes"] >= LONG_STREAM_MEGABYTES)
        )

    loops, short = loops_of(architecture), set(names_where(architecture, is_short))
    attention = {name for name in short if re.search(": (sparse_mla|index_logits)", name)}
    assert short - attention == SHORT_GEMMS[architecture]
    assert not attention & {FEW_HEADS, "Flash EP8 at 128K, batch 8: index_logits: decode"}
    assert loops[MANY_HEADS]["ceiling"] >= 0.9 and loops[MOST_HEADS]["ceiling"] >= 0.55
    assert not names_where(architecture, lambda loop: loop["exposed_waits"])


@on("gfx942")
def test_the_model_counts_a_window_that_is_fetched_before_the_first_dot(architecture):
    # Two workgroups of 64 heads share each block of 64 keys.
    assert loops_of(architecture)[MOST_HEADS]["bytes"] == 64 * dims.KV_ROW_BYTES // 2


def thin_linear_on_gfx942(tile):
    """Flash's `wo_a`."""
    from amdcost import survey
    from amdcost.workloads import STEPS, workloads

    gpu = AMD_GPUS["gfx942"]
    tiles = dataclasses.replace(gpu.tiles, linear_wide={ANY: tile})
    listed = workloads(gpu, (STEPS[1]._replace(batches=(8,)),))
    chosen = [each for each in listed if each.name.endswith("linear: fp8 8192 x 4096")]
    (loop,) = survey(dataclasses.replace(gpu, tiles=tiles), chosen)
    return loop


@emulated.on("gfx942")
def test_the_model_sees_bank_conflicts():
    """Triton leaves a 3-D dot's operands unswizzled, so that 16 rows fall on one bank."""
    tile = LinearTile(block_m=16, block_n=16, warp_split_k=4, num_stages=2)
    loop = thin_linear_on_gfx942(tile)
    # 16 x 512 bytes of weights, at 5.3 TB/s over 304 compute units of 2.1 GHz.
    assert (loop.bytes, loop.memory) == (8192, 987)
    assert loop.limit == "lds" and loop.ceiling < 0.4


@emulated.on("gfx942")
def test_the_model_sees_a_load_that_is_not_prefetched():
    tile = LinearTile(block_m=16, block_n=64, num_stages=1)
    assert thin_linear_on_gfx942(tile).exposed_waits


if __name__ == "__main__":
    ceilings = {
        architecture: {name: loop["ceiling"] for name, loop in loops_of(architecture).items()}
        for architecture in AMD_GPUS
    }
    STORED.write_text(json.dumps(ceilings, indent=1) + "\n")
