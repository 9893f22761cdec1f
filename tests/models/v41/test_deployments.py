"""V4.1 over several engines, against one engine that serves alone."""

import functools
import importlib.util

import pytest

from tests.deployment.stand_in import WITH_STAND_IN
from tests.harness import Engine, in_engine, results
from tests.models import test_expert_parallel as dispatching
from tests.models import test_pairs as pairs
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score
from vllm_dsv4_rocm.toolkit.servers import free_port

pytestmark = [pytest.mark.cpu, pytest.mark.full, pytest.mark.xdist_group("v4.1 deployments")]

EXACT = {"swa_bounded_replay": False}


def scores(llm, texts):
    return [each.logprobs for each in score(llm, texts, 1)]


@pytest.fixture
def folder(checkpoint):
    return checkpoint(draft="dspark", model="v4.1")


def assert_as_alone(folder, served, reply):
    """Prompts and replies are judged apart, so that a long prompt cannot hide a bad decode."""
    alone = in_engine(scores, folder, [each.tokens for each in served], **EXACT)
    for each, expected in zip(served, alone, strict=True):
        errors = (each.logprobs - expected[:-1][-len(each.logprobs) :]).abs()
        assert max(errors.mean(), errors[-reply:].mean()) < MEAN_ERROR


@pytest.mark.parametrize(("backend", "peers"), [(LOW_LATENCY, 1), (HIGH_THROUGHPUT, 2)])
def test_over_deepep(folder, backend, peers):
    env = WITH_STAND_IN | {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(free_port())}
    rank_of = functools.partial(
        Engine, dispatching.on_one_rank, folder, tensor_parallel_size=peers,
        max_num_batched_tokens=128, enable_expert_parallel=True, all2all_backend=backend, **EXACT,
    )  # fmt: skip
    engines = [
        rank_of(prompts, env=env | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)})
        for rank, prompts in enumerate(dispatching.PROMPTS)
    ]
    (first, (module, _), _), (second, *_) = results(engines)
    assert module.endswith("deepep_ll" if backend == LOW_LATENCY else "deepep_ht")
    assert_as_alone(folder, first + second, dispatching.REPLY)


@pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs nixl")
@pytest.mark.parametrize("replays", [False, True])
def test_a_prompt_of_odd_length_moves_over_nixl(folder, replays, tmp_path):
    """Its last token is half of a pair, whose state must move too."""
    assert len(pairs.MOVED) % 2
    options = {"swa_bounded_replay": replays, "disable_log_stats": False}
    engines = []
    for scenario, role, last in (
        (pairs.consume, "kv_consumer", 0),
        (pairs.produce, "kv_producer", 1),
    ):
        connector, env = pairs.nixl(role, ())
        engines.append(Engine(scenario, folder, tmp_path, last, env=env, **options | connector))
    (arrived, served), _ = results(engines)
    assert arrived >= 128
    assert_as_alone(folder, [served], pairs.REPLY)
