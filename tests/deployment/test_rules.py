"""`serve` and the model give the same verdict on the same flags."""

import argparse
import shlex

import pytest

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import deploy
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

pytestmark = pytest.mark.cpu

PARALLEL = "-tp 2 --enable-expert-parallel"
DEEPEP = "--all2all-backend deepep_low_latency"
VERDICTS = {
    "": None,
    f"{PARALLEL} --enable-eplb": None,
    f"{PARALLEL} --enable-dbo": None,
    "--block-size 64 --moe-backend aiter_mega_moe": None,
    "--block-size 64 --monokernel": None,
    "--block-size 64 --kv-cache-dtype fp8_e4m3": None,
    "-tp 2 -dcp 2": "context parallelism",
    "--expert-placement-strategy round_robin": None,
    "--kv-cache-dtype fp8_e5m2": None,
    "--kv-cache-dtype bfloat16": "--kv-cache-dtype fp8",
    "--block-size 512": None,
    "--block-size 64": "--block-size 256",
    f"{PARALLEL} -dp 2 --monokernel {DEEPEP}": "--monokernel cannot run",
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
    words, folder, machine = shlex.split(flags), checkpoint(), deploy.Machine("gfx950")
    by_serve = refusal(
        lambda: deploy.prepare(load_recipes()["tp"], str(folder), Flags(words), {}, machine)
    )
    assert by_serve == refusal(lambda: as_the_model_sees(words, folder))
    assert by_serve is None if VERDICTS[flags] is None else VERDICTS[flags] in by_serve
