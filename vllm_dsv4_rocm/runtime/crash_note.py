"""Name the library that takes a process down, and the flag that avoids it.

A failed assertion in C++ and a memory fault on an AMD GPU both abort, and no Python runs after
that. So another process holds the note, and prints it if this one ends without a word.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from vllm_dsv4_rocm.errors import SetupError, one_line

# `read` fails when the pipe closes with no line, which the kernel does for a process that died.
_WATCH = 'read -r _ || printf "%s\\n" "$1" >&2'


def gpu_fault() -> str | None:
    """The error of a GPU that has faulted without an abort. Every later call would fail with it."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return one_line(error)
    return None


@contextlib.contextmanager
def checking(what: str, remedy: str) -> Iterator[None]:
    """If the block ends the process or leaves its GPU unusable, blame `what` and give `remedy`.

    The next backend would fail on such a GPU too, and take the blame, so start-up stops there.
    """
    note = f"vllm-dsv4-rocm: a process died while it was checking {what}. {remedy}"
    watcher = subprocess.Popen(["/bin/sh", "-c", _WATCH, "sh", note], stdin=subprocess.PIPE)
    try:
        yield
        if fault := gpu_fault():
            raise SetupError(f"The GPU faulted in the check of {what} ({fault}). {remedy}")
    finally:
        watcher.communicate(b"\n")
