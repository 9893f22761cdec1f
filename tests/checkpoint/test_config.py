"""`spec.parse` beside transformers' config class, through which vLLM reads a config."""

import copy
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import published
from vllm_dsv4_rocm.checkpoint import config_values, generations, spec
from vllm_dsv4_rocm.errors import SetupError

CLEAN = published.PRO_0813
ROPE, SCHEME = CLEAN["rope_scaling"], CLEAN["quantization_config"]
UNREAD = """
    architectures transformers_version torch_dtype use_cache initializer_range bos_token_id
    eos_token_id attention_bias attention_dropout
""".split()  # noqa: SIM905
"""`doctor` gives these to transformers itself."""
HUGE = 10**400
VALUES = st.recursive(
    st.sampled_from([None, True, False, "false", "", 0, 1, 10, 10.0, -1, 10**8, HUGE, -HUGE])
    | st.integers()
    | st.floats()
    | st.text(max_size=300),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
PLACES = [
    *((key,) for key in [*CLEAN, "n_mtp_layers", "layer_types", "mlp_layer_types"]),
    *(("rope_scaling", key) for key in ROPE),
    *(("quantization_config", key) for key in [*SCHEME, "moe_quant_algo"]),
    ("compress_rates",),
    ("rope_parameters",),
]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm_topk_prob": "false"}, "norm_topk_prob is 'false'; it must be true or false"),
        ({"swiglu_limit": 10}, "swiglu_limit is 10; it must be a number with a decimal point"),
        ({"hc_mult": 4.0}, "hc_mult is 4.0; it must be a whole number"),
        ({"rope_scaling": None}, "lacks rope_scaling"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn'; it must be an object"),
        ({"rope_scaling": ROPE | {"factor": "16"}}, "factor is '16'"),
        ({"quantization_config": SCHEME | {"activation_scheme": None}}, "lacks activation_scheme"),
        ({"n_routed_experts": 10**8}, "n_routed_experts is 100000000; it must be at most 4,096"),
        ({"n_routed_experts": 4096}, "make 249,856 experts"),
        ({"num_hidden_layers": HUGE}, "it must be at most 512"),
        ({"rope_theta": HUGE}, "it must be a positive number up to"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps is inf"),
    ],
)
def test_a_refusal_names_the_cause(changes, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        generations.parse(CLEAN | changes)


@settings(max_examples=300)
@given(st.sampled_from(PLACES), VALUES)
@example(("hidden_size",), HUGE + 1)
@example(("quantization_config", "quant_method"), "a\nb")
def test_any_value_is_within_the_limits_or_refused_in_one_short_line(place, value):
    config = copy.deepcopy(CLEAN)
    (config[place[0]] if place[1:] else config)[place[-1]] = value
    try:
        described = generations.parse(config)
    except SetupError as error:
        assert str(error).isprintable() and len(str(error)) < 400
        return
    assert described.num_layers * described.n_routed_experts <= spec.MAX_EXPERTS
    numbers = [each for each in vars(described).values() if type(each) in (int, float)]
    assert min(numbers) >= 0 and max(numbers) <= config_values.MAX_REAL


def test_a_value_of_a_type_that_transformers_rejects_is_refused():
    from huggingface_hub.errors import StrictDataclassFieldValidationError
    from transformers import DeepseekV4Config

    rejected, theirs = 0, DeepseekV4Config()
    for key, clean in ((key, value) for key, value in CLEAN.items() if key not in UNREAD):
        for value in (None, str(clean), 1, 1.0, True):
            try:
                setattr(theirs, key, value)
            except StrictDataclassFieldValidationError:
                rejected += 1
                with pytest.raises(SetupError, match=key):
                    generations.parse(CLEAN | {key: value})
    assert rejected > 100
