"""What start-up and `doctor` make of AITER's presence, and of its failures."""

import dataclasses

import pytest
import torch

from dsv4_kernels.device import detect
from tests.emulated import on
from tests.models.aiter.deployment import deployment
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime.state import Choice

GPU = torch.device("cuda", 0)


def settled(kind="fp4", wanted=None, **backends):
    from vllm_dsv4_rocm.models.layers.aiter import selection as layer_swaps

    config, spec, runtime = deployment(kind)
    runtime = dataclasses.replace(
        runtime,
        gpu=detect(GPU),
        flags=dataclasses.replace(runtime.flags, backends=runtime.flags.backends | (wanted or {})),
        choices=runtime.choices | {name: Choice(backend, "") for name, backend in backends.items()},
    )
    return layer_swaps.choose_layer_swaps(config, spec, lambda problem: problem, runtime)


@on("gfx950")
def test_mxfp4_keys_do_not_depend_on_aiters_fp8_logits():
    assert settled(indexer="triton").index_keys.backend == "mxfp4"
    assert settled(wanted={"indexer": "triton"}).index_keys is None


@on("gfx950")
def test_an_indexer_that_cannot_be_built_leaves_fp8_keys(monkeypatch):
    from vllm_dsv4_rocm.models.layers.aiter import mxfp4_indexer_check

    monkeypatch.setattr(mxfp4_indexer_check, "Mxfp4Indexer", None)
    (row,) = (row for row in settled().rows() if row[0] == "index keys")
    assert row[1] == "fp8" and row[2].startswith("AITER failed in a trial layer with TypeError")


@on("gfx950")
def test_the_table_names_the_experts_that_will_serve():
    choice = settled("fp8", {"indexer": "triton"}, moe="aiter").choices["moe"]
    assert choice.backend == "triton" and "only FP4 experts" in choice.reason
    with pytest.raises(SetupError, match=r"_MOE=aiter cannot be used: .* only FP4 experts"):
        settled("fp8", {"moe": "aiter"}, moe="aiter")


@on("gfx942")
def test_mori_without_aiter_is_refused_with_the_remedy(monkeypatch):
    from vllm._aiter_ops import rocm_aiter_ops

    from vllm_dsv4_rocm.checkpoint import tiny
    from vllm_dsv4_rocm.deployment import mori
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    spread = {"data_parallel_size": 2, "enable_expert_parallel": True, "all2all_backend": "mori"}
    config = UnstartedEngine(tiny.config(), spread).config
    mori.check_experts(config)
    monkeypatch.setattr(rocm_aiter_ops, "is_fused_moe_enabled", lambda: False)
    with pytest.raises(SetupError, match=r"EPv1 .* VLLM_ROCM_USE_AITER=1"):
        mori.check_experts(config)
