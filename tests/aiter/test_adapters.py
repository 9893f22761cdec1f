"""Our AITER adapters, through vLLM's real wrappers, against strict fakes of AITER."""

import sys
from types import SimpleNamespace

import pytest
import torch

from dsv4_kernels.cases import Draw, check, dense, plain
from dsv4_kernels.device import AMD_TARGETS, detect
from dsv4_kernels.quant import dequantize
from tests.stand_ins import aiter
from vllm_dsv4_rocm import aiter_ops, backends, self_check, settings
from vllm_dsv4_rocm.errors import SetupError

pytestmark = pytest.mark.cpu

REACHED = {
    ("gfx942", "linear"): {"gemm_a8w8_blockscale"},
    ("gfx950", "linear"): {"gemm_a8w8_blockscale"},
    ("gfx942", "mhc"): {"mhc_pre", "mhc_post", "mhc_fused_post_pre"},
    ("gfx942", "indexer"): {"fp8_mqa_logits"},
    ("gfx950", "indexer"): {"fp8_mqa_logits", "top_k_per_row_decode", "top_k_per_row_prefill"},
    ("gfx950", "sparse_mla"): {"pa_sparse_prefill_opus"},
}


@pytest.fixture(autouse=True)
def _interpreter(device):
    detect(device)


def choices(device, architecture, **flags):
    given = {settings.variable(flag): value for flag, value in flags.items()}
    variables = {"VLLM_ROCM_USE_AITER": "1", "VLLM_DSV4_ROCM_SELF_CHECK": "0"} | given
    return backends.build(settings.load(variables), device, AMD_TARGETS[architecture]).choices


def only(family):
    return {name: "triton" for name in settings.BACKEND_CHOICES if name != family}


@pytest.mark.parametrize(("architecture", "family"), REACHED)
def test_auto_prefers_aiter_once_it_matches_the_reference(
    architecture, family, device, monkeypatch
):
    aiter.install(monkeypatch, architecture)
    # The interpreter would take minutes over the thousand queries at which OPUS starts.
    monkeypatch.setattr(aiter_ops.adapter("sparse_mla"), "_FEWEST", 64)
    chosen = choices(device, architecture, **only(family))[family]
    assert chosen.backend == "aiter", chosen.reason
    assert set(aiter.CALLS) == REACHED[architecture, family]


@pytest.mark.parametrize(
    "case", [plain(dense.mhc_step, "head", 3, 256, head=True), plain(dense.mhc_step, "odd", 3, 384)]
)
def test_shapes_that_aiter_refuses_stay_with_triton(case, device, monkeypatch):
    aiter.install(monkeypatch, "gfx942")
    step = aiter_ops.adapter("mhc").ops(AMD_TARGETS["gfx942"])["mhc_step"]
    assert not check(case, step, device) and not aiter.CALLS


def test_preparing_a_weight_twice_keeps_its_value(device):
    weight = dense.weight(Draw(device), "fp8", 128, 256)
    expected = dequantize(*weight[:2])
    for _ in range(2):
        values, scales, _ = aiter_ops.adapter("linear").prepare(weight, AMD_TARGETS["gfx942"])
        assert values.data_ptr() == weight.values.data_ptr()
        assert (values.float() * scales.repeat_interleave(128, 1)).equal(expected)


def test_a_missing_aiter_gives_a_reason_and_our_kernels(device):
    chosen = choices(device, "gfx950")
    assert {choice.backend for choice in chosen.values()} == {"triton"}
    assert chosen["mhc"].reason == "AITER is not installed"
    with pytest.raises(SetupError, match=r"_MHC=aiter .* not installed\. Choose auto, triton"):
        choices(device, "gfx950", mhc="aiter")


def test_a_changed_signature_gives_a_reason_and_our_kernel(device, monkeypatch):
    aiter.install(monkeypatch, "gfx942")
    sys.modules["aiter.ops.mhc"].mhc_pre = lambda residual, fn: None
    chosen = choices(device, "gfx942", **only("mhc"))["mhc"]
    assert chosen.backend == "triton" and "TypeError" in chosen.reason


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx1201"])
def test_other_targets_keep_our_kernels(architecture, device, monkeypatch):
    aiter.install(monkeypatch, architecture)
    assert {choice.backend for choice in choices(device, architecture).values()} == {"triton"}


def test_every_aiter_family_has_an_adapter():
    for family, names in settings.BACKEND_CHOICES.items():
        if "aiter" in names:
            adapter = aiter_ops.adapter(family)
            assert set(adapter.ops(AMD_TARGETS["gfx950"])) <= {case.op for case in self_check.CASES}


@pytest.mark.parametrize(("high_throughput", "rows"), [(True, None), (False, [7])])
def test_experts_get_a_total_row_count_or_none(high_throughput, rows, monkeypatch):
    """vLLM's real `apply` runs, down to the function that calls AITER."""
    from unittest import mock

    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

    adapter = aiter_ops.adapter("moe")
    x = torch.zeros(7, 256, dtype=torch.bfloat16)
    launch = mock.create_autospec(rocm_aiter_moe.rocm_aiter_fused_experts, return_value=x)
    monkeypatch.setattr(rocm_aiter_moe, "rocm_aiter_fused_experts", launch)
    experts = object.__new__(adapter.CountedAiterExperts)
    experts.moe_config = mock.Mock(use_deepep_ht_kernels=high_throughput)
    experts.quant_config, experts._extra_fused_moe_kwargs = mock.Mock(), dict
    counts = torch.tensor([3, 4] if high_throughput else [7])
    experts.apply(
        output=torch.empty_like(x), hidden_states=x, w1=x, w2=x, topk_weights=x, topk_ids=x,
        activation=None, global_num_experts=4, expert_map=None, a1q_scale=None, a2_scale=None,
        workspace13=x, workspace2=x, apply_router_weight_on_input=False,
        expert_tokens_meta=SimpleNamespace(expert_num_tokens=counts),
    )  # fmt: skip
    given = launch.call_args.kwargs["num_local_tokens"]
    assert (given if given is None else given.tolist()) == rows


@pytest.mark.parametrize(
    ("kind", "low_latency", "why"), [("fp8", False, "clamp"), ("fp4", True, "low-latency")]
)
def test_experts_that_would_be_wrong_are_never_chosen(kind, low_latency, why):
    layer = SimpleNamespace(use_deepep_ll_kernels=low_latency)
    assert why in aiter_ops.adapter("moe").method(SimpleNamespace(format=kind), layer)
