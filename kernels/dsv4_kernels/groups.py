"""Constants that cost a launch little: globals, and fields of the groups that long kernels take.

A group is a NamedTuple, which Triton flattens in the order of its fields. Triton specialises every
pointer and integer in it, so an argument under `do_not_specialize` cannot be part of one. A field
in capitals is a `tl.constexpr`, and any field that is None is a constant too.

A kernel may build a group of its own, but not with constants: an assignment makes them tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import triton.language as tl

Group = TypeVar("Group")


class _Unique(tl.constexpr):
    """The only one of its value, so that identity can stand in for Triton's Python methods.

    Every launch hashes its constant arguments, and compares each global that the kernel reads with
    a deep copy. Triton 3.8 makes 1,240 such comparisons in a prefill of eight layers.
    """

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __ne__(self, other: object) -> Any:
        return self is not other and super().__ne__(other)


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: Any) -> Any:
    """A global or a field. It is cached, since a launch is quicker with the very same object."""
    # In the interpreter, a wrapped None would fail the kernel's `is None`.
    return None if value is None else _Unique(value)


@functools.lru_cache(maxsize=None, typed=True)
def constants(group: Callable[..., Group], **fields: Any) -> Group:
    """A whole group of constants, which is built once."""
    return group(**{name: constant(value) for name, value in fields.items()})
