"""Output on a terminal and in a pipe, and `--version`."""

import io
import sys
from importlib import metadata

import pytest
import torch
import triton

from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit import display

LONG = "[red]:smile: " + "word " * 40 + "end"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


def show():
    with display.progress("Working.", 2) as advance:
        display.table(("n", "state"), [(1, "ok"), (22, LONG)], right=[0])
        advance()
    display.verdict(False, "FAILED.", LONG)


def test_a_pipe_gets_plain_unbroken_lines(capsys):
    show()
    out, err = capsys.readouterr()
    assert out == f" n  state\n 1  ok\n22  {LONG}\nVerdict: FAILED.\nNext: {LONG}\n"
    assert err == "Working.\n"


def test_a_terminal_gets_colour_and_a_bar(monkeypatch):
    screen = Terminal()
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(sys, "stderr", screen)
    show()
    assert "\x1b[32mok" in screen.getvalue() and "1/2" in screen.getvalue()
    assert screen.getvalue().endswith(f"Next: {LONG}\n")


def test_a_bar_on_the_terminal_leaves_a_piped_stdout_alone(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", Terminal())
    show()
    assert capsys.readouterr().out.startswith(" n  state\n 1  ok\n")


def test_version_names_what_is_in_use(capsys, monkeypatch):
    monkeypatch.setattr(torch.version, "rocm", None, raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.2.1")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert dict(line.split(" ", 1) for line in capsys.readouterr().out.splitlines()) == {
        "dsv4-rocm": metadata.version("vllm-dsv4-rocm"),
        "vllm": metadata.version("vllm"),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "rocm": "7.2.1",
    }
