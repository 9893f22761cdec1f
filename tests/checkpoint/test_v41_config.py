"""V4.1's config.json: who lends what to whom, and patterns that no model could have."""

import pytest

from vllm_dsv4_rocm.checkpoint import generations, released, tiny
from vllm_dsv4_rocm.errors import SetupError


def test_the_release_has_its_published_sources_and_tables():
    spec = generations.parse(released.HUB_IDS["deepseek-ai/DeepSeek-V4.1-Flash"]())
    assert (spec.model_type, spec.block_size, spec.draft) == ("deepseek_v41", 128, "dspark")
    sources = {i: tuple(spec.layers[i].sources.values()) for i in (1, 7, 14, 20, 23, 36, 39)}
    assert sources == {
        1: (None, None, None),
        7: (2, 2, None),
        14: (14, 14, None),
        20: (20, 20, 20),
        23: (20, 20, None),
        36: (20, 36, 20),
        39: (20, 36, None),
    }
    primes = [prime for table in spec.engram.primes.values() for prime in table]
    assert primes[0] == 16_000_057 and len(set(primes)) == 48


@pytest.mark.parametrize(
    "changes",
    [
        {"compress_ratios": [0, 4, 4, 1, 1]},
        {"kv_source_layer_ids": [1]},
        {"index_source_layer_ids": [2, 3]},
        {"candidate_source_layer_id": 1},
        {"candidate_block_size": 6},
        {"candidate_topk_blocks": 4},
        {"engram_num_embeddings": [10]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_refusal_names_its_key(changes):
    config = tiny.config(model="v4.1")
    config["text_config"] |= changes
    with pytest.raises(SetupError, match=next(iter(changes))):
        generations.parse(config)


def test_a_pipeline_may_not_part_a_layer_from_its_sources():
    spec = generations.parse(tiny.config(model="v4.1"))
    spec.check_stage(3, 5)
    with pytest.raises(SetupError, match=r"Layer 4 reads .* layer 3.*VLLM_PP_LAYER_PARTITION"):
        spec.check_stage(4, 5)
