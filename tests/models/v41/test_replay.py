"""Bounded replay. It cuts nothing that a token can see until a prompt is long enough."""

import numpy as np
import pytest

from tests.harness import Engine, prompt
from tests.models.test_sharing import SHARED
from tests.models.v41 import oracle, replay_oracle
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

REPLY, WINDOW = 8, 128
PROMPT = prompt(300)
CLOSE = 0.03
"""Of the mean error, between steps that differ only in their sizes."""


def watch_layers(model):
    model.rows = []
    for layer in model.decoder_layers().values():
        layer.register_forward_pre_hook(
            lambda layer, args: model.rows.append((layer.layer_spec.index, len(args[0])))
        )


def rows_seen(model):
    return model.rows


def serve(llm):
    llm.apply_model(watch_layers)
    (trimmed,) = score(llm, [PROMPT], REPLY, whole=False)
    rows = llm.apply_model(rows_seen)[-1]
    (hit,) = score(
        llm, [PROMPT], REPLY, whole=False, trace_decode_token_ids=trimmed.tokens[-REPLY:]
    )
    # Every row of a prompt that is scored runs through every layer.
    (whole,) = score(llm, [trimmed.tokens], 1)
    return rows, trimmed.logprobs, hit.logprobs, whole.logprobs[-REPLY - 1 : -1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(each, marks=[pytest.mark.full, pytest.mark.cpu])
            for each in (
                {"tensor_parallel_size": 2, "env": SHARED},
                {"pipeline_parallel_size": 2, "env": {"VLLM_PP_LAYER_PARTITION": "3,2"}},
                {"speculative_config": {"method": "dspark", "num_speculative_tokens": 3}},
            )
        ),
    ],
    ids=["one rank", "TP2", "PP2", "DSpark"],
)
def test_the_last_layers_run_one_window_and_stay_close(checkpoint, options):
    folder = checkpoint(draft="dspark", model="v4.1")
    engine = Engine(serve, folder, enable_trace_replay=True, enable_prefix_caching=True, **options)
    rows, trimmed, hit, whole = engine.result()
    first_step = dict(reversed(rows))
    assert {index: count for index, count in first_step.items() if index >= 3} == {
        3: WINDOW,
        4: WINDOW,
    }
    assert all(count == len(PROMPT) for index, count in first_step.items() if index < 3)
    assert "windows and layers" in engine.log
    # The first of the two writes its window for every token, so the last token loses nothing.
    assert (trimmed - whole).abs().mean() < CLOSE and (hit - whole).abs().mean() < 3 * CLOSE


@pytest.mark.full
def test_it_gives_what_vllms_nvidia_class_gives(golden):
    module, by_phase = replay_oracle.values(golden(replay_oracle.CASE))
    exact = oracle.Golden(oracle.GOLDEN / f"{replay_oracle.CASE}.npz").values
    assert module == "vllm_dsv4_rocm.models.v41.target"
    with np.load(replay_oracle.RECORDED) as recorded:
        assert recorded.keys() == by_phase.keys()
        for phase, (rows, values) in by_phase.items():
            kept = replay_oracle.are_comparable(phase)
            errors = np.abs(values - recorded[phase])[kept].mean(1)
            effect = np.abs(exact[rows] - recorded[phase])[kept].mean()
            print(f"{phase}: mean {errors.mean():.3f}, worst {errors.max():.2f}, of {effect:.3f}")
            # An engine that did not replay would fail.
            assert errors.mean() < oracle.MEAN_LIMIT < effect
            assert errors.max() < oracle.WORST_LIMIT
