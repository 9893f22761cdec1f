"""The Dockerfile's pins. It is read, never built."""

import re

from tests.harness import ROOT

TEXT = (ROOT / "Dockerfile").read_text()
ARGUMENTS = dict(re.findall(r'^ARG (\w+)="?([^"\n]+)', TEXT, re.M))


def test_nothing_comes_from_a_moving_branch():
    pins = re.findall(r'(?:git checkout|--branch) "?\$\{(\w+)\}', TEXT)
    assert len(pins) == TEXT.count("git clone") > 0
    assert all(re.fullmatch(r"[0-9a-f]{8,40}|v\d+(\.\d+)+", ARGUMENTS[pin]) for pin in pins)
    assert not re.search(r"^ADD|\b(curl|wget)\b", TEXT, re.M)


def test_the_manual_gives_each_build_arguments_default():
    manual = (ROOT / "docs/expert-parallel.md").read_text()
    assert dict(re.findall(r"^\| `([A-Z_]+)` \| `(.*?)` \|", manual, re.M)) == ARGUMENTS
