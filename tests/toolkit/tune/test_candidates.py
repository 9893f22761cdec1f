"""Candidates suit the GPU, reach every field of a tile, and survive the file."""

from dataclasses import replace

import pytest

from dsv4_kernels import gpus
from dsv4_kernels.tiles import ANY
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.toolkit.tune import candidates
from vllm_dsv4_rocm.toolkit.tune.work import Slot, tile_in, with_tile

GPUS = [*gpus.AMD_GPUS.values(), gpus.HOPPER]
SLOTS = [Slot(table, bound) for table in gpus.HOPPER.tiles.tables for bound in (1, 16, 256)]
BY_GPU = {"matrix_instr_nonkdim", "waves_per_eu", "kpack", "fnuz_casts"}

every_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)


def first_tiles(gpu):
    for slot in SLOTS:
        if tile := next(filter(None, (*candidates.starts(gpu, slot), tile_in(gpu, slot))), None):
            yield slot, tile


@pytest.mark.parametrize(
    ("name", "heeded"),
    [
        ("gfx90a", BY_GPU - {"fnuz_casts"}),
        ("gfx942", BY_GPU),
        ("gfx950", {"matrix_instr_nonkdim", "waves_per_eu"}),
        ("gfx1100", {"waves_per_eu"}),
        ("gfx1201", {"waves_per_eu"}),
        ("sm_90", set()),
    ],
)
def test_every_field_is_varied_unless_the_gpu_ignores_it(name, heeded):
    gpu, fields, varied = gpus.find(name), set(), set()
    for _, tile in first_tiles(gpu):
        fields |= vars(tile).keys()
        for step in candidates.steps(gpu, tile).values():
            varied |= {field for field, value in vars(step).items() if value != vars(tile)[field]}
    assert varied == (fields - BY_GPU) | heeded


@every_gpu
def test_the_first_candidates_do_not_depend_on_the_tiles_in_use(gpu):
    other = replace(gpu, tiles=gpus.find("gfx90a" if gpu.wave_size == 32 else "gfx1100").tiles)
    assert all(candidates.starts(gpu, slot) == candidates.starts(other, slot) for slot in SLOTS)


@every_gpu
def test_linears_begin_with_their_compilers_habits(gpu):
    tile, *_, last = candidates.starts(gpu, Slot("linear_narrow", 1))
    assert last is None, "BLAS"
    assert tile.non_temporal == (tile.programs_per_cu == 1) == gpu.is_amd
    assert tile.block_m * tile.warp_split_k == (16 if gpu.is_amd else 8)
    assert (tile.kpack == 2) == (gpu.name in ("gfx90a", "gfx942"))


@every_gpu
def test_each_kind_of_tile_with_a_shape_has_one_that_its_table_takes(gpu):
    for table in gpus.HOPPER.tiles.tables.keys() - {"top_k", "short_top_k"}:
        slot = Slot(table, 8)
        assert tile_in(with_tile(gpu, slot, candidates.starts(gpu, slot)[0]), slot), table


def test_a_tables_bounds_can_move_either_way():
    gpu = gpus.HOPPER
    small, large = (replace(tile_in(gpu, Slot("mhc", ANY)), block_m=n) for n in (16, 32))
    gpu = replace(gpu, tiles=replace(gpu.tiles, mhc={64: small, ANY: large}))
    assert large in candidates.borrowed(gpu, Slot("mhc", 64), ())
    assert small in candidates.borrowed(gpu, Slot("mhc", 128), ())


def test_every_small_change_survives_the_file(tmp_path):
    gpu, written = gpus.AMD_GPUS["gfx942"], set()
    path = tuning.path_for(tmp_path, gpu)
    for slot, tile in first_tiles(gpu):
        for name, step in candidates.steps(gpu, tile).items():
            if name not in written and slot.table in (
                "linear_narrow",
                "experts",
                "paged_few_heads",
            ):
                changed = with_tile(gpu, slot, step).tiles
                tuning.save(path, gpu, tuning.Tuning(changed), {})
                assert tuning.read(path, gpu).tiles == changed, name
                written.add(name)
    assert {"ExpertTile: tail short", "LinearTile: programs_per_cu up"} <= written
