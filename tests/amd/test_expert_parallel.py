"""Two ranks on emulated GPUs, through vLLM's real DeepEP and MoRI classes and their stand-ins."""

import os

import pytest

from tests.amd.served import PROMPTS, SHORT, assert_sound, start
from tests.amd.test_engine import AITER_ON_GFX942, AITER_ON_GFX950, replayed
from tests.deployment.stand_in import WITH_STAND_IN
from tests.emulated import WITH_AITER
from tests.harness import ROOT, results
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes
from vllm_dsv4_rocm.toolkit.servers import free_port

pytestmark = pytest.mark.cpu


MORI_SITE = str(ROOT / "tests/stand_ins/mori_site")
WITH_MORI = WITH_AITER | {"PYTHONPATH": os.pathsep.join((MORI_SITE, WITH_AITER["PYTHONPATH"]))}


def two_ranks(folder, backend, env, gpu="gfx942"):
    # MoRI's default heap is larger than an emulated GPU.
    env = env | {"MORI_SHMEM_HEAP_SIZE": "256M"} if backend.startswith("mori") else env
    env = env | {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(free_port())}
    engines = [
        start(
            gpu, folder, "0", [prompt], enable_expert_parallel=True, all2all_backend=backend,
            distributed_executor_backend="uni",
            env=env | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)},
        )
        for rank, prompt in enumerate(PROMPTS)
    ]  # fmt: skip
    (first, workers), (second, others) = results(engines)
    return first + second, workers + others


@pytest.mark.full
def test_deepep_high_throughput_stays_out_of_breakable_graphs(checkpoint):
    folder = checkpoint(**SHORT)
    outcome = two_ranks(folder, HIGH_THROUGHPUT, WITH_STAND_IN)
    assert_sound(folder, outcome)
    assert not replayed(outcome)


@pytest.mark.full
def test_deepep_low_latency_with_fp8_rows_under_graphs(checkpoint):
    folder = checkpoint("fp8", **SHORT)
    outcome = two_ranks(folder, LOW_LATENCY, WITH_STAND_IN)
    assert_sound(folder, outcome)
    assert replayed(outcome) and "_compact_kernel" in outcome[1][0][1].built


@pytest.mark.full
def test_mori_starts_on_mi300x_from_its_recipe(checkpoint):
    folder, recipe = checkpoint(**SHORT), load_recipes()["mori"]
    env = recipe.variables("gfx942") | {"PYTHONPATH": WITH_MORI["PYTHONPATH"]}
    outcome = two_ranks(folder, recipe.flags["all2all-backend"], env)
    assert_sound(folder, outcome, AITER_ON_GFX942)
    assert replayed(outcome) == {"serial"}


@pytest.mark.full
def test_mori_sends_mxfp8_rows_to_aiters_experts_on_mi355x(checkpoint):
    """EPv1, which vLLM takes across nodes."""
    folder = checkpoint(**SHORT)
    outcome = two_ranks(folder, "mori_high_throughput", WITH_MORI, "gfx950")
    assert_sound(folder, outcome, AITER_ON_GFX950)
    builds = outcome[1][0][1].aiter_builds
    assert {build.endswith("as MXFP8") for build in builds if "fused_moe" in build} == {True}
