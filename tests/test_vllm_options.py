"""Each of vLLM's options has been read and classified, in vllm_options.toml.

`tools/vllm_diff.py` prints what the new ones are for. Read those of the cache managers and the
scheduler with care: they may change what a kernel finds in a cache.
"""

import json
import tomllib
from pathlib import Path

import pytest

from tests.models.vllm_source import VLLM
from tools.vllm_diff import Release
from vllm_dsv4_rocm.toolkit.recipes import secrets

KINDS = {"served", "handed_over", "without_effect", "refused", "secret"}
TABLES = tomllib.loads(Path(__file__).with_name("vllm_options.toml").read_text())
CLASSIFIED = [
    (f"{owner}.{field}", kind)
    for owner, table in TABLES.items()
    for kind, fields in table.items()
    for field in fields.split()
]


def test_every_option_is_classified_once():
    names, theirs = [name for name, _ in CLASSIFIED], set(Release(VLLM.parent).options())
    assert theirs - set(names) == set(), "these are new"
    assert set(names) - theirs == set(), "these are gone"
    assert len(names) == len(theirs) and {kind for _, kind in CLASSIFIED} == KINDS


@pytest.mark.parametrize("name", [name for name, kind in CLASSIFIED if kind == "secret"])
def test_no_spelling_of_a_secret_reaches_a_log(name):
    from vllm_dsv4_rocm.compat import vllm_parser

    owner, field = name.split(".")
    flags = vars(vllm_parser.parse(["MODEL"]))
    if field in flags:
        spellings = [[f"--{field}", "sesame"], [f"--{field.replace('_', '-')}=sesame"]]
    else:
        (flag,) = (each for each in flags if each.replace("_", "") == owner.lower())
        spellings = [[f"--{flag}", json.dumps({field: "sesame"})], [f"--{flag}.{field}", "sesame"]]
    for words in spellings:
        assert "sesame" not in " ".join(secrets.redacted(words))
