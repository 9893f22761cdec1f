"""A tile or table that would give wrong results is refused where it is made.

Each kind of weight reads its own table.
"""

import dataclasses

import pytest
import torch

from dsv4_kernels import gpus
from dsv4_kernels.cases import Rng, moe
from dsv4_kernels.ops.experts.plan import make_plan
from dsv4_kernels.ops.linear import tile_for
from dsv4_kernels.tiles import ANY, GFX942, Tile
from dsv4_kernels.tiles.attention import DecodeTile, LogitsTile
from dsv4_kernels.tiles.experts import ExpertTile
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.tiles.mhc import MhcTile
from dsv4_kernels.weights import Weight


def with_table(**tables):
    return dataclasses.replace(gpus.AMD_GPUS["gfx942"], tiles=dataclasses.replace(GFX942, **tables))


GREEDY = DecodeTile(block_h=64, block_n=32, programs_per_cu=2, num_stages=1)
BREACHES = {
    "block_n must be a power of two": lambda: LinearTile(block_m=16, block_n=48, num_stages=2),
    "two of wo_a's groups": lambda: LinearTile(block_m=16, block_n=256, num_stages=2),
    "at least 64": lambda: ExpertTile(block_m=16, block_n=64, block_k=32, num_stages=2),
    "slices must divide": lambda: ExpertTile(
        block_m=8, block_n=64, block_k=64, slices=16, num_stages=2
    ),
    "a tail is shorter": lambda: dataclasses.replace(GFX942.experts[ANY], tail=GFX942.experts[ANY]),
    "divide every hidden size": lambda: MhcTile(block_m=16, block_k=256, num_stages=1),
    "decode_logits: block_m must be 1": lambda: with_table(
        decode_logits={ANY: LogitsTile(block_m=2, block_n=64, num_stages=2)}
    ),
    "top_k: bounds must be rising powers": lambda: with_table(top_k={48: Tile(), ANY: Tile()}),
    "and then ANY": lambda: with_table(top_k={64: Tile()}),
    "outgrow the reserved scratch": lambda: with_table(paged_many_heads={ANY: GREEDY}),
}


@pytest.mark.parametrize("rule", BREACHES)
def test_a_breach_names_its_rule(rule):
    with pytest.raises(ValueError, match=rule):
        BREACHES[rule]()


@pytest.mark.parametrize(("name", "like"), [("gfx908", "gfx90a"), ("gfx1030", "gfx1100")])
def test_an_unlisted_gpu_needs_no_special_hardware(name, like):
    gpu = gpus.find(name)
    assert (gpu.name, gpu.tiles) == (name, gpus.AMD_GPUS[like].tiles)
    assert not (gpu.fp8_dot or gpu.fp8_casts or gpu.fp4_dot or gpu.aiter_families)


@pytest.mark.parametrize(
    ("n", "table"), [(1792, "linear_narrow"), (5120, "linear_wide"), (12288, "linear_widest")]
)
@pytest.mark.parametrize(("scale_block", "suffix"), [(128, ""), (32, "_32")])
def test_a_linear_takes_the_table_of_its_scale_block(n, table, scale_block, suffix):
    marked = LinearTile(block_m=16, block_n=16, num_stages=7)
    scales = torch.empty(n // scale_block, 4096 // scale_block, device="meta")
    weight = Weight("fp8", torch.empty(n, 4096, dtype=torch.uint8, device="meta"), scales)
    assert tile_for(with_table(**{table + suffix: {ANY: marked}}), 7, weight) is marked


@pytest.mark.parametrize(
    ("size", "table"),
    [(512, "experts_fp4_narrow"), (640, "experts_fp4_medium"), (768, "experts_fp4")],
)
def test_a_down_projection_takes_the_table_of_its_width(size, table):
    marked = ExpertTile(block_m=16, block_n=16, block_k=128, num_stages=7)
    weights = moe.expert_weights(Rng(torch.device("cpu")), "fp4", 2, 128, size)
    assert make_plan(with_table(**{table: {ANY: marked}}), weights, 1, 6).down.tile is marked
