"""With FP8 activations, the experts' check allows a rounding that goes either way, and no more."""

import pytest
import torch

from dsv4_kernels.cases import Rng, moe
from dsv4_kernels.cases.case import BF16, differences
from dsv4_kernels.ops.experts.reference import ExpertWeights, experts_reference


@pytest.fixture(scope="module")
def case():
    """Its hidden rows are wide enough for some to hold a value on a boundary."""
    inputs = moe.experts(Rng(torch.device("cpu")), "fp8", 70, 2, 128, 2048, fp8_activations=True)
    return inputs, inputs.observe(experts_reference(*inputs.args))


@pytest.mark.parametrize("error", [-(2**-20), 2**-20])
def test_last_bits_of_the_swiglu_may_decide_a_rounding(case, error, monkeypatch):
    inputs, expected = case
    hidden = ExpertWeights.hidden
    with monkeypatch.context() as patch:
        patch.setattr(ExpertWeights, "hidden", lambda *args: hidden(*args) * (1 + error))
        actual = inputs.observe(experts_reference(*inputs.args))
    assert not actual["outputs"].values.equal(expected["outputs"].values)
    assert not differences(actual, expected)


def test_an_error_of_a_twentieth_shows_in_every_row(case):
    outputs = case[1]["outputs"]
    magnitudes = outputs.values.float().abs()
    assert (magnitudes / 20 > BF16 * (magnitudes + outputs.scale())).any(1).all()
