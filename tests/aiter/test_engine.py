"""The engine as on gfx950 with AITER, over the stand-ins."""

import dataclasses
import sys

import pytest

from tests.engine.agreement import errors
from tests.engine.harness import in_engine, prompt
from tests.stand_ins import aiter
from vllm_dsv4_rocm.checkpoint.oracle import MEAN_ERROR
from vllm_dsv4_rocm.scoring import score

pytestmark = pytest.mark.cpu


def as_gfx950():
    from vllm.models.deepseek_v4 import attention
    from vllm.v1.attention.backends.mla import indexer

    from dsv4_kernels.device import detect
    from tests.stand_ins import rocm_indexer
    from vllm_dsv4_rocm import backends

    patch = pytest.MonkeyPatch()
    aiter.install(patch, "gfx950")
    backends.detect = lambda device: dataclasses.replace(detect(device), name="gfx950")
    sys.modules["vllm.models.deepseek_v4.amd.rocm"] = rocm_indexer
    # The stand-in keeps FP8 keys.
    attention.dsa_indexer_uses_fp4 = indexer.dsa_indexer_uses_fp4 = lambda config: False


def scenario(llm):
    (model,) = llm.apply_model(lambda model: model)
    aiter.CALLS.clear()
    (scored,) = score(llm, [prompt(150)], 3)
    return scored, type(model.model.layers[0].attn.indexer).__name__, set(aiter.CALLS)


def test_aiter_layers_load_and_agree(checkpoint):
    folder = checkpoint(num_hidden_layers=1, compress_ratios=[4], index_topk=24)
    scored, indexer, calls = in_engine(
        scenario, folder, before=as_gfx950, attention_config={"indexer_kv_dtype": "mxfp4"},
        env={"VLLM_ROCM_USE_AITER": "1", "VLLM_DSV4_ROCM_SELF_CHECK": "0",
             "VLLM_DSV4_ROCM_SPARSE_MLA": "reference"},
    )  # fmt: skip
    assert indexer == "Mxfp4Indexer"
    assert {"gemm_a8w8_blockscale", "mhc_pre", "mhc_fused_post_pre"} <= calls
    assert errors(folder, scored).mean() < MEAN_ERROR
