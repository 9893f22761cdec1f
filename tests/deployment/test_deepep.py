"""Every limit of ROCm DeepEP is refused with its cause and its remedy."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest

from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes.deploy import IMAGE

FLASH, PRO = (parse(released.config(name)) for name in ("flash", "pro"))
HT = {"backend": HIGH_THROUGHPUT}


def deployment(**changes):
    sound = deepep.Setup(
        spec=PRO,
        backend=LOW_LATENCY,
        expert_parallel=True,
        dp_size=8,
        tp_size=1,
        max_num_batched_tokens=256,
        architecture="gfx942",
        compute_units=304,
        memory_bytes=192 << 30,
    )
    return dataclasses.replace(sound, **changes)


def shaped(**changes):
    return {"spec": dataclasses.replace(PRO, **changes)}


def check(plan, given):
    deepep.check(plan, deepep.variables(plan, {}) | given)


@pytest.mark.parametrize(
    ("changes", "heap"),
    [
        ({}, "11286884608"),
        ({"spec": FLASH}, "4303364352"),
        (shaped(n_routed_experts=256), "7524589824"),  # As published for DeepSeek-V3.
        ({"dp_size": 4, "tp_size": 4, "architecture": "gfx950"}, "11286884608"),
        (HT | {"max_num_batched_tokens": 8192}, None),
        (HT | {"dp_size": 16}, "2147483648"),
        ({"redundant_experts": 32}, "12227458304"),
        ({"dp_size": 40, "redundant_experts": None}, "11757171456"),  # vLLM adds 16.
        ({"dp_size": 4, "ranks_on_this_node": 4}, "11286884608"),
        ({"dp_size": 16, "ranks_on_this_node": 8}, "11286884608"),
    ],
)
def test_sound_deployments_pass_with_our_variables(changes, heap):
    check(deployment(**changes), {})
    assert deepep.variables(deployment(**changes), {}).get("ROCSHMEM_HEAP_SIZE") == heap


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({"architecture": "gfx1201"}, {}, "not on gfx1201. Use --all2all-backend"),
        ({"architecture": "gfx1151", "dp_size": 1}, {}, "not on gfx1151. Use"),
        ({"dp_size": 1}, {}, "would ignore .* --data-parallel-size of 2"),
        ({"expert_parallel": False}, {}, "would ignore .* --enable-expert-parallel"),
        ({"backend": "deepep_v2"}, {}, "no deepep_v2. Use"),
        ({"dp_size": 5}, {}, "cannot share 384 experts evenly. Choose"),
        (
            {"redundant_experts": 3},
            {},
            "and 3 redundant ones evenly. Set num_redundant_experts to 8",
        ),
        (
            {"dp_size": 40, "redundant_experts": None, "draft": "mtp"},
            {},
            "cannot share the draft's 384 experts",
        ),
        ({"redundant_experts": 232}, {}, "308 workgroups .* 304 compute units"),
        (
            {"dp_size": 16, "redundant_experts": 32},
            {"ROCSHMEM_MAX_NUM_CONTEXTS": "192"},
            "NUM_CONTEXTS=208",
        ),
        (HT | {"spec": FLASH, "dp_size": 2, "redundant_experts": 2}, {}, "one node, not 129"),
        ({"ranks_on_this_node": 4}, {}, "has 4 of the 8 .* Put them all on one node"),
        (HT | {"dp_size": 16, "ranks_on_this_node": 4}, {}, "4 of the 16 .* Give each node 8"),
        ({"dp_size": 6}, {}, "2, 4 or a multiple of 8 ranks, not 6"),
        (shaped(hidden_size=6144), {}, "not 6144. Use --all2all-backend deepep_high"),
        (shaped(num_experts_per_tok=10), {}, "9 experts a token, not 10"),
        ({"dp_size": 2, "max_num_batched_tokens": 255}, {}, "must be even"),
        (
            {"max_num_batched_tokens": 512},
            {},
            "511 batched tokens, not 512.* NVSHMEM_QP_DEPTH to 1026",
        ),
        ({"compute_units": 80}, {}, "192 workgroups .* 80 compute units"),
        ({"moe_backend": "aiter"}, {}, "Drop --moe-backend aiter"),
        ({}, {"ROCSHMEM_HEAP_SIZE": "1073741824"}, "Set ROCSHMEM_HEAP_SIZE=11286884608"),
        ({}, {"ROCSHMEM_HEAP_SIZE": "12G"}, "not a whole number"),
        ({"max_num_batched_tokens": 8192}, {"NVSHMEM_QP_DEPTH": "32768"}, "does not fit this GPU"),
        ({"dp_size": 16}, {"ROCSHMEM_MAX_NUM_CONTEXTS": "32"}, "NUM_CONTEXTS=192"),
        (HT | {"dp_size": 2}, {}, "128 experts a rank on one node, not 192"),
        (HT | {"dp_size": 24}, {}, "power of two .* not 24"),
        (HT | {"dp_size": 16}, {"ROCSHMEM_MAX_NUM_CONTEXTS": "19"}, "CONTEXTS to 20 or more"),
        (HT | shaped(num_experts_per_tok=65), {}, "64 experts a token"),
        (HT, {"VLLM_DEEPEP_BUFFER_SIZE_MB": "64"}, "BUFFER_SIZE_MB to 321"),
    ],
)
def test_each_limit_is_refused(changes, given, message):
    with pytest.raises(SetupError, match=message):
        check(deployment(**changes), given)


@pytest.mark.parametrize("backend", ["allgather_reducescatter", "mori_low_latency"])
def test_other_backends_need_no_deepep(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    assert deepep.check(deployment(backend=backend, architecture="gfx90a"), {}) is None
    assert deepep.check_library(backend) is None


@pytest.mark.parametrize(
    ("library", "aiter_build", "message"),
    [
        (None, False, f"does not import .*`docker build -t {IMAGE} --target deepep .`"),
        (SimpleNamespace(Buffer=lambda explicitly_destroy: None), True, "--aiter-moe"),
        (SimpleNamespace(Buffer=lambda group: None), False, "too old"),
    ],
)
def test_a_wrong_build_is_refused(library, aiter_build, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", library)
    monkeypatch.setitem(sys.modules, "deep_ep_cpp", SimpleNamespace(AITER_MOE=aiter_build))
    with pytest.raises(SetupError, match=message):
        deepep.check_library(LOW_LATENCY)
