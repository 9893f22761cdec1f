"""Our standard experts between vLLM's real MoRI classes, over a one-rank stand-in for MoRI."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import forward_context
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.v1.worker import workspace

from dsv4_kernels.cases import Rng, moe
from dsv4_kernels.registry import OPS, Ops
from tests.stand_ins.mori_loopback import Loopback
from vllm_dsv4_rocm.models.layers.modular_experts import StandardExperts

pytestmark = pytest.mark.cpu

EXPERTS, WIDTH, INNER, CAPACITY = 8, 256, 128, 12


def transport(version, op, monkeypatch):
    if version == 2:
        from vllm.model_executor.layers.fused_moe.prepare_finalize import mori_epv2

        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return mori_epv2.MoriEPv2PrepareAndFinalize(op, CAPACITY, 1, EXPERTS, 0)
    monkeypatch.setitem(sys.modules, "mori", mock.Mock())
    from vllm.model_executor.layers.fused_moe.prepare_finalize.mori import MoriPrepareAndFinalize

    return MoriPrepareAndFinalize(op, CAPACITY, 1)


@pytest.mark.parametrize("version", [1, 2])
def test_only_the_new_rows_of_its_buffer_reach_an_expert(version, device, monkeypatch):
    rng, routed, heights = Rng(device), [], []
    expert_weights = moe.expert_weights(rng, "fp4", EXPERTS, WIDTH, INNER)
    experts, combine = (OPS[name].reference for name in ("experts", "combine"))

    def counted(x, ids, *rest):
        routed.append(int((ids >= 0).any(1).sum()))
        heights.append(len(x))
        return experts(x, ids, *rest)

    runtime = SimpleNamespace(ops=Ops({"experts": counted}), uses_fp8=lambda _: False)
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(device))
    parallel = mock.Mock(use_mori_epv1_kernels=version == 1, use_deepep_ht_kernels=False, dp_size=1)
    config = mock.MagicMock(
        moe_parallel_config=parallel,
        in_dtype=torch.bfloat16,
        dp_rank=0,
        dp_size=1,
        ep_size=1,
        sp_size=1,
    )
    kernel = modular_kernel.FusedMoEKernel(
        transport(version, Loopback(CAPACITY, WIDTH, moe.TOP_K), monkeypatch),
        StandardExperts(
            runtime, lambda: expert_weights, config, moe_config.FusedMoEQuantConfig.make()
        ),
    )
    # The last step's counts are stale: they do not cover the rows that it sends.
    for tokens, counted_tokens in ((9, 9), (3, 3), (5, 3)):
        kernel.fused_experts.sent_rows = tokens
        if version == 1:
            counts = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor([counted_tokens]))
            step = mock.Mock(dp_metadata=counts)
            monkeypatch.setattr(forward_context, "_forward_context", step)
        x, weights = rng.normal(tokens, WIDTH), rng.floats(tokens, moe.TOP_K)
        ids = rng.floats(tokens, EXPERTS).topk(moe.TOP_K).indices.int()
        y = kernel.apply(
            x,
            expert_weights.w13.values,
            expert_weights.w2.values,
            weights,
            ids,
            MoEActivation.SILU,
            EXPERTS,
            None,
            False,
        )
        assert y.equal(combine(experts(x, ids, expert_weights), weights, ids, expert_weights))
    assert routed == [9, 3, 5]
    assert version == 2 or heights == [9, 3, CAPACITY]
