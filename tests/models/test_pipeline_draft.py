"""DSpark on the last stage of a pipeline gets the states that it gets on one rank."""

import pytest

from tests.harness import in_engine, prompt
from tests.models import draft_inputs
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = [pytest.mark.cpu, pytest.mark.full]


def drafts(worker):
    return worker.model_runner.req_states.draft_tokens.tolist()


def prefill(llm):
    llm.collective_rpc(draft_inputs.watch)
    score(llm, [prompt(150)], 1)
    return llm.collective_rpc(draft_inputs.taken)[-1], llm.collective_rpc(drafts)[-1]


@pytest.mark.parametrize(("model", "partition"), [("v4", "3,1"), ("v4.1", "3,2")])
def test_two_stages_match_one(checkpoint, model, partition):
    """The draft reads the first stage's output, a state within it, and one of the second's."""
    folder = checkpoint(draft="dspark", model=model)
    options = {
        "speculative_config": {"method": "dspark", "num_speculative_tokens": 5},
        "swa_bounded_replay": False,
    }
    env = {"VLLM_PP_LAYER_PARTITION": partition}
    given, drafted = in_engine(prefill, folder, pipeline_parallel_size=2, env=env, **options)
    expected, expected_drafts = in_engine(prefill, folder, **options)
    assert len(given) == 150 and given == expected
    assert drafted == expected_drafts and any(map(any, drafted))
