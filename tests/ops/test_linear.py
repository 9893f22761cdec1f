"""What the linears' cases do not reach on every device."""

import dataclasses

import pytest
import torch

from dsv4_kernels.cases import Rng, check, dense, tensor_case
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import ANY
from dsv4_kernels.tiles.linear import LinearTile
from tests.ops.poison import poisoned

TILES = {
    # 32 steps in three splits, so that they are uneven and the sum masks a fourth.
    "uneven splits": LinearTile(block_m=16, block_n=128, split_k=4, num_stages=1),
    "scales first": LinearTile(
        block_m=16, block_n=128, block_k=64, scales_first=True, num_stages=1
    ),
}


@pytest.mark.parametrize("name", TILES)
def test_a_tile_matches_the_reference(name, device):
    gpu = detect(device)
    tiles = dataclasses.replace(gpu.tiles, linear_narrow={ANY: TILES[name]})
    gpu = dataclasses.replace(gpu, tiles=tiles, compute_units=3)
    case = tensor_case(dense.linear, name, "fp8", 5, 256, 4096)
    assert not check(case, poisoned(OPS["linear"].on(gpu)), device)


@pytest.mark.parametrize(
    "options", [{"format": "bf16"}, {"groups": 2}, {"out_dtype": torch.float32}], ids=str
)
def test_fp8_activations_are_refused_where_the_model_has_none(options, device):
    options = {"format": "fp8", "fp8_activations": True} | options
    args = dense.linear(Rng(device), m=3, n=256, k=128, **options).args
    with pytest.raises(ValueError, match="FP8 activations need"):
        OPS["linear"].on(detect(device))(*args)
