"""The manual names what the commands offer, and its links lead somewhere."""

import re

import pytest

from tests.harness import ROOT
from vllm_dsv4_rocm import cli

PAGES = sorted((ROOT / "docs").glob("*.md"))
FLAGS = (ROOT / "docs/flags.md").read_text()
COMMANDS = cli._parser()._subparsers._group_actions[0].choices


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_with_its_options(name):
    (row,) = re.findall(rf"^\| \[?`{name}[ `].*", FLAGS.partition("## Commands")[2], re.M)
    options = {flag for action in COMMANDS[name]._actions for flag in action.option_strings[:1]}
    assert options - {"-h"} <= set(re.findall(r"`(--[\w-]+)`", row))


def test_each_script_is_listed():
    listed = set(re.findall(r"^\| `(\w+\.py)", (ROOT / "CONTRIBUTING.md").read_text(), re.M))
    assert listed == {script.name for script in (ROOT / "tools").glob("*.py")}


def test_the_readme_lists_each_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert sorted(listed) == [page.name for page in PAGES]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *PAGES], ids=lambda page: page.name
)
def test_links_between_pages_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+\.md|(?=#))#?([\w-]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
