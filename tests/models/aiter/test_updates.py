"""Updates of AITER's experts, whose bytes are shuffled among one another."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.emulated import on
from tests.models.aiter.deployment import deployment
from tests.models.weights.common import config_of, differences, folder_with, state, tensors_of
from vllm_dsv4_rocm import settings


@pytest.mark.parametrize("mode", ["direct", "layerwise", "with no update begun"])
@on("gfx950")
def test_one_tensor_leaves_the_other_experts_as_they_were(mode, monkeypatch):
    from tests.models.test_construction import configure, load
    from tests.models.weights.test_updates import MODES, addresses, updating
    from vllm_dsv4_rocm.models.v4.target import DeepseekV4ForCausalLM

    deployment()
    for family in {*settings.BACKEND_CHOICES} - {"moe"}:
        monkeypatch.setenv(settings.variable(family), "reference")
    monkeypatch.setenv(settings.variable("self_check"), "0")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode if mode in MODES else "auto")
    # As in Pro at TP8, AITER pads the scales of the down projection.
    content = config_of(moe_intermediate_size=384, num_hidden_layers=1, compress_ratios=[0])

    def loaded(tensors):
        with tempfile.TemporaryDirectory() as folder:
            config = configure(
                folder_with(Path(folder), content), max_num_batched_tokens=8, max_num_seqs=2
            )
            return load(DeepseekV4ForCausalLM, config, tensors), config

    held, new = tensors_of(content), tensors_of(content, 1)
    model, config = loaded(held)
    assert model.runtime.choices["moe"].backend == "aiter"
    before = addresses(model)
    for name in ("layers.0.ffn.experts.5.w3.weight", "layers.0.ffn.experts.2.w2.scale"):
        held[name] = new[name]
        with updating(model, config) if mode in MODES else contextlib.nullcontext():
            model.load_weights([(name, new[name])])
    assert addresses(model) == before
    assert not differences(state(model), state(loaded(held)[0]))
    # Without this mark, AITER passes over its tuned kernels.
    weights = [
        p for name, p in model.named_parameters() if name.endswith(("13_weight", "2_weight"))
    ]
    assert [weight.is_shuffled for weight in weights] == [True, True]
