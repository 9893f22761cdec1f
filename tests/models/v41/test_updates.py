"""Weight updates of V4.1, whose tables and scales V4 does not have."""

import pytest

from tests.models.test_construction import _one_rank, configure, load  # noqa: F401
from tests.models.weights.common import (
    SPECULATION,
    differences,
    discard_parameters,
    folder_with,
    state,
    tensors_of,
)
from tests.models.weights.test_updates import MODES, addresses, buckets, updating
from vllm_dsv4_rocm.checkpoint import tiny

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("role", ["target", "dspark"])
def test_an_update_after_sleep_equals_a_first_load(mode, role, tmp_path, monkeypatch):
    from vllm_dsv4_rocm.models.v41.dspark import DSparkDraft
    from vllm_dsv4_rocm.models.v41.target import DeepseekV41ForCausalLM

    def loaded(tensors):
        config = configure(tmp_path, speculative_config=SPECULATION[role] and {**SPECULATION[role]})
        cls = DeepseekV41ForCausalLM if role == "target" else DSparkDraft
        return load(cls, config, tensors), config

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    content = tiny.config(draft="dspark", model="v4.1")
    tiny.write_tokenizer(folder_with(tmp_path, content), content["text_config"]["vocab_size"])
    model, config = loaded(tensors_of(content))
    new, before = tensors_of(content, 1), addresses(model)
    discard_parameters(model)
    with updating(model, config):
        for bucket in buckets(new, 40):
            model.load_weights(bucket)
    assert addresses(model) == before
    assert not differences(state(model), state(loaded(new)[0]))
