"""The start-up self-check, with a wrong kernel planted."""

import dataclasses

import pytest

from dsv4_kernels.cases import QUICK_CASES, Rng, dense
from dsv4_kernels.cases.served import Launch
from dsv4_kernels.device import adapt
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS
from tests.backends.idle import IDLE_FLYDSL
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import selection
from vllm_dsv4_rocm.runtime.state import Choice


@pytest.fixture
def planted(monkeypatch):
    """Our mHC, with its output 3% too large."""
    op = OPS["mhc_post"]
    wrong = dataclasses.replace(op, triton=lambda gpu, *args: op.triton(gpu, *args) * 1.03)
    monkeypatch.setitem(OPS, "mhc_post", wrong)


def build(device, launches=(), check_layers=lambda runtime: runtime, **flags):
    """As on a GPU, with every family but mHC left to its reference."""
    given = dict.fromkeys(settings.BACKEND_CHOICES, "reference") | {"mhc": "auto"} | flags
    gpu = adapt(AMD_GPUS["gfx90a"], device)
    return selection.build_runtime(
        settings.load({settings.variable(flag): value for flag, value in given.items()}),
        device,
        gpu,
        lambda _: launches,
        check_layers=check_layers,
    )


def test_every_op_is_checked():
    assert {case.op for case in QUICK_CASES} == set(OPS)


def test_a_right_kernel_is_kept(device):
    runtime = build(device)
    assert runtime.choices["mhc"].backend == "triton"
    assert selection.results(runtime) == dict.fromkeys(runtime.choices, "skipped") | {
        "mhc": "passed"
    }


def library(mhc_post):
    """A backend that `auto` prefers to Triton."""
    return dataclasses.replace(
        BACKENDS["triton"], name="library", preference=9, ops=lambda *_: {"mhc_post": mhc_post}
    )


def test_a_library_that_fails_is_reported_as_a_fall_back(device, monkeypatch):
    right = OPS["mhc_post"].reference
    monkeypatch.setitem(BACKENDS, "library", library(lambda *args: right(*args) * 1.03))
    runtime = build(device)
    assert runtime.choices["mhc"].backend == "triton"
    assert selection.results(runtime)["mhc"] == "fell_back"


def test_so_is_one_that_fails_in_a_layer(device, monkeypatch):
    def check_layers(runtime):
        if runtime.choices["mhc"].backend == "triton":
            return runtime
        choices = runtime.choices | {"mhc": Choice("triton", "it failed in a layer")}
        return dataclasses.replace(runtime, choices=choices)

    monkeypatch.setitem(BACKENDS, "library", library(OPS["mhc_post"].reference))
    assert selection.results(build(device, check_layers=check_layers))["mhc"] == "fell_back"


def test_auto_stops_start_up_rather_than_serve_the_references(planted, device):
    with pytest.raises(SetupError, match=r"self-check on mhc_post.* VLLM_DSV4_ROCM_MHC=reference"):
        build(device)
    assert build(device, mhc="reference").ops.mhc_post is OPS["mhc_post"].reference


def test_an_explicit_choice_stops_start_up(planted, device):
    with pytest.raises(SetupError, match=r"_MHC=triton cannot be used: .* Choose auto, reference"):
        build(device, mhc="triton")


def test_the_check_can_be_switched_off(planted, device):
    runtime = build(device, self_check="0")
    (row,) = (row for row in runtime.rows() if row[0] == "mhc")
    assert row[1] == "triton" and "not checked, as VLLM_DSV4_ROCM_SELF_CHECK=0" in row[2]
    assert selection.results(runtime)["mhc"] == "skipped"


def test_flydsl_is_refused_by_name_on_other_gpus(device):
    with pytest.raises(SetupError, match=r"_KV_INSERT=flydsl .* gfx942 and gfx950, not gfx90a"):
        build(device, kv_insert="flydsl")


def test_flydsl_is_checked_whatever_the_flag_says(device, monkeypatch):
    monkeypatch.setitem(BACKENDS, "flydsl", IDLE_FLYDSL)
    with pytest.raises(SetupError, match="flydsl failed the self-check on kv_insert"):
        build(device, kv_insert="flydsl", self_check="0")


def test_a_fault_in_fp8_alone_names_the_flag_that_avoids_it(device, monkeypatch):
    op = OPS["linear"]
    wrong = dataclasses.replace(
        op, triton=lambda gpu, *args: op.triton(gpu, *args) * (1.03 if args[-1] is True else 1)
    )
    monkeypatch.setitem(OPS, "linear", wrong)
    args = dense.linear(Rng(device), "fp8", 20, 128, 128).args[:-1]
    in_16_bits, in_fp8 = ([Launch("linear", (*args, x), frozenset(), 20)] for x in (False, True))
    flags = {"mhc": "reference", "linear": "auto"}
    assert build(device, in_16_bits, **flags).choices["linear"].backend == "triton"
    with pytest.raises(SetupError, match=r"self-check on linear.*_FP8_ACTIVATIONS=0 serves"):
        build(device, in_fp8, **flags)
