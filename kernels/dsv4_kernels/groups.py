"""Constants for the named groups of arguments that long kernels take.

A group is a NamedTuple, which Triton flattens in the order of its fields. Triton specialises every
pointer and integer in it, so an argument under `do_not_specialize` cannot be part of one. A field
in capitals is a `tl.constexpr`, and any field that is None is a constant too.

A kernel may build a group of its own, but not with constants: an assignment makes them tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import triton.language as tl

Group = TypeVar("Group")


class _Unique(tl.constexpr):
    """The only one of its value. Every launch hashes its constants, and Triton's hash is Python."""

    __hash__ = object.__hash__


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: Any) -> Any:
    """One field. It is cached, since Triton finds a binary sooner by the very same object."""
    # In the interpreter, a wrapped None would fail the kernel's `is None`.
    return None if value is None else _Unique(value)


@functools.lru_cache(maxsize=None, typed=True)
def constants(group: Callable[..., Group], **fields: Any) -> Group:
    """A whole group of constants, which is built once."""
    return group(**{name: constant(value) for name, value in fields.items()})
