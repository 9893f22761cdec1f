"""The flags, and their table in the manual."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import ROOT
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.errors import SetupError


def test_defaults():
    flags = settings.load({})
    assert (flags.enable, flags.woa_bmm, flags.self_check) == (True, True, True)
    assert (flags.multi_stream, flags.cpu, flags.aiter) == (None, False, False)
    assert set(flags.backends.values()) == {"auto"}


@pytest.mark.parametrize(
    ("words", "value"), [("1 true YES On t y", True), ("0 False no OFF f n", False)]
)
def test_booleans_take_the_usual_spellings(words, value):
    for word in words.split():
        flags = settings.load(
            dict.fromkeys(map(settings.variable, ("woa_bmm", "multi_stream")), word)
        )
        assert flags.woa_bmm is value and flags.multi_stream is value


@given(st.sampled_from(list(settings.CHOICES)), st.text(max_size=12))
def test_any_text_gives_a_choice_or_names_the_flag_and_its_choices(flag, text):
    try:
        assert settings.values({settings.variable(flag): text})[flag] in settings.CHOICES[flag]
    except SetupError as error:
        assert settings.variable(flag) in str(error)
        assert ", ".join(settings.CHOICES[flag]) in str(error)


def test_a_backend_of_another_op_is_refused():
    with pytest.raises(SetupError, match="_COMPRESSOR='flydsl' is not valid"):
        settings.load({"VLLM_DSV4_ROCM_COMPRESSOR": "flydsl"})


def test_a_misspelling_gets_the_nearest_flag():
    variables = {"VLLM_DSV4_ROCM_MULTISTREAM": "1", "VLLM_DSV4_ROCM_MHC": "auto", "OTHER": "1"}
    assert settings.misspellings(variables) == [
        "VLLM_DSV4_ROCM_MULTISTREAM is ignored. Did you mean VLLM_DSV4_ROCM_MULTI_STREAM?"
    ]


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ({}, "~/.cache/vllm/dsv4_rocm_tuning"),
        ({"VLLM_CACHE_ROOT": "/cache", "VLLM_DSV4_ROCM_TUNING": ""}, "/cache/dsv4_rocm_tuning"),
        ({"VLLM_CACHE_ROOT": "/cache", "VLLM_DSV4_ROCM_TUNING": "~/My Tiles"}, "~/My Tiles"),
    ],
)
def test_tunings_lie_in_vllms_cache_unless_a_folder_is_named(given, folder):
    assert settings.load(given).tuning_folder == Path(folder).expanduser()
    assert not settings.misspellings(given)


def test_the_manuals_table_equals_the_code():
    rows = re.findall(
        r"^\| `(VLLM_DSV4_ROCM_\w+)` \| (.*?) \|", (ROOT / "docs/flags.md").read_text(), re.M
    )
    listed = {name: tuple(re.findall(r"`(\w+)`", values)) for name, values in rows}
    choices = {settings.variable(flag): values for flag, values in settings.CHOICES.items()}
    assert listed == choices | {"VLLM_DSV4_ROCM_TUNING": ()}
