"""Each place that names a release of vLLM names the supported one. A failure lists the edits."""

import re

from tests.harness import ROOT
from vllm_dsv4_rocm.compat import SUPPORTED_VLLM

NAMED = re.compile(r"(?:vLLM |vllm[>=]=|vllm-openai-rocm:v)(\d+\.\d+)")
PLACES = (
    *("README.md", "CONTRIBUTING.md", "Dockerfile", "Makefile", "pyproject.toml"),
    *(".github/**/*.yml", "docs/*.md", "tools/*.*", "vllm_dsv4_rocm/**/*.py", "emulator/**/*.py"),
)
MEASURED = ROOT / "docs/performance.md"
"""A figure keeps the release that it was measured on."""


def test_every_file_names_the_supported_release():
    files = {file for pattern in PLACES for file in ROOT.glob(pattern)} - {MEASURED}
    named = {(file.name, found) for file in files for found in NAMED.findall(file.read_text())}
    assert {"Dockerfile", "pyproject.toml", "image-versions.txt"} <= {name for name, _ in named}
    assert {place for place in named if place[1] != SUPPORTED_VLLM} == set()


def test_the_wheel_takes_one_minor_release():
    major, minor = map(int, SUPPORTED_VLLM.split("."))
    assert f'"vllm>={SUPPORTED_VLLM},<{major}.{minor + 1}"' in (ROOT / "pyproject.toml").read_text()
