"""Whatever shares its steps, a request leaves the cache bytes that it would leave alone.

The references save states before they read any, so only the Triton kernels can show a launch that
reads what it has yet to write.
"""

import collections

import pytest

from tests.conftest import HAS_GPU
from tests.harness import TIMEOUT, TWO_LAYERS, in_engine
from tests.models import cache_bytes
from vllm_dsv4_rocm import settings

WRITERS = ("kv_insert", "compressor")
DRAFTS = {
    "ngram": {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2},
    "dspark": {"num_speculative_tokens": 3},
}
EVENTS = ("hits", "cuts", "preemptions", "accepted drafts", "rejected drafts")
CACHES = ("swa_cache", "attn", "k_cache", "state_cache")


def scenario(llm, seeds, shared_blocks):
    llm.apply_model(cache_bytes.make_exact)
    engine = cache_bytes.Watched(llm)
    outcomes = [engine.compare(*cache_bytes.traffic(seed, shared_blocks)) for seed in seeds]
    for manager in engine.scheduler.kv_cache_manager.coordinator.single_type_managers:
        manager.same_step_hits = True
    return outcomes, engine.compare(*cache_bytes.traffic(seeds[0], shared_blocks))


def run(folder, method, families, seeds):
    # DSpark gives the last block of a hit back.
    shared_blocks = 2 if method == "dspark" else 1
    accepting = {"rejection_sample_method": "synthetic"}
    accepting["synthetic_acceptance_rates"] = [0.6, 0.4, 0.2]
    outcomes, unguarded = in_engine(
        scenario,
        folder,
        seeds,
        shared_blocks,
        env={settings.variable(family): "triton" for family in families},
        speculative_config={"method": method} | DRAFTS[method] | accepting,
        max_num_batched_tokens=256 * shared_blocks + 24,
        async_scheduling=False,
        timeout=TIMEOUT * len(seeds),
    )
    assert [line for outcome in outcomes for line in outcome.differences] == []
    seen = sum((outcome.seen for outcome in outcomes), collections.Counter())
    assert [name for name in (*EVENTS, *CACHES) if not seen[name]] == []
    # A GPU runs so few programs at once, and the write then comes first.
    if not HAS_GPU:
        first = 64 * shared_blocks
        assert {line.partition(":")[0] for line in unguarded.differences} == {
            f"model.layers.0.attn, row {first}",
            f"model.layers.0.attn.indexer.k_cache, row {first}",
        }


def test_with_the_kernels_that_write_and_not_without_the_wait_for_a_step(checkpoint):
    run(checkpoint("bf16", **TWO_LAYERS), "ngram", WRITERS, seeds=[0])


@pytest.mark.full
def test_with_dspark_and_on_a_gpu_with_every_kernel(checkpoint):
    """With every kernel, the interpreter takes over a quarter of an hour for one seed."""
    folder = checkpoint("bf16", "dspark", **TWO_LAYERS)
    families = settings.BACKEND_CHOICES if HAS_GPU else WRITERS
    run(folder, "dspark", families, seeds=range(1, 21 if HAS_GPU else 3))
