"""Dual-batch overlap on emulated GPUs: one engine serves the same requests in halves, and whole."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.agreement import assert_agrees
from tests.amd import spread
from tests.amd.served import SHORT, binaries_built
from tests.harness import prompt
from tests.models import draft_inputs
from tools.data_parallel import MEAN_DIFFERENCE
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = pytest.mark.cpu

REPLY, FORCED = 5, 77
# The first step cuts the second request of the first rank, an odd number of tokens in. The other
# rank's second half is then all padding.
PROMPTS = [[prompt(9, 1), prompt(125)], [prompt(13, 2), prompt(6, 3)]]
DRAFTED = {"mtp": 2, "dspark": 6}
THRESHOLDS = {"dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2}


def watch(worker):
    """Note what kinds of halves run, and put the experts into the transport's trace."""
    from vllm.v1.worker.ubatching import dbo_enabled

    from vllm_dsv4_rocm.models.layers import modular_experts

    runner, worker.halves = worker.model_runner.ubatch_runner, set()
    prepare = runner.prepare

    def noting(batch, block_tables, slots, step, *args, **kwargs):
        state = prepare(batch, block_tables, slots, step, *args, **kwargs)
        cut = state.slices[1].token_slice.start
        if cut >= batch.num_tokens:
            worker.halves.add("padding")
        elif cut not in batch.query_start_loc_np:
            worker.halves.add("cut")
        if step.cg_mode.name == "FULL":
            worker.halves.add("graph")
        return state

    def traced(apply):
        def call(*args, **kwargs):
            if dbo_enabled():
                deep_ep.trace("experts")
            return apply(*args, **kwargs)

        return call

    runner.prepare = noting
    if deep_ep := sys.modules.get("deep_ep"):
        deep_ep.TRACE.clear()
        for experts in (modular_experts.StandardExperts, modular_experts.BatchedExperts):
            experts.apply = traced(experts.apply)


def stop_splitting(worker):
    """Gives the kinds of halves so far, and the trace."""
    vars(worker.model_runner.parallel_config).update(dict.fromkeys(THRESHOLDS, sys.maxsize))
    halves, worker.halves = worker.halves, set()
    return halves, list(getattr(sys.modules.get("deep_ep"), "TRACE", ()))


def both_ways(llm, rank=0):
    def serve():
        scores = score(llm, PROMPTS[rank], REPLY, allowed_token_ids=[FORCED])
        return scores, llm.collective_rpc(draft_inputs.taken)[0]

    llm.collective_rpc(watch)
    llm.collective_rpc(draft_inputs.watch)
    before, split = binaries_built(), serve()
    halves, trace = llm.collective_rpc(stop_splitting)[0]
    whole = serve()
    assert not llm.collective_rpc(stop_splitting)[0][0]
    built = binaries_built() - before
    return SimpleNamespace(split=split, whole=whole, halves=halves, trace=trace, built=built)


def overlapped_experts(trace):
    """How often a half's experts ran with the other's rows under way, and how often in all."""
    pending, overlapped, total = set(), 0, 0
    for what, thread in trace:
        if what == "sent":
            pending.add(thread)
        elif what == "arrived":
            pending.discard(thread)
        else:
            assert thread not in pending
            overlapped, total = overlapped + bool(pending), total + 1
    return overlapped, total


def differences(seen):
    pairs = zip(seen.split[0], seen.whole[0], strict=True)
    return torch.cat([(half.logprobs - whole.logprobs).abs() for half, whole in pairs])


def assert_same_bits(seen):
    """In the scores, and in what the draft is given."""
    assert differences(seen).max() == 0
    assert seen.split[1] == seen.whole[1]


def options(draft):
    rows = 1 + DRAFTED.get(draft, 0)
    speculation = draft and {"method": draft, "num_speculative_tokens": DRAFTED[draft]}
    graphs = spread.decode_graphs(2 * rows)
    return THRESHOLDS | {
        "enable_dbo": True,
        "speculative_config": speculation,
        "compilation_config": graphs,
        "async_scheduling": None,
    }


V41 = {"model": "v4.1", "index_topk": 16, "candidate_topk_blocks": 4}
ALL_GATHER = "allgather_reducescatter"
CASES = {
    "V4.1, low latency, DSpark": (V41, LOW_LATENCY, "dspark", False),
    "V4.1, high throughput": (V41, HIGH_THROUGHPUT, None, False),
    "V4, high throughput, MTP": (SHORT, HIGH_THROUGHPUT, "mtp", False),
    "V4, all-gather, DSpark": (SHORT, ALL_GATHER, "dspark", False),
    "V4, low latency, assembly": (SHORT, LOW_LATENCY, None, True),
}


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_halves_score_as_whole_steps(checkpoint, case):
    changes, backend, draft, as_assembly = CASES[case]
    folder, env = checkpoint(draft=draft, **changes), {} if as_assembly else spread.on_references()
    chosen = options(draft) | {"kernel_config": {"enable_jit_warmup": as_assembly}}
    ranks = spread.two_ranks(both_ways, folder, backend=backend, env=env, **chosen)
    graphs = set() if backend == HIGH_THROUGHPUT else {"graph"}
    assert ranks[0].halves | ranks[1].halves == {"cut", "padding", *graphs}
    for seen in ranks:
        if as_assembly:  # A kernel's order of sums follows the height of its batch.
            assert differences(seen).mean() < MEAN_DIFFERENCE
            assert not seen.built, "a half's unaligned views need no binary of their own"
        else:
            assert_same_bits(seen)
        if backend != ALL_GATHER:
            overlapped, total = overlapped_experts(seen.trace)
            assert overlapped == total > 0
    if changes is SHORT:
        assert_agrees(folder, ranks[0].split[0] + ranks[1].split[0], REPLY)


@pytest.mark.full
def test_with_tensor_parallelism_alone(checkpoint):
    """There the halves take turns at every all-reduce, between a layer's picks and their use."""
    folder, env = checkpoint(**V41), spread.on_references()
    eager = options(None) | {"enforce_eager": True, "tensor_parallel_size": 2}
    seen = spread.engine(both_ways, folder, env=env, **eager).result()
    assert "cut" in seen.halves
    assert_same_bits(seen)
