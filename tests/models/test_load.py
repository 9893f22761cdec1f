"""A short form of tools/load_test.py."""

from tests.conftest import HAS_GPU
from tests.harness import in_engine
from tools import load_test


def test_mixed_load_with_aborts_and_preemption(checkpoint):
    """Only a GPU compiles and counts memory here. tests/amd watches compilation for AMD."""
    folder = checkpoint(num_hidden_layers=2, compress_ratios=[4, 128], num_hash_layers=1)
    report = in_engine(
        load_test.run,
        folder,
        12,
        100,
        32,
        enforce_eager=not HAS_GPU,
        async_scheduling=False,
        max_model_len=384,
        max_num_batched_tokens=48,
        num_gpu_blocks_override=56,
    )
    assert report.finished + report.aborted == 12
    assert not report.problems(load_test.TINY_DIFFERENCE), report
    # Neither a draft nor a long step fits in so short a test, and the report must say so.
    assert report.problems(load_test.TINY_DIFFERENCE, drafts=True, long_steps=True) == [
        "no drafted token was verified",
        "no step had 1024 tokens",
    ]
