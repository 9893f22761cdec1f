"""Our AITER adapters, through vLLM's real wrappers, against a strict stand-in for AITER."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dsv4_kernels.cases import Rng, attention, batch_case, check, dense, indexer, mhc, tensor_case
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import ANY
from tests.emulated import on
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.aiter import AITER

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
MHC = {"mhc_pre", "mhc_post", "mhc_fused_post_pre"}
TOP_K = {"top_k_per_row_decode", "top_k_per_row_prefill"}
REACHED = {
    "gfx942": {
        "linear": {"per_group_quant", "gemm_a8w8_blockscale"},
        "mhc": MHC,
        "indexer": {"flydsl_fp8_mqa_logits"},
    },
    "gfx950": {
        "linear": {"per_group_quant", "triton_gemm_a8w8_blockscale"},
        "mhc": MHC,
        "indexer": {"fp8_mqa_logits", *TOP_K},
        "sparse_mla": {"pa_sparse_prefill_opus"},
    },
}


def assert_pass(checks):
    for case, function in checks:
        wrong = check(case, function, CPU, detect(GPU).fnuz_window)
        assert not wrong, f"{case}: {wrong}"


def aiter_op(family, name):
    return AITER.ops(family, detect(GPU))[name]


@on("gfx942", "gfx950")
def test_each_adapter_reaches_aiter_and_matches_the_reference(monkeypatch):
    from aiter._gpu import CALLS

    # The emulator would take a minute over the thousand queries at which OPUS starts.
    monkeypatch.setattr("vllm_dsv4_rocm.backends.aiter.sparse_prefill._MIN_QUERIES", 64)
    gpu = detect(GPU)
    for family, entry_points in REACHED[gpu.name].items():
        CALLS.clear()
        assert AITER.unavailable(family, gpu) is None
        assert_pass(AITER.own_checks(family, gpu, ()))
        assert set(CALLS) == entry_points, (family, CALLS)


@on("gfx950")
def test_every_op_that_aiter_replaces_is_checked():
    gpu = detect(GPU)
    replaced = {
        "linear": {"linear"},
        "mhc": {"mhc_step", "mhc_post"},
        "indexer": {"prefill_logits", "top_k"},
        "sparse_mla": {"sparse_mla"},
        # Its experts are a whole layer, with a check of their own.
        "moe": set(),
    }
    offered = {family for family, names in settings.BACKEND_CHOICES.items() if "aiter" in names}
    assert offered == set(replaced)
    for family, names in replaced.items():
        assert {case.op for case, _ in AITER.own_checks(family, gpu, ())} == names, family
        # A layer calls the GEMM itself, on a weight that it has prepared.
        # Its decode logits are Triton's, for all rows.
        assert set(AITER.ops(family, gpu)) - {"index_logits"} == names - {"linear"}, family


@on("gfx942", "gfx950")
def test_the_served_shapes_that_fall_to_aiter_are_checked():
    served = {
        "linear": [
            tensor_case(dense.linear, "AITER's", "fp8", 5, 384, 256),
            tensor_case(dense.linear, "AITER's, gated", "fp8", 33, 512, 256, gated=True),
            tensor_case(dense.linear, "grouped", "fp8", 5, 256, 256, groups=2),
            tensor_case(dense.linear, "BF16", "bf16", 5, 256, 256),
        ],
        "mhc": [
            tensor_case(mhc.mhc_step, "AITER's", 9, 1280),
            tensor_case(mhc.mhc_post, "AITER's", 9, 1280),
            tensor_case(mhc.mhc_step, "head", 9, 1280, head=True),
            tensor_case(mhc.mhc_step, "narrow", 9, 256),
            tensor_case(mhc.mhc_post, "narrow", 9, 256),
        ],
    }
    for family, cases in served.items():
        checks = functools.partial(AITER.own_checks, family, detect(GPU))
        added = checks(cases)[len(checks(())) :]
        assert [case.name[:7] for case, _ in added] == ["AITER's"] * 2, added
        assert_pass(added)


@on("gfx950")
def test_connections_that_aiter_would_abort_on_stay_with_triton():
    from aiter._gpu import CALLS

    cases = [
        tensor_case(mhc.mhc_step, "tiny, first", 3, 256, first=True),
        tensor_case(mhc.mhc_step, "tiny", 3, 256),
        tensor_case(mhc.mhc_post, "tiny", 3, 256),
        tensor_case(mhc.mhc_step, "head", 3, 1280, head=True),
    ]
    assert_pass((case, aiter_op("mhc", case.op)) for case in cases)
    assert not CALLS, CALLS


@on("gfx942")
def test_top_k_reads_the_logits_where_aiter_left_them():
    scored = batch_case(indexer.prefill_logits, "", [(500, 67)], 16).make(Rng(CPU))
    logits, spans = aiter_op("indexer", "prefill_logits")(*scored.args), scored.args[2]
    assert (logits.shape, logits.stride()) == ((67, 144), (256, 1)), logits.stride()
    got, wanted = torch.empty(2, 67, 64, dtype=torch.int32)
    aiter_op("indexer", "top_k")(logits, spans, got, 4)
    OPS["top_k"].reference(logits, spans, wanted, 4)
    assert got.sort().values.equal(wanted)


@on("gfx942")
def test_each_logits_kernel_that_a_prefill_can_reach_is_checked(monkeypatch):
    from aiter import _gpu
    from aiter.ops import flydsl

    monkeypatch.setattr(_gpu, "BUILDS", set())
    served = [batch_case(indexer.prefill_logits, "", [(512, 16)], 16)]
    checks = AITER.own_checks("indexer", detect(GPU), served)
    assert_pass(checks)
    sizes = [size + odd for size in (16, 100, 1000, 2048, 8192, 1 << 18) for odd in (0, 1)]
    reached = {flydsl._workgroup(rows, keys) for rows in sizes for keys in sizes}
    assert {f"flydsl_fp8_mqa_logits 16 128 {each}" for each in reached} == _gpu.BUILDS

    def without_last_row(q, *rest, right=flydsl.padded_logits):
        logits = right(q, *rest)
        logits[-1] = 0
        return logits

    monkeypatch.setattr(flydsl, "padded_logits", without_last_row)
    assert check(*checks[-1], CPU, detect(GPU).fnuz_window)


@on("gfx950")
def test_opus_compiles_nothing_for_new_sizes(monkeypatch):
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

    kernels = [
        rocm._count_valid_row_entries_kernel,
        rocm._compact_dense_row_to_ragged_kernel,
        rocm._inverse_rope_gptj_kernel,
    ]
    monkeypatch.setattr("vllm_dsv4_rocm.backends.aiter.sparse_prefill._MIN_QUERIES", 64)

    def binaries_after(requests, *shape):
        case = batch_case(attention.sparse_mla, "", requests, 8, *shape)
        assert_pass([(case, aiter_op("sparse_mla", "sparse_mla"))])
        return [sum(len(cache[0]) for cache in k.device_caches.values()) for k in kernels]

    first = binaries_after([(0, 64)], 4, 64)
    assert all(first), first
    # Another width of lists, and odd numbers of tokens, the second of which start at an odd one.
    later = binaries_after([(0, 65), (400, 67)], 128)
    assert later == first, (first, later)


@on("gfx950")
def test_long_gemms_compile_nothing_for_new_lengths():
    from aiter._gpu import BUILDS

    from vllm_dsv4_rocm.backends.aiter import linear

    rng = Rng(CPU)
    tuned = linear.prepare_in_place(detect(GPU), dense.weight(rng, "fp8", 1024, 4096))
    linear.gemm(rng.normal(1024, 4096), tuned, None)
    built = set(BUILDS)
    linear.gemm(rng.normal(700, 4096), tuned, None)
    assert built == BUILDS, BUILDS - built


@on("gfx942")
def test_targets_that_aiter_does_not_serve_give_a_reason():
    assert "not on gfx942" in AITER.unavailable("moe", detect(GPU))
    for name in ("gfx90a", "gfx1201"):
        assert f"not on {name}" in AITER.unavailable("linear", AMD_GPUS[name])


@on("gfx942")
def test_the_linears_are_fused_again_when_aiter_fails_its_check(monkeypatch):
    from vllm_dsv4_rocm.backends.aiter import linear
    from vllm_dsv4_rocm.runtime import selection

    given = dict.fromkeys(settings.BACKEND_CHOICES, "reference")
    given |= {"linear": "auto", "self_check": "0"}
    variables = {settings.variable(flag): value for flag, value in given.items()}
    flags, listed = settings.load(variables | {"VLLM_ROCM_USE_AITER": "1"}), []
    monkeypatch.setattr(linear, "gemm", lambda *args, gemm=linear.gemm: 2 * gemm(*args))
    runtime = selection.build_runtime(
        *(flags, CPU, detect(GPU)),
        lambda runtime: listed.append(runtime.fuses(8, "linear")) or (),
        faster={"linear": "aiter"},
    )
    # The launches that are checked and warmed up are those of the fused layers.
    assert listed == [False, True] and runtime.fuses(8, "linear")


@on("gfx942")
def test_a_tuning_divides_a_family_by_size_and_linears_are_tritons_without_one():
    from aiter._gpu import CALLS

    from vllm_dsv4_rocm.runtime import selection

    given = dict.fromkeys(settings.BACKEND_CHOICES, "reference")
    given |= {"linear": "auto", "mhc": "auto", "self_check": "0"}
    variables = {settings.variable(flag): value for flag, value in given.items()}
    flags = settings.load(variables | {"VLLM_ROCM_USE_AITER": "1"})
    runtime = selection.build_runtime(
        flags, CPU, detect(GPU), faster={"mhc": {8: "triton", ANY: "aiter"}}
    )
    assert runtime.choices["linear"].backend == "triton"
    assert "triton up to 8, aiter above" in runtime.choices["mhc"].reason
    for num_tokens, is_aiters in ((8, False), (9, True)):
        CALLS.clear()
        assert_pass([(tensor_case(mhc.mhc_post, "", num_tokens, 1280), runtime.ops.mhc_post)])
        assert bool(CALLS) == is_aiters


def test_a_missing_aiter_gives_a_reason():
    with mock.patch("importlib.util.find_spec", return_value=None):
        assert AITER.unavailable("mhc", AMD_GPUS["gfx950"]) == "AITER is not installed"


@on("gfx942")
def test_preparing_a_weight_twice_keeps_its_value():
    from vllm_dsv4_rocm.backends.aiter import linear

    weight = dense.weight(Rng(CPU), "fp8", 128, 256)
    expected = weight.dequantize()
    for _ in range(2):
        values, scales = linear.prepare_in_place(detect(GPU), weight)
        assert values.data_ptr() == weight.values.data_ptr()
        assert (values.float() * scales.repeat_interleave(128, 1)).equal(expected)


@pytest.mark.parametrize(("high_throughput", "rows"), [(True, None), (False, [7])])
@on("gfx950")
def test_experts_get_a_total_row_count_or_none(high_throughput, rows, monkeypatch):
    """vLLM's real `apply` runs, down to the function that calls AITER."""

    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

    from vllm_dsv4_rocm.models.layers.aiter.experts import CountedAiterExperts

    x = torch.zeros(7, 256, dtype=torch.bfloat16)
    launch = mock.create_autospec(rocm_aiter_moe.rocm_aiter_fused_experts, return_value=x)
    monkeypatch.setattr(rocm_aiter_moe, "rocm_aiter_fused_experts", launch)
    experts = object.__new__(CountedAiterExperts)
    experts.moe_config = mock.Mock(use_deepep_ht_kernels=high_throughput)
    experts.quant_config, experts._extra_fused_moe_kwargs = mock.Mock(), dict
    counts = torch.tensor([3, 4] if high_throughput else [7])
    experts.apply(
        output=torch.empty_like(x),
        hidden_states=x,
        w1=x,
        w2=x,
        topk_weights=x,
        topk_ids=x,
        activation=None,
        global_num_experts=4,
        expert_map=None,
        a1q_scale=None,
        a2_scale=None,
        workspace13=x,
        workspace2=x,
        apply_router_weight_on_input=False,
        expert_tokens_meta=SimpleNamespace(expert_num_tokens=counts),
    )
    given = launch.call_args.kwargs["num_local_tokens"]
    assert (given if given is None else given.tolist()) == rows
