"""Patches that make it safe for Triton to compile in several threads."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from triton._C.libtriton import amd, llvm
from triton.runtime.jit import JITCallable

from vllm_dsv4_rocm.compat import replaced


def parsing_in_turn() -> contextlib.AbstractContextManager[Any]:
    """In Python 3.11.7, `ast.parse` in two threads can raise SystemError (CPython's issue 106905).

    Remove with support for Python 3.11.
    """
    parse, lock = JITCallable.parse, threading.RLock()

    def in_turn(function: Any) -> Any:
        with lock:
            return parse(function)

    return replaced(JITCallable, "parse", in_turn)


@contextlib.contextmanager
def linking_alone() -> Iterator[None]:
    """AMD's linker resets LLVM's options, which all threads share, and so changes their binaries.

    Here it waits until none is in LLVM. Remove when the image's Triton has the fix, which 3.8.0
    lacks: triton-lang/triton#11567.
    """
    usual_link, changed, num_inside = amd.link_hsaco, threading.Condition(), 0

    @contextlib.contextmanager
    def inside_llvm() -> Iterator[None]:
        nonlocal num_inside
        with changed:
            num_inside += 1
        try:
            yield
        finally:
            with changed:
                num_inside -= 1
                changed.notify_all()

    def link(*args: Any) -> Any:
        with changed:
            changed.wait_for(lambda: num_inside == 0)
            return usual_link(*args)

    with (
        replaced(llvm, "optimize_module", inside_llvm()(llvm.optimize_module)),
        replaced(llvm, "translate_to_asm", inside_llvm()(llvm.translate_to_asm)),
        replaced(amd, "link_hsaco", link),
    ):
        yield
