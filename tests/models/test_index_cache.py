"""IndexCache: some of V4's C4 layers take the rows that an earlier one chose."""

import pytest
import torch

from tests.harness import Engine, prompt
from vllm_dsv4_rocm.checkpoint import generations, tiny
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

LAYERS = {"num_hidden_layers": 6, "compress_ratios": [4, 128, 4, 4, 0, 4]}
ALL_KEPT = 256
"""Up to so many tokens, the tiny model's indexers keep every row."""


def sources(**overrides):
    spec = generations.parse(tiny.config(**LAYERS | overrides))
    return [layer.index_source for layer in spec.layers if layer.compress_ratio == 4]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0, 2, 3, 5]),
        ({"use_index_cache": True, "index_topk_freq": 2}, [0, 0, 3, 3]),
        ({"use_index_cache": False, "index_topk_freq": 2}, [0, 2, 3, 5]),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 2}, [0, 2, 2, 2]),
        ({"index_topk_pattern": "FSSF"}, [0, 0, 0, 5]),
        ({"index_topk_pattern": "FSFSSS"}, [0, 2, 2, 2]),
    ],
)
def test_the_overrides_name_each_layers_source(overrides, expected):
    assert sources(**overrides) == expected


@pytest.mark.parametrize("pattern", ["SFFF", "FS", "FXFF"])
def test_a_wrong_pattern_is_refused(pattern):
    with pytest.raises(SetupError, match="index_topk_pattern"):
        sources(index_topk_pattern=pattern)


def scores(llm):
    return score(llm, [prompt(600)], 4)[0].logprobs


def test_it_changes_only_the_tokens_that_must_choose(checkpoint):
    overrides = {"use_index_cache": True, "index_topk_freq": 2}
    plain = Engine(scores, checkpoint())
    cached = Engine(scores, checkpoint(), hf_overrides=overrides)
    expected, found = plain.result(), cached.result()
    assert torch.equal(found[:ALL_KEPT], expected[:ALL_KEPT])
    assert not torch.equal(found[ALL_KEPT:599], expected[ALL_KEPT:599])
    assert "index cache" in cached.log and "index cache" not in plain.log
