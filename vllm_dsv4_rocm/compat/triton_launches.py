"""List Triton's launches with their grids, with no driver and in the interpreter too.

Remove the patch when Triton has a public way to intercept a launch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface


def described(value: Any) -> Any:
    """Arguments in a form that can be compared, with each tensor as its shape and type."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, dict):
        return described(tuple(value.items()))
    return tuple(map(described, value)) if isinstance(value, tuple | list) else repr(value)


class KernelLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def described(self) -> Any:
        return self.kernel.fn.__qualname__, described(self[1:])

    def compile(self) -> Any:
        """For the active driver's target, without running it."""
        return self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.options)


@contextlib.contextmanager
def held_back() -> Iterator[list[KernelLaunch]]:
    """Launches in the block are only listed, so their outputs are garbage."""
    seen: list[KernelLaunch] = []

    def launcher(kernel: Any, grid: tuple[int, ...]) -> Any:
        return lambda *args, **options: seen.append(KernelLaunch(kernel, grid, args, options))

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield seen
