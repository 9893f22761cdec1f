"""Real tensor-parallel ranks that share the indexer's rows and a long step's tokens."""

import collections

import pytest

from tests.agreement import assert_agrees
from tests.harness import TWO_LAYERS, Engine, prompt
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = pytest.mark.cpu

REPLY = 6
# The short ones decode beside the long one's chunks, of which none divides by the ranks.
PROMPTS = [prompt(3, 1), prompt(70, 2), prompt(401)]
SHARED = {settings.variable(flag): "1" for flag in ("share_indexer", "share_tokens")}
DSPARK = {"method": "dspark", "num_speculative_tokens": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 1}
CALLS = collections.Counter()


def count_collectives(worker):
    collectives = worker.get_model().runtime.collectives

    def counting(name, function):
        return lambda x: CALLS.update([(name, str(x.dtype))]) or function(x)

    for name in ("reduce_scatter", "all_gather"):
        setattr(collectives, name, counting(name, getattr(collectives, name)))


def counts(_):
    return dict(CALLS)


def serve(llm):
    llm.collective_rpc(count_collectives)
    return score(llm, PROMPTS, REPLY), llm.collective_rpc(counts)


@pytest.mark.parametrize(
    ("draft", "changes", "options"),
    [
        (None, {}, {"tensor_parallel_size": 2}),
        *(
            pytest.param(*row, marks=pytest.mark.full)
            for row in (
                ("dspark", {}, {"tensor_parallel_size": 2, "speculative_config": DSPARK}),
                ("mtp", {}, {"tensor_parallel_size": 2, "speculative_config": MTP}),
                (
                    None,
                    {"o_groups": 4},
                    {"tensor_parallel_size": 4, "enable_expert_parallel": True},
                ),
                (None, {}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
            )
        ),
    ],
    ids=["TP2", "DSpark", "MTP", "TP4 with expert parallelism", "PP2"],
)
def test_shared_steps_agree_with_transformers(checkpoint, draft, changes, options):
    folder = checkpoint(draft=draft, **TWO_LAYERS | {"index_topk": 16} | changes)
    engine = Engine(serve, folder, env=SHARED, max_num_batched_tokens=151, **options)
    results, (first, second, *_) = engine.result()
    assert_agrees(folder, results, REPLY)
    assert first == second
    assert first["all_gather", "torch.int32"] and first["reduce_scatter", "torch.bfloat16"]
