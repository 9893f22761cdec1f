"""What a rank receives from many others goes through its experts in bounded scratch."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

from dsv4_kernels.cases import Rng, moe
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.ops import experts
from dsv4_kernels.registry import Ops, triton_ops
from dsv4_kernels.released import FLASH, PRO
from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm.models.layers.modular_experts import StandardExperts


def apply(ops, weights, x, topk_weights, topk_ids, out, high_throughput=False):
    parallel = mock.Mock(use_mori_epv1_kernels=False, use_deepep_ht_kernels=high_throughput)
    runtime = SimpleNamespace(ops=ops, gpu=detect(x.device), uses_fp8=lambda tokens: tokens > 1024)
    config = mock.MagicMock(moe_parallel_config=parallel)
    layer = StandardExperts(runtime, lambda: weights, config, FusedMoEQuantConfig.make())
    layer.apply(out, x, topk_weights, topk_ids, None)


def test_equal_chunks_give_the_sum_of_one_call(device, monkeypatch):
    rng, plain, heights = Rng(device), Ops({}), []
    x, ids, weights, _ = moe.experts(rng, "fp4", 75, 4, 128, 128, first_expert=3).args
    topk_weights, out = rng.floats(*ids.shape), torch.full_like(x, torch.nan)

    def counted(x, *rest):
        heights.append(len(x))
        return plain.experts(x, *rest)

    monkeypatch.setattr(experts, "MAX_ROW_BYTES", 40 * 2 * 14 * 128)
    apply(Ops({"experts": counted}), weights, x, topk_weights, ids, out)
    assert heights == [32, 32, 11]
    whole = plain.combine(plain.experts(x, ids, weights), topk_weights, ids, weights)
    torch.testing.assert_close(out, whole)


@pytest.mark.gpu
@pytest.mark.xdist_group("large memory")
@pytest.mark.parametrize(("model", "ranks"), [(PRO, 32), (FLASH, 8)], ids=["pro", "flash"])
@pytest.mark.parametrize("high_throughput", [False, True])
def test_scratch_stays_under_2_gib(model, ranks, high_throughput, device):
    """Each rank sends 8,192 tokens."""
    rng, tokens = Rng(device), 8192 * ranks
    sizes = (model.n_routed_experts // ranks, model.hidden_size, model.moe_intermediate_size)
    weights = moe.expert_weights(rng, "fp4", *sizes)._replace(ep_size=ranks)
    x = rng.normal(tokens, model.hidden_size)
    topk_weights, ids = rng.floats(tokens, model.n_routed_experts).topk(moe.TOP_K)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    apply(triton_ops(detect(device)), weights, x, topk_weights, ids, x, high_throughput)
    assert torch.cuda.max_memory_allocated() - before < 2 << 30
    assert x[-1].isfinite().all()
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("architecture", "format", "num_experts", "rows", "gains"),
    [
        ("gfx942", "fp4", 32, 1536, True),
        ("gfx942", "fp4", 32, 128, False),
        ("gfx942", "fp4", 256, 1536, False),
        ("gfx950", "fp4", 256, 128, True),
        ("gfx942", "fp8", 256, 128, True),
        ("gfx950", "fp8", 32, 16, False),
        ("gfx950", "bf16", 32, 1536, False),
    ],
)
def test_fp8_activations_are_used_where_they_pay(architecture, format, num_experts, rows, gains):
    """Converting FP4 pays only for many rows, and only if the copy fits the scratch."""
    values = torch.empty(num_experts, 4096, 2048, dtype=torch.uint8, device="meta")
    weights = experts.ExpertWeights(Weight(format, values), Weight(format, values), 10.0)
    assert experts.gains_from_fp8(AMD_GPUS[architecture], weights, rows * num_experts) is gains
