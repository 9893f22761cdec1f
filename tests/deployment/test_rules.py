"""`serve` and the model give the same verdict on the same flags."""

import argparse
import shlex

import pytest

from tests.emulated import on
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import deploy
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

pytestmark = pytest.mark.cpu

PARALLEL = "-tp 2 --enable-expert-parallel"
VERDICTS = {
    "": None,
    f"{PARALLEL} --enable-eplb": None,
    f"{PARALLEL} --enable-dbo": None,
    "--block-size 64 --moe-backend aiter_mega_moe": None,
    "--block-size 64 --ubatch-size 2": None,
    "--block-size 64 --ubatch-size 2 --enable-dbo": "--block-size 256",
    # No layer of the tiny model qualifies, and only gfx950 has a layout for fp8_e4m3.
    "--block-size 64 --monokernel": "--block-size 256",
    "--block-size 64 --kv-cache-dtype fp8_e4m3": "--block-size 256",
    "-tp 2 -dcp 2": "context parallelism",
    "--expert-placement-strategy round_robin": None,
    "--kv-cache-dtype fp8_e5m2": None,
    "--kv-cache-dtype bfloat16": "--kv-cache-dtype fp8",
    "--block-size 512": None,
    "--block-size 64": "--block-size 256",
}


def refusal(action):
    try:
        action()
    except SetupError as error:
        return str(error)
    return None


def as_the_model_sees(words, folder):
    """vLLM parses the flags. Its own checks would refuse some of them on a CPU."""
    from vllm.engine.arg_utils import EngineArgs

    from vllm_dsv4_rocm.deployment import features, rules

    args = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(words)
    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()
    for part in (config.parallel_config, config.kernel_config):
        vars(part).update({k: v for k, v in vars(args).items() if k in vars(part) and v})
    config.cache_config.cache_dtype = args.kv_cache_dtype
    config.cache_config.user_specified_block_size = args.block_size is not None
    config.cache_config.block_size = args.block_size
    return rules.decide(features.options(config))


@pytest.mark.parametrize("flags", VERDICTS)
def test_both_refuse_the_same(flags, checkpoint):
    words, folder, machine = shlex.split(flags), checkpoint(), deploy.Machine()
    by_serve = refusal(
        lambda: deploy.prepare(load_recipes()["tp"], str(folder), Flags(words), {}, machine)
    )
    assert by_serve == refusal(lambda: as_the_model_sees(words, folder))
    assert by_serve is None if VERDICTS[flags] is None else VERDICTS[flags] in by_serve


@on("gfx942")
def test_the_model_knows_its_gpu_and_aiters_switch(monkeypatch):
    from vllm_dsv4_rocm.models import handover
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    config = UnstartedEngine(released.config("flash"), {"max_num_seqs": 2}).config
    config.cache_config.cache_dtype = "fp8_e4m3"
    assert handover.reason(config, type(None)) is None
    config.offload_config.prefetch.offload_group_size = 8
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "0")
    assert "needs VLLM_ROCM_USE_AITER=1" in refusal(lambda: handover.reason(config, type(None)))
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    assert "weight offload" in handover.reason(config, type(None))


@pytest.mark.parametrize("asked", [None, False])
def test_a_pipeline_with_a_draft_keeps_async_scheduling_on_a_cpu(asked, checkpoint):
    from tests.models.test_construction import configure
    from vllm_dsv4_rocm.deployment import features, rules

    config = configure(
        checkpoint("fp4", "mtp"),
        pipeline_parallel_size=2,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1},
        async_scheduling=asked,
    )
    refused = refusal(lambda: rules.decide(features.options(config)))
    assert config.scheduler_config.async_scheduling is (asked is None)
    assert refused is None if asked is None else "Add --async-scheduling" in refused
