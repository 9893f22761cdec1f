"""Two ranks choose their backends together, with a fault planted in the second alone."""

import dataclasses
import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dsv4_kernels.device import adapt
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS
from tests.runtime.test_tuning import write
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.compat import triton_interpreter
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import deployed, ranks, selection

pytestmark = pytest.mark.cpu

CPU = torch.device("cpu")
RIGHT = OPS["mhc_post"]


def wrong(gpu, *args):
    return RIGHT.triton(gpu, *args) * 1.03


def choose(mhc, kernel):
    OPS["mhc_post"] = dataclasses.replace(RIGHT, triton=kernel)
    wanted = dict.fromkeys(settings.BACKEND_CHOICES, "reference") | {"mhc": mhc}
    flags = dataclasses.replace(settings.load({}), backends=wanted)
    try:
        ranks.require_same_flags(flags)
        gpu = adapt(AMD_GPUS["gfx90a"], CPU)
        return selection.build_runtime(flags, CPU, gpu, agree=ranks.any_problem).choices["mhc"][:2]
    except SetupError as error:
        return str(error)


def tiles_of(folder, has_file):
    gpu = adapt(AMD_GPUS["gfx90a"], CPU)
    folder.mkdir()
    if has_file:
        write(folder, gpu)
    wanted = dict.fromkeys(settings.BACKEND_CHOICES, "reference")
    flags = dataclasses.replace(settings.load({}), backends=wanted, tuning_folder=folder)
    return deployed.build_deployed_runtime(flags, CPU, gpu, lambda _: (), ranks.any_problem).tiles


def on_rank(rank, store, outcomes):
    triton_interpreter.patch()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ranks.get_world_group = lambda: SimpleNamespace(world_size=2, cpu_group=dist.group.WORLD)
    outcomes.put(("one file", tiles_of(store.with_name(f"one {rank}"), has_file=rank == 0)))
    outcomes.put(("two files", tiles_of(store.with_name(f"two {rank}"), has_file=True)))
    trials = {
        "sound": ("auto", RIGHT.triton),
        "auto": ("auto", (RIGHT.triton, wrong)[rank]),
        "explicit": ("triton", (RIGHT.triton, wrong)[rank]),
        "flags": (("auto", "reference")[rank], RIGHT.triton),
        "death": ("auto", (RIGHT.triton, lambda *_: os._exit(1))[rank]),
    }
    for name, trial in trials.items():
        outcomes.put((name, choose(*trial)))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    context = multiprocessing.get_context("spawn")
    store = tmp_path_factory.mktemp("ranks") / "store"
    queue = context.SimpleQueue()
    processes = [context.Process(target=on_rank, args=(rank, store, queue)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    found = {}
    while not queue.empty():
        name, outcome = queue.get()
        found.setdefault(name, []).append(outcome)
    return found


@pytest.mark.xdist_group("ranks")
class TestTwoRanks:
    def test_sound_ranks_keep_triton(self, outcomes):
        assert [backend for backend, _ in outcomes["sound"]] == ["triton", "triton"]

    def test_both_stop_for_the_same_reason(self, outcomes):
        first, second = outcomes["auto"]
        assert first == second and "on rank 1, triton failed the self-check on mhc_post" in first

    def test_both_stop_if_the_backend_was_named(self, outcomes):
        first, second = outcomes["explicit"]
        assert first == second and "_MHC=triton cannot be used: on rank 1, triton failed" in first

    def test_both_stop_if_their_flags_differ(self, outcomes):
        first, second = outcomes["flags"]
        assert first == second and "_MHC is auto on rank 0 and reference on rank 1" in first

    def test_a_tuning_is_used_only_if_both_have_it(self, outcomes):
        assert [tiles.backend for tiles in outcomes["two files"]] == ["tuned", "tuned"]
        assert [tiles.backend for tiles in outcomes["one file"]] == ["shipped", "shipped"]
        assert all("not the same for every rank" in x.reason for x in outcomes["one file"])

    def test_the_survivor_of_a_fault_does_not_wait(self, outcomes):
        (survivor,) = outcomes["death"]
        assert survivor.startswith("Another rank ended")
