"""The self-checks that load a layer: vLLM's real classes, over a stand-in for AITER."""

import copy
import dataclasses
import gc
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.emulated import on
from tests.models.aiter.deployment import deployment


def experts_problem(config, spec, runtime):
    from vllm_dsv4_rocm.models.layers.aiter.experts_check import layer_problem

    return layer_problem(config, spec, runtime)


def indexer_problem(config, spec, runtime):
    from vllm_dsv4_rocm.models.layers.aiter.mxfp4_indexer_check import layer_problem

    return layer_problem(config, spec, runtime)


def spread(ranks, changes=None, **parallel):
    """The tiny deployment as the first of several ranks sees it. No other rank exists."""
    config, spec, runtime = deployment(**changes or {})
    config.parallel_config = copy.copy(config.parallel_config)
    vars(config.parallel_config).update(parallel, data_parallel_size=ranks)
    return config, spec, runtime


@on("gfx950")
def test_sound_layers_pass_and_leave_nothing_in_the_config():
    from aiter._gpu import CALLS

    config, spec, runtime = deployment(options={"max_model_len": 300, "max_num_seqs": 2})
    before = repr(config.compilation_config), repr(config.scheduler_config)
    for problem in (experts_problem, indexer_problem):
        assert (found := problem(config, spec, runtime)) is None, found
    assert {"fused_moe", "paged_mxfp4_mqa_logits", "_schedule"} <= set(CALLS), CALLS
    assert not config.compilation_config.static_forward_context
    assert not config.compilation_config.static_all_moe_layers
    assert (repr(config.compilation_config), repr(config.scheduler_config)) == before
    assert config.model_config.max_model_len == 300


def builds_of_check(monkeypatch, *checked):
    """Those of the experts, each as its layer and its rows."""
    from aiter import _gpu

    monkeypatch.setattr(_gpu, "BUILDS", set())
    assert (found := experts_problem(*checked)) is None, found
    builds = [each for each in _gpu.BUILDS if each.startswith("fused_moe")]
    return {tuple(build.removeprefix("fused_moe ").split(" rows ")) for build in builds}


def each_size(*layers, most):
    sizes = [1 << shift for shift in range(most.bit_length())]
    return {(layer, f"{size} uncounted as they are") for layer in layers for size in sizes}


FEW_TOKENS = {"options": {"max_num_batched_tokens": 20}, "n_routed_experts": 18}


@pytest.mark.parametrize(
    ("parallel", "layer"),
    [
        ({}, "18 experts top 6 width 256 inner 128 unmasked"),
        ({"enable_expert_parallel": True}, "9 experts top 6 width 256 inner 256 masked"),
    ],
)
@on("gfx950")
def test_experts_are_checked_as_this_rank_holds_them(parallel, layer, monkeypatch):
    """Up to the 40 rows that two ranks can send."""
    found = builds_of_check(monkeypatch, *spread(2, FEW_TOKENS, **parallel))
    assert found == each_size(layer, most=64), found


@on("gfx950")
def test_redundant_experts_and_a_drafts_own_are_checked(monkeypatch):
    balanced = {"enable_expert_parallel": True, "eplb_config": SimpleNamespace()}
    config, spec, runtime = spread(2, FEW_TOKENS, **balanced)
    config.parallel_config.eplb_config.num_redundant_experts = 4
    config.speculative_config = SimpleNamespace()
    spec = dataclasses.replace(spec, dspark_layers=(0,), dspark_experts=(4, 3))
    layers = [f"{n} width 256 inner 256 masked" for n in ("11 experts top 6", "2 experts top 3")]
    found = builds_of_check(monkeypatch, config, spec, runtime)
    assert found == each_size(*layers, most=64), found


@on("gfx950")
def test_a_later_rank_is_checked_behind_its_own_mask(monkeypatch):
    from aiter import fused_moe

    from vllm_dsv4_rocm.models.layers.aiter import experts_check

    checked = spread(2, FEW_TOKENS, enable_expert_parallel=True)
    second = dataclasses.replace(experts_check.parallel_config(checked[0]), ep_rank=1)
    monkeypatch.setattr(experts_check, "parallel_config", lambda _: second)
    assert (found := experts_problem(*checked)) is None, found

    def from_zero(*args, right=fused_moe.fused_moe, **options):
        return right(*args[:5], args[5].sort(descending=True).values, *args[6:], **options)

    monkeypatch.setattr(fused_moe, "fused_moe", from_zero)
    assert "off the reference" in experts_problem(*checked)


@pytest.mark.parametrize("fault", ["at one size", "past the eighth expert"])
@on("gfx950")
def test_a_fault_of_only_some_kernels_is_found(fault, monkeypatch):
    from aiter import fused_moe

    right, matrix = fused_moe.fused_moe, fused_moe._matrix

    def at_one_size(x, *rest, **options):
        return right(x, *rest, **options) * (2 if 8 < len(x) <= 16 else 1)

    if fault == "at one size":
        monkeypatch.setattr(fused_moe, "fused_moe", at_one_size)
    else:
        monkeypatch.setattr(fused_moe, "_matrix", lambda v, s, e, up: matrix(v, s, e % 8, up))
    found = experts_problem(*deployment(**FEW_TOKENS))
    assert found.startswith("18 experts, batch of 15" if "size" in fault else "18 experts"), found


@on("gfx950")
def test_the_checks_layer_is_freed_without_the_collector(monkeypatch):
    from vllm_dsv4_rocm.models.layers.aiter import experts_check

    storages, load = [], experts_check.loaded_layer

    def watched(*args):
        layer, weights = load(*args)
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in layer.parameters())
        return layer, weights

    monkeypatch.setattr(experts_check, "loaded_layer", watched)
    checked = deployment(**FEW_TOKENS)
    gc.disable()
    try:
        assert experts_problem(*checked) is None
        assert [storage.expired() for storage in storages] == [True] * 4
    finally:
        gc.enable()


@on("gfx950")
def test_experts_behind_mori_are_checked_on_the_mxfp8_rows_that_it_sends(monkeypatch):
    from aiter.ops import quant

    transport = {"enable_expert_parallel": True, "all2all_backend": "mori_high_throughput"}
    over_mori = spread(2, FEW_TOKENS, **transport)
    ((_, rows),) = builds_of_check(monkeypatch, *over_mori)
    assert rows == "64 counted as MXFP8"

    def misscaled(x, right=quant.mx_quant, **options):
        codes, exponents = right(x, **options)
        return codes, (exponents.view(torch.uint8) - 1).view(exponents.dtype)

    monkeypatch.setattr(quant, "mx_quant", misscaled)
    assert "off the reference" in experts_problem(*over_mori)
    assert experts_problem(*spread(2, FEW_TOKENS, enable_expert_parallel=True)) is None


@on("gfx950")
def test_experts_that_aiter_cannot_serve_give_the_reason():
    assert "only FP4" in experts_problem(*deployment("fp8"))
    low_latency = {"enable_expert_parallel": True, "all2all_backend": "deepep_low_latency"}
    assert "low-latency" in experts_problem(*spread(2, **low_latency))


@pytest.mark.parametrize(
    "fault", ["no clamp", "gate and up swapped", "weights unshuffled", "scales unshuffled", "NaN"]
)
@on("gfx950")
def test_faulty_experts_fail(fault, monkeypatch):
    from aiter import fused_moe
    from aiter.ops import shuffle

    swiglu = fused_moe.swiglu
    planted = {
        "no clamp": (fused_moe, "swiglu", lambda gate, up, _: swiglu(gate, up, 0)),
        "gate and up swapped": (fused_moe, "swiglu", lambda a, b, limit: swiglu(b, a, limit)),
        "weights unshuffled": (shuffle, "shuffle_weight", lambda weight, **_: weight),
        "scales unshuffled": (shuffle, "shuffle_scale", lambda scales, *_: scales),
        "NaN": (fused_moe, "swiglu", lambda gate, *_: gate * torch.nan),
    }
    monkeypatch.setattr(*planted[fault])
    found = experts_problem(*deployment(swiglu_limit=10.0))
    assert found and "off the reference" in found, found


@pytest.mark.parametrize(
    ("fault", "phase"),
    [
        ("keys rotated at their last token", "prefill"),
        ("rotation backwards", "prefill"),
        ("pages in reverse", "prefill"),
        ("pages read unshuffled", "prefill"),
        ("another request's pages", "decode"),
        ("an index repeated", "prefill"),
    ],
)
@on("gfx950")
def test_a_faulty_indexer_fails(fault, phase, monkeypatch):
    from aiter import _pages, _rotary
    from aiter.ops import topk
    from aiter.ops.triton.attention import pa_mqa_logits_mxfp4 as paged

    rotate, read, select = _rotary.rotate, _pages.read, topk._select
    logits = paged.paged_mxfp4_mqa_logits

    def late(x, positions, table):
        return rotate(x, positions + 3 * (x.ndim == 2), table)

    def backwards(x, positions, table):
        return rotate(x, positions, torch.cat((table[:, :32], -table[:, 32:]), 1))

    def reversed_pages(cache, head, shuffle, table, count):
        return read(cache, head, shuffle, table.flip(0), count)

    def unshuffled(cache, head, _, table, count):
        return read(cache, head, None, table, count)

    def mixed_up(q, scales, cache, weights, lengths, table, *rest, **options):
        table = table if "query_start_loc" in options else table.roll(1, 0)
        return logits(q, scales, cache, weights, lengths, table, *rest, **options)

    def repeating(logits, starts, ends, indices, *rest):
        select(logits, starts, ends, indices, *rest)
        indices[-1, 1] = indices[-1, 0]

    planted = {
        "keys rotated at their last token": (_rotary, "rotate", late),
        "rotation backwards": (_rotary, "rotate", backwards),
        "pages in reverse": (_pages, "read", reversed_pages),
        "pages read unshuffled": (_pages, "read", unshuffled),
        "another request's pages": (paged, "paged_mxfp4_mqa_logits", mixed_up),
        "an index repeated": (topk, "_select", repeating),
    }
    monkeypatch.setattr(*planted[fault])
    found = indexer_problem(*deployment())
    assert found and found.startswith(f"MXFP4 indexer, {phase}: the indices"), found
