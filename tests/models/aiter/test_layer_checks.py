"""The self-checks that load a layer: vLLM's real classes, over a stand-in for AITER."""

import copy

import pytest
import torch

from tests.emulated import on
from tests.models.aiter.deployment import deployment


def experts_problem(config, spec, runtime):
    from vllm_dsv4_rocm.models.layers.aiter.experts_check import layer_problem

    return layer_problem(config, spec, runtime)


def indexer_problem(config, spec, runtime):
    from vllm_dsv4_rocm.models.layers.aiter.mxfp4_indexer_check import layer_problem

    return layer_problem(config, spec, runtime)


def spread(ranks, **parallel):
    """The tiny deployment as the first of several ranks sees it. No other rank exists."""
    config, spec, runtime = deployment()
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


@pytest.mark.parametrize("expert_parallel", [False, True])
@on("gfx950")
def test_experts_are_checked_as_this_rank_holds_them(expert_parallel, monkeypatch):
    from aiter import _gpu

    monkeypatch.setattr(_gpu, "BUILDS", set())
    found = experts_problem(*spread(2, enable_expert_parallel=expert_parallel))
    assert found is None, found
    # Expert parallelism keeps whole experts behind a mask. Otherwise each rank has half of each.
    held = "inner 256 masked" if expert_parallel else "inner 128 unmasked"
    assert _gpu.BUILDS and all(held in build for build in _gpu.BUILDS), _gpu.BUILDS


@on("gfx950")
def test_experts_behind_mori_are_checked_on_the_mxfp8_rows_that_it_sends(monkeypatch):
    from aiter.ops import quant

    over_mori = spread(2, enable_expert_parallel=True, all2all_backend="mori_high_throughput")
    assert (found := experts_problem(*over_mori)) is None, found

    def misscaled(x, right=quant.mx_quant, **options):
        codes, exponents = right(x, **options)
        return codes, (exponents.view(torch.uint8) - 1).view(exponents.dtype)

    monkeypatch.setattr(quant, "mx_quant", misscaled)
    assert "off the reference" in experts_problem(*over_mori)
    assert experts_problem(*spread(2, enable_expert_parallel=True)) is None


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
