"""The headers of a released checkpoint, from the reference material beside the repository."""

import runpy

import pytest

from tests.engine.harness import SHARED, in_engine, prompt
from vllm_dsv4_rocm.scoring import score

HOLLOW = SHARED / "checkpoints/hollow.py"
pytestmark = pytest.mark.skipif(not HOLLOW.exists(), reason="needs ../shared/checkpoints")


def generate(llm):
    return score(llm, [prompt(200)], 4)[0]


@pytest.mark.gpu
def test_160_experts_load_and_generate(tmp_path):
    runpy.run_path(str(HOLLOW))["write"](tmp_path, 4)
    scored = in_engine(generate, tmp_path, skip_tokenizer_init=True)
    # Every weight is zero, so every token is equally likely.
    assert scored.logprobs.neg().exp().tolist() == pytest.approx([129280] * 203, rel=1e-3)
