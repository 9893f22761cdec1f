"""An engine on the first layers of a released checkpoint's names and shapes."""

import pytest

from tests import published
from tests.harness import in_engine, prompt
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score


def generate(llm):
    return score(llm, [prompt(200)], 4)[0]


@pytest.mark.gpu
def test_160_experts_load_and_generate(tmp_path):
    published.write_hollow(tmp_path, 4)
    scored = in_engine(generate, tmp_path, skip_tokenizer_init=True)
    # Every weight is zero, so every token is equally likely.
    assert scored.logprobs.neg().exp().tolist() == pytest.approx([129280] * 203, rel=1e-3)
