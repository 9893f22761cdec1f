"""The thresholds follow made-up times, over the calls that Pro's layers make at TP8."""

import functools
from dataclasses import replace

import pytest

from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.tiles import Thresholds
from tests.toolkit.tune.made_up import MadeUpPool
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.toolkit.tune import deployment, thresholds
from vllm_dsv4_rocm.toolkit.worker import Failure

pytestmark = pytest.mark.xdist_group("tune")

_GFX942 = AMD_GPUS["gfx942"]
GPU = replace(_GFX942, tiles=replace(_GFX942.tiles, thresholds=Thresholds()))
BY_TOKEN = ("route_up", "down_combine")


@pytest.fixture(scope="module")
def list_works():
    engine = UnstartedEngine(released.config("pro", 5), {"tensor_parallel_size": 8})
    return functools.cache(
        lambda limits: deployment.works(engine, moved(limits), [2, 4, 8192], 8192)
    )


def moved(limits):
    return replace(GPU, tiles=replace(GPU.tiles, thresholds=limits))


def chosen(list_works, microseconds, is_over=lambda: False):
    pool = MadeUpPool(GPU)
    pool.microseconds = lambda gpu, work: microseconds(work)
    gpu = thresholds.choose(GPU, lambda gpu: list_works(gpu.tiles.thresholds), pool, is_over)
    assert gpu.tiles.tables == GPU.tiles.tables
    return gpu.tiles.thresholds


@pytest.mark.parametrize(("by_token", "most"), [(1, 4), (100, 1)])
def test_the_experts_go_by_token_while_that_is_faster(by_token, most, list_works):
    found = chosen(list_works, lambda work: by_token if work.launch.op in BY_TOKEN else 10)
    assert found == Thresholds(max_tokens_by_token=most)


def test_fp8_goes_to_smaller_linears_where_it_is_faster_but_never_to_shorter_steps(list_works):
    def microseconds(work):
        return 5 if "FP8 activations" in work.name else 20 if work.launch.op in BY_TOKEN else 10

    found = chosen(list_works, microseconds)
    assert (found.min_fp8_outputs, found.max_tokens_in_bf16) == (768, 1024)


def test_a_value_whose_calls_fail_is_named_and_left(list_works, capsys):
    def microseconds(work):
        if work.launch.op in BY_TOKEN and work.batch == 4:
            raise Failure("wrong result")
        return 1 if work.launch.op in BY_TOKEN else 10

    assert chosen(list_works, microseconds) == Thresholds()
    assert "rejected for max_tokens_by_token: wrong result" in capsys.readouterr().err


def test_nothing_is_timed_once_the_time_is_up(list_works):
    assert chosen(list_works, pytest.fail, lambda: True) == Thresholds()
