"""A tile or table that would give wrong results is refused where it is made."""

import dataclasses

import pytest

from dsv4_kernels import gpus
from dsv4_kernels.tiles import ANY, GFX942, Tile
from dsv4_kernels.tiles.attention import DecodeTile, LogitsTile
from dsv4_kernels.tiles.experts import ExpertTile
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.tiles.mhc import MhcTile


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
