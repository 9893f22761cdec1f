"""The graphs that an engine on ROCm gets by default."""

import itertools

from tests.emulated import on
from vllm_dsv4_rocm.checkpoint import released


def engine_config(monkeypatch, **options):
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    monkeypatch.delenv("VLLM_USE_BREAKABLE_CUDAGRAPH", raising=False)
    return UnstartedEngine(released.config("flash"), {"max_num_seqs": 2} | options).config


@on("gfx942")
def test_every_step_of_up_to_2048_tokens_has_a_piecewise_graph(monkeypatch):
    graphs = engine_config(monkeypatch).compilation_config
    sizes = graphs.prefill_cudagraph_capture_token_sizes
    assert graphs.use_breakable_cudagraph and graphs.cudagraph_mode.has_piecewise_cudagraphs()
    assert sizes[-1] == 2048 and len(sizes) < 40
    assert all(b - a <= max(8, a / 4) for a, b in itertools.pairwise(sizes))
    # `plan` counts these.
    assert set(sizes) <= set(graphs.cudagraph_capture_sizes)


@on("gfx942")
def test_the_users_sizes_and_vllms_own_class_are_left_alone(monkeypatch):
    for options in (
        {"compilation_config": {"max_cudagraph_capture_size": 64}},
        {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
        {"max_num_batched_tokens": 500},
        {"block_size": 512},
    ):
        graphs = engine_config(monkeypatch, **options).compilation_config
        assert graphs.max_cudagraph_capture_size <= 512, options
