"""The search over Pro's real launches at TP8, with made-up times."""

import json
from dataclasses import replace

import pytest

from dsv4_kernels import gpus
from dsv4_kernels.tiles import ANY
from dsv4_kernels.tiles.mhc import MhcTile
from tests.toolkit.tune.made_up import MadeUpPool
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.cli import tune
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.toolkit.tune import candidates, deployment
from vllm_dsv4_rocm.toolkit.tune.search import Search
from vllm_dsv4_rocm.toolkit.tune.session import Session, verify
from vllm_dsv4_rocm.toolkit.tune.work import Slot, tile_in, trace, with_tile
from vllm_dsv4_rocm.toolkit.worker import Failure

pytestmark = pytest.mark.xdist_group("tune")

H100 = gpus.HOPPER
FROM_GFX942 = replace(H100, tiles=gpus.AMD_GPUS["gfx942"].tiles)
_MHC_TABLE = {ANY: MhcTile(block_m=16, block_k=64, num_warps=4, num_stages=1)}
START = replace(H100, tiles=replace(FROM_GFX942.tiles, mhc=_MHC_TABLE))
MHC = Slot("mhc", 1)


@pytest.fixture(scope="module")
def works():
    engine = UnstartedEngine(released.config("pro"), {"tensor_parallel_size": 8}, 80 << 30)
    return deployment.works(engine, H100, tune._batches(None, 1, 8192), 8192)


def of(works, op, *batches):
    return [work for work in works if work.launch.op == op and work.batch in batches]


def finished(works, pool, most=200):
    search = Search(START, works, pool)
    for _ in search.run(lambda: pool.compiles > most):
        pass
    return search


def test_a_step_has_each_call_as_often_as_the_model_makes_it(works):
    counts = {
        work.name.removesuffix(", batch of 8"): work.count for work in works if work.batch == 8
    }
    assert counts["mhc_step: norm"] == 2 * 61 - 1 and counts["experts: fp4"] == 61
    # The first connection has no output to mix in, and is too rare to be timed.
    assert "mhc_step: first, norm" not in counts
    assert (counts["sparse_mla: C4 decode"], counts["sparse_mla: C128 decode"]) == (30, 31)
    assert len({work.name for work in works}) == len(works)


def test_decode_attention_and_every_other_served_table_has_candidates(works):
    slots = {slot for work in works for slot in trace(START, work.launch).slots}
    assert {Slot("paged_few_heads", 8), Slot("gathered_attention", ANY)} <= slots
    # 256 tokens bring each of 384 experts 4 rows.
    assert Slot("experts_fp4", 4) in slots
    for slot in slots:
        tile = tile_in(START, slot)
        assert candidates.starts(START, slot) if tile is None else candidates.steps(START, tile)


def test_a_slot_changes_alone():
    slot = Slot("linear_joined", 4)
    changed = with_tile(H100, slot, None)
    for bound in (1, 2, 4, 8, 16, 128, 256, ANY):
        other = slot._replace(bound=bound)
        assert tile_in(changed, other) == (None if other == slot else tile_in(H100, other))
    assert with_tile(changed, slot, tile_in(H100, slot)) == H100


def test_few_trials_lead_from_gfx942s_tiles_to_an_h100s(works):
    """With the command's own sizes of step. Each doubling or stage that is off costs a call 6%."""
    pool = MadeUpPool(H100, noise=0.004)
    search = Search(FROM_GFX942, works, pool)
    for _ in search.run(lambda: search.num_trials >= 400):
        pass

    def excess(gpu, batch):
        step = [work for work in search.works if work.batch == batch]
        ours, best = (sum(w.count * pool.truth(each, w) for w in step) for each in (gpu, H100))
        return ours / best - 1

    before, after = ([excess(x, n) for n in (1, 8, 64, 256)] for x in (FROM_GFX942, search.gpu))
    assert max(after) < 0.07 < max(before)


def test_small_changes_are_timed_only_on_the_best_tile_so_far(works):
    class Watchful(MadeUpPool):
        def microseconds(self, gpu, work):
            tile, best = tile_in(gpu, MHC), tile_in(search.gpu, MHC)
            whole = (*candidates.starts(START, MHC), *candidates.borrowed(START, MHC, ()))
            assert tile in (best, *whole, *candidates.steps(START, best).values())
            return super().microseconds(gpu, work)

    best = replace(_MHC_TABLE[ANY], block_k=32, num_warps=16, num_stages=4)
    search = Search(START, of(works, "mhc_step", 1), Watchful(with_tile(START, MHC, best)))
    for _ in search.run(lambda: False):
        pass
    assert tile_in(search.gpu, MHC) == best


def test_a_tile_that_just_loses_to_blas_is_improved_until_it_wins(works):
    slot = Slot("linear_narrow", 64)
    first = candidates.starts(START, slot)[0]
    # Seven changes from the first shape, where BLAS counts as six.
    best = replace(first, block_m=16, block_n=32, num_stages=1, non_temporal=True)
    chosen = [w for w in of(works, "linear", 64) if slot in trace(START, w.launch).slots]
    search = Search(with_tile(START, slot, None), chosen, MadeUpPool(with_tile(START, slot, best)))
    for _ in search.run(lambda: False):
        pass
    assert tile_in(search.gpu, slot) == best


def test_noise_replaces_no_tile(works):
    search = finished(of(works, "mhc_step", 1, 64), MadeUpPool(START, noise=0.004))
    assert search.gpu == START and search.num_trials > 20


def test_one_lucky_timing_replaces_no_tile(works):
    class Lucky(MadeUpPool):
        def microseconds(self, gpu, work):
            return super().microseconds(gpu, work) * (0.5 if self.timings == 2 else 1)

    assert finished(of(works, "mhc_step", 1), Lucky(START)).gpu == START


@pytest.mark.parametrize("method", ["build", "microseconds"])
def test_a_failing_candidate_is_reported_and_never_kept(method, works):
    pool = MadeUpPool(with_tile(START, MHC, replace(tile_in(START, MHC), num_warps=16)))
    sound = getattr(pool, method)

    def failing(gpu, what):
        if tile_in(gpu, MHC).num_warps == 16:
            raise Failure("too many")
        return sound(gpu, what)

    setattr(pool, method, failing)
    search = finished(of(works, "mhc_step", 1), pool)
    assert tile_in(search.gpu, MHC).num_warps == 8
    assert {(each.where, each.problem) for each in search.rejections} == {("mhc[1]", "too many")}


def test_the_self_check_takes_back_only_the_tile_that_fails_it(works):
    class Strict(MadeUpPool):
        def check(self, gpu, launch):
            if launch.batch == 1:
                raise Failure("wrong at a size that was not timed")

    other = replace(tile_in(START, MHC), num_warps=1)
    pool = Strict(with_tile(with_tile(START, MHC, other), Slot("mhc", 8), other))
    chosen = of(works, "mhc_step", 1, 8)
    search = finished(chosen, pool)
    assert MHC in search.winners
    verify(search, pool, START, lambda gpu: [work.launch for work in chosen])
    kept = tile_in(search.gpu, Slot("mhc", 8))
    assert kept.num_warps == 1 and search.gpu == with_tile(START, Slot("mhc", 8), kept)
    assert search.after[chosen[0]] == search.before[chosen[0]]
    assert search.rejections[-1].problem == "wrong at a size that was not timed"


def test_it_also_takes_back_what_a_stopped_run_left_unchecked(works):
    shipped = with_tile(START, MHC, replace(tile_in(START, MHC), num_warps=1))

    class Strict(MadeUpPool):
        def check(self, gpu, launch):
            raise Failure("wrong")

    pool, chosen = Strict(START), of(works, "mhc_step", 1)
    search = finished(chosen, pool)
    verify(search, pool, shipped, lambda gpu: [chosen[0].launch])
    assert search.gpu == shipped


def session_of(works, pool, folder):
    return Session(H100, tuning.Tuning(START.tiles), works, pool, tuning.path_for(folder, H100), {})


def test_a_stopped_run_has_saved_its_best(works, tmp_path, capsys):
    class Stopped(MadeUpPool):
        def microseconds(self, gpu, work):
            if len(session.search.winners) == 2:
                raise KeyboardInterrupt
            return super().microseconds(gpu, work)

    session = session_of(of(works, "linears", 1, 8, 64), Stopped(H100), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        session.improve(1, clock=lambda: 0)
    path = tuning.path_for(tmp_path, H100)
    assert tuning.read(path, H100).tiles == session.search.gpu.tiles != START.tiles
    assert tune._conclude(session, path, was_stopped=True) == 130
    shown = capsys.readouterr()
    assert "ms before  ms after" in shown.out and "0:01 left" in shown.err


def test_the_tile_in_use_is_timed_however_short_the_run(works, tmp_path):
    session = session_of(of(works, "linear", 1, 8), MadeUpPool(H100), tmp_path)
    session.improve(-1, clock=lambda: 0)
    assert list(session.search.before) == of(works, "linear", 1, 8)


@pytest.mark.parametrize(("working_warps", "status"), [(2, 0), (None, 1)])
def test_an_op_with_no_working_tile_is_an_error(working_warps, status, works, tmp_path, capsys):
    class Broken(MadeUpPool):
        def microseconds(self, gpu, work):
            if tile_in(gpu, MHC).num_warps != working_warps:
                raise Failure("wrong result")
            return super().microseconds(gpu, work)

    session = session_of(of(works, "mhc_step", 1), Broken(H100), tmp_path)
    session.improve(1, clock=lambda: 0)
    session.save()
    path = tuning.path_for(tmp_path, H100)
    assert tune._conclude(session, path, was_stopped=False) == status
    shown = capsys.readouterr()
    assert "rejected for mhc_step: norm, batch of 1: wrong result" in shown.err
    assert ("no tile works for mhc_step: norm, batch of 1" if status else "mended") in shown.out
    assert json.loads(path.read_text())["about"]["rejected"][0]["tile"] == "the tile in use"
