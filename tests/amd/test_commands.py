"""Each command that `serve` prints, through `vllm serve` itself under vLLM's ROCm platform."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import re
import runpy
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from dsv4_kernels.gpus import AMD_GPUS
from tests.emulated import on
from tests.harness import ROOT
from tests.toolkit.commands import FLASH, PRO, PRO_0813, folder_with, parse
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.checkpoint import released, tiny
from vllm_dsv4_rocm.toolkit.recipes import configs, machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

RECIPES = [name for name, recipe in load_recipes().items() if not recipe.on_cpu]
INSTINCT = ("gfx942", "gfx950")


@contextlib.contextmanager
def real_card(name):
    """Undo what the emulator does to keep its engines small."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.platforms.rocm import RocmPlatform

    untouched = runpy.run_module("vllm.engine.arg_utils")["EngineArgs"].get_batch_defaults
    with (
        mock.patch.object(EngineArgs, "get_batch_defaults", untouched),
        mock.patch.multiple(
            type(current_platform),
            device_type=RocmPlatform.device_type,
            pre_register_and_update=RocmPlatform.pre_register_and_update,
            get_device_total_memory=lambda *_: machine.CARDS[name].memory_gib * machine.GIB,
        ),
    ):
        yield


@contextlib.contextmanager
def checkpoint_of(model):
    """Its config, beside the tiny model's tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(Path(folder), tiny.config())
        yield folder_with(configs.find(model, "no-such-revision"), Path(folder))


def output_of(*words):
    """The command's JSON, or None and its refusal."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        cli.main([*words, "--json"])
    return json.loads(out.getvalue() or "null"), err.getvalue()


def started(command):
    """The config with which `vllm serve` would start its engines, after all of its checks."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli import serve
    from vllm.usage.usage_lib import UsageContext

    made = []

    def start(args):
        engine_args = AsyncEngineArgs.from_cli_args(args)
        made.append(engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER, args.headless))

    async def start_one(args):
        start(args)

    with (
        mock.patch.dict(os.environ, command["env"]),
        mock.patch.multiple(
            serve, run_server=start_one, run_multi_api_server=start, run_headless=start
        ),
    ):
        serve.ServeSubcommand.cmd(parse(command))
    return made[0]


def suits_the_published_recipe(model, architecture):
    """It needs DSpark and AITER. Pro's monokernel needs gfx950, where V4.1's has gfx942 too."""
    has_dspark = model not in (FLASH, PRO)
    return has_dspark and architecture in (("gfx950",) if "Pro" in model else INSTINCT)


def check_the_grid(models, concurrencies):
    import rocm_on_cpu

    architecture = rocm_on_cpu.architecture()
    gpu = AMD_GPUS[architecture]
    for card, model in itertools.product(machine.cards_of(architecture), models):
        with real_card(card), checkpoint_of(model) as folder:
            for recipe, clients in itertools.product(RECIPES, concurrencies):
                words = [folder, "--gpu", card, "--recipe", recipe]
                words += ["--concurrency", str(clients)] if clients else []
                # Memory aside, a recipe is refused only where it lacks its hardware or its draft.
                command, errors = output_of("serve", *words, "--force")
                is_refused = {
                    "deepep": not gpu.has_deepep,
                    "mi355x": not suits_the_published_recipe(model, architecture),
                    "mori": not gpu.aiter_families,
                }.get(recipe.partition("-")[0], False)
                assert (command is None) == is_refused and "vLLM would" not in errors, errors
                if command is not None:
                    config = started(command)
                    if not clients:
                        check_the_plan(output_of("plan", *words)[0], config)


def check_the_plan(report, config):
    """`plan` has only a stand-in for the platform."""
    parts = (config.parallel_config, config.scheduler_config, config.model_config)
    real = {name: value for part in parts for name, value in vars(part).items()} | {
        "gpu_memory_utilization": config.cache_config.resolved_gpu_memory_utilization,
        "cpu_offload_gb": config.offload_config.uva.cpu_offload_gb,
    }
    planned = report["settings"]
    assert planned == {name: real[name] for name in planned}, (report["command"], planned)


@on(*INSTINCT)
def test_vllm_starts_every_recipe():
    check_the_grid([FLASH, PRO_0813], [None, 256])


@pytest.mark.full
@on(*AMD_GPUS)
def test_vllm_starts_every_recipe_on_every_card():
    check_the_grid(released.HUB_IDS, [None, 1, 64, 256, 5000])


def documented_pairs():
    """Each code block of the manual that starts a first node and a second."""
    for page in ("recipes.md", "expert-parallel.md"):
        for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            lines = block.replace("\\\n", "").replace("FIRST_NODE", "127.0.0.1").splitlines()
            pair = [shlex.split(line, comments=True) for line in lines if "127.0.0.1" in line]
            if len(pair) == 2:
                yield pair
                if "deepep-ll" in pair[0]:
                    yield [[word.replace("-ll", "-ht") for word in words] for words in pair]


@on("gfx942")
def test_the_manuals_two_nodes_make_one_deployment():
    backends = []
    with real_card("mi300x"), checkpoint_of(PRO) as folder:
        for pair in documented_pairs():
            first, second = (
                started(
                    output_of("serve", folder, *words[3:], "--gpu", "mi300x")[0]
                ).parallel_config
                for words in pair
            )
            for name in (
                "data_parallel_master_ip",
                "master_addr",
                "master_port",
                "all2all_backend",
            ):
                assert getattr(first, name) == getattr(second, name)
            for node, parallel in enumerate((first, second)):
                assert parallel.world_size_across_dp == 16
                assert parallel.local_world_size * parallel.data_parallel_size_local == 8
                assert parallel.data_parallel_rank + 8 * parallel.node_rank == 8 * node
            if first.data_parallel_size > 1:
                assert first.data_parallel_rpc_port == second.data_parallel_rpc_port
            backends.append(first.all2all_backend if first.enable_expert_parallel else "stages")
    assert backends == ["stages", "deepep_low_latency", "deepep_high_throughput"]


@on("gfx942")
def test_vllm_starts_a_second_node_with_its_own_port():
    flags = "--recipe deepep-ll -dp 16 -dpa 127.0.0.1 -dpr 8 --data-parallel-hybrid-lb"
    with real_card("mi300x"), checkpoint_of(FLASH) as folder:
        config = started(output_of("serve", folder, "--gpu", "mi300x", *flags.split())[0])
    assert config.parallel_config.data_parallel_hybrid_lb


@on("gfx950")
def test_the_plan_has_the_cache_of_aiters_index_keys():
    from tests.toolkit import test_plan_figures as figures

    card = machine.of_cards("mi355x")
    with real_card("mi355x"), tempfile.TemporaryDirectory() as folder:
        budget, config = figures.planned(released.config("flash", 7), "", Path(folder), card)
    figures.check_against_the_model(budget, config, index_keys="mxfp4")


@on("gfx942")
def test_the_plan_leaves_the_cache_what_vllm_would():
    """Given the plan's own estimates, vLLM's sizing after warm-up comes to the same bytes."""
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    from tests.toolkit import test_plan_figures as figures
    from vllm_dsv4_rocm.toolkit.plan import working

    with real_card("mi300x"), tempfile.TemporaryDirectory() as folder:
        budget, _ = figures.planned(released.config("pro", 7), "", Path(folder))
    free = budget.machine.memory_bytes - working.runtime_bytes(budget.shape.gpus)
    for share, tokens in itertools.product((1.0, 0.995, 0.98, 0.8), (2048, 16384)):
        changes = {"gpu_memory_utilization": share, "max_num_batched_tokens": tokens}
        rank = budget.fullest(dataclasses.replace(budget.shape, **changes))
        assert rank.left == measure_kv_cache_bytes(
            init_free_memory=free,
            free_memory=free - rank.weights - rank.block_tables - rank.graphs,
            committed_bytes=0,
            requested_memory=rank.allowed,
            transient_peak_bytes=rank.activations,
        )
