"""Speculative decoding with both drafts: eager on a CPU, and under graphs on a GPU.

Random drafts are never accepted, so vLLM's synthetic sampler accepts them by lot. The target
still has to score whatever was accepted, and to forget whatever was not.
"""

import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.agreement import assert_agrees
from tests.conftest import HAS_GPU
from tests.harness import TWO_LAYERS, Engine, prompt
from tests.marks import full_unless
from tests.models import plain_drafts
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import Scored, score

DRAFTED = {"mtp": 2, "dspark": 6}
REPLY = 36
# The replies cross a C128 row, and then a block at which the indexer starts to discard.
PROMPTS = [prompt(length, length) for start in (110, 238) for length in range(start, start + 4)]
PROBES = [prompt(20, 1), prompt(300, 2)]


def speculate(llm, round_):
    """Half greedy and half sampled. Also each step's first position and accepted length."""
    from vllm import SamplingParams

    engine, done, steps, reached = llm.llm_engine, {}, [], {}
    for i, tokens in enumerate(PROMPTS):
        params = SamplingParams(
            max_tokens=REPLY,
            temperature=(i + round_) % 2,
            seed=8 * round_ + i,
            logprobs=0,
            ignore_eos=True,
            detokenize=False,
        )
        engine.add_request(f"{round_} {i}", {"prompt_token_ids": tokens}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            (reply,), name = output.outputs, output.request_id
            tokens = [*output.prompt_token_ids, *reply.token_ids]
            if name in reached and not output.finished:
                steps.append((reached[name] - 1, len(tokens) - reached[name] - 1))
            reached[name] = len(tokens)
            pairs = zip(reply.logprobs, reply.token_ids, strict=True)
            done[name] = Scored(tokens, torch.tensor([row[id_].logprob for row, id_ in pairs]))
    return list(done.values()), steps


def first_proposal(llm, draft, tokens):
    """The target's first token, and what the draft's heads then return."""
    seen = {}

    def recording(name):
        def call(*args, **kwargs):
            result = getattr(type(draft), name)(draft, *args, **kwargs)
            seen.setdefault(name, result.float().cpu())
            return result

        return call

    names = [
        n for n in ("compute_logits", "compute_draft_logits", "markov_bias") if hasattr(draft, n)
    ]
    vars(draft).update({name: recording(name) for name in names})
    (scored,) = score(llm, [tokens], 2, whole=False)
    for name in names:
        delattr(draft, name)
    return scored.tokens[:-1], seen


def scenario(llm, probe):
    (draft,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.model)
    rounds = [speculate(llm, round_) for round_ in range(2)]
    replies = [scored for some, _ in rounds for scored in some]
    return SimpleNamespace(
        module=type(draft).__module__,
        replies=replies,
        steps=[step for _, some in rounds for step in some],
        plain=score(llm, [scored.tokens for scored in replies], 1),
        proposals=[first_proposal(llm, draft, tokens) for tokens in PROBES if probe],
    )


def start(folder, method, graphs):
    count = DRAFTED[method]
    speculation = {
        "method": method,
        "num_speculative_tokens": count,
        "draft_sample_method": "probabilistic" if method == "dspark" else "greedy",
        "rejection_sample_method": "synthetic",
        # Every accepted length is equally likely.
        "synthetic_acceptance_rates": [(count - i) / (count + 1) for i in range(count)],
    }
    return Engine(
        scenario,
        folder,
        not graphs,
        speculative_config=speculation,
        enforce_eager=not graphs,
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"} if graphs else None,
        async_scheduling=graphs,
    )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            method, marks=[pytest.mark.xdist_group(method), *full_unless(method == "dspark")]
        )
        for method in DRAFTED
    ],
)
def run(request, checkpoint):
    method = request.param
    folder = checkpoint(draft=method, **TWO_LAYERS)
    engines = [start(folder, method, graphs) for graphs in (False, True)[: 1 + HAS_GPU]]
    return method, folder, [engine.result() for engine in engines], engines[-1].log


def test_our_draft_class_serves(run):
    method, _, results, log = run
    assert {result.module for result in results} == {f"vllm_dsv4_rocm.models.v4.{method}"}
    assert ("CUDA graphs (FULL)" in log) == HAS_GPU


def test_every_accepted_length_occurs_at_every_remainder(run):
    method, _, results, _ = run
    for result in results:
        wanted = set(itertools.product(range(4), range(DRAFTED[method] + 1)))
        assert {(position % 4, accepted) for position, accepted in result.steps} == wanted
        # A C128 row was completed by an accepted token, and by one that was then rejected.
        ends = [(127 - p % 128, n) for p, n in result.steps if 127 - p % 128 <= DRAFTED[method]]
        assert {distance <= accepted for distance, accepted in ends if distance} == {True, False}


def test_the_target_scores_as_in_plain_decoding(run):
    _, folder, results, _ = run
    for result in results:
        assert_agrees(folder, result.replies, REPLY)
        for reply, plain in zip(result.replies, result.plain, strict=True):
            assert (reply.logprobs - plain.logprobs[-REPLY - 1 : -1]).abs().median() < MEAN_ERROR


def test_the_drafts_logits_match_plain_pytorch(run):
    method, folder, (eager, *_), _ = run
    for tokens, seen in eager.proposals:
        if method == "mtp":
            actual, expected = seen["compute_logits"], plain_drafts.mtp(folder, tokens)
        else:
            actual = seen["compute_draft_logits"]
            expected = plain_drafts.dspark(folder, tokens, DRAFTED[method])
            bias = plain_drafts.markov_bias(folder, tokens[-1:])
            torch.testing.assert_close(seen["markov_bias"], bias, atol=2**-10, rtol=2**-7)
        assert actual.shape == expected.shape and expected.std() > 0.5
        assert (actual - expected).abs().mean() < MEAN_ERROR


def keep_draft_states(worker):
    worker.drafts = []
    draft = worker.model_runner.speculator.model
    draft.register_forward_hook(lambda *call: worker.drafts.append(call[-1].float().tolist()))


def kept_draft_states(worker):
    return worker.drafts


def draft_states_by_rank(llm):
    llm.collective_rpc(keep_draft_states)
    score(llm, [prompt(20)], 2, whole=False)
    return llm.collective_rpc(kept_draft_states)


@pytest.mark.cpu
def test_a_draft_is_summed_over_its_targets_ranks_whatever_its_config_says(checkpoint):
    speculation = {"method": "dspark", "num_speculative_tokens": 5, "draft_tensor_parallel_size": 1}
    engine = Engine(
        draft_states_by_rank,
        checkpoint(draft="dspark", **TWO_LAYERS),
        speculative_config=speculation,
        tensor_parallel_size=2,
        enable_expert_parallel=True,
    )
    first, second = engine.result()
    assert first and first == second
    assert "No effect on vllm-dsv4-rocm's model: draft_tensor_parallel_size" in engine.log
