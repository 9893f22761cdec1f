"""Note which binaries ops launch, and keep one call for each.

Triton compiles a kernel anew for each combination of constants, types and alignments, and on
AMD GPUs also by whether a tensor's storage exceeds 2 GiB. Like `offline`, this uses its private
hooks and needs a process without TRITON_INTERPRET.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from triton.runtime import driver
from triton.runtime.jit import JITFunction

from dsv4_kernels.device import Target
from dsv4_kernels.linear import Weight
from dsv4_kernels.ops import OPS


class Binary(NamedTuple):
    kernel: str
    specialization: str


class Launch(NamedTuple):
    """One call of an op, on tensors that have shapes and no memory."""

    op: str
    args: tuple[Any, ...]
    """In the order of the op's parameters, with its defaults."""
    binaries: frozenset[Binary]
    batch: int
    """The tokens in the step that made the call."""


def binaries_of(launches: Iterable[Launch]) -> set[Binary]:
    return {binary for launch in launches for binary in launch.binaries}


def replay(launches: Iterable[Launch], target: Target) -> None:
    """Make the calls again. They have no memory, so this is for `offline.compiling_only`."""
    for launch in launches:
        OPS[launch.op].on(target)(*launch.args)


@contextlib.contextmanager
def watching(run: bool = True) -> Iterator[set[Binary]]:
    """Collect the binaries of ours that the block launches. Without `run`, none is even built."""
    seen: set[Binary] = set()
    launch = JITFunction.run

    def watched(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        if not warmup and function.module.startswith(__package__):
            bind = function.device_caches[driver.active.get_current_device()][-1]
            _, specialization, tuning = bind(*args, **options)
            seen.add(Binary(function.__name__, f"{specialization} {tuning}"))
        return launch(function, *args, grid=grid, warmup=warmup, **options) if run else None

    JITFunction.run = watched
    try:
        yield seen
    finally:
        JITFunction.run = launch


class Recorder:
    """Its `ops` launch nothing. They keep each call that brings something new."""

    def __init__(self, target: Target) -> None:
        self.launches: list[Launch] = []
        self.batch = 0
        """Set this before each step."""
        self.ops: dict[str, Callable[..., Any]] = {
            name: functools.partial(self._call, name, op.on(target)) for name, op in OPS.items()
        }
        self._known: set[Hashable] = set()

    def _call(self, name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with watching(run=False) as binaries:
            result = op(*args, **options)
        # BLAS and AITER choose their kernels by a weight's shape, where Triton may see no change.
        shapes = tuple(arg.values.shape for arg in args if isinstance(arg, Weight))
        traits = {*binaries, (name, shapes, frozenset(binary.kernel for binary in binaries))}
        if not traits <= self._known:
            self._known |= traits
            call = inspect.signature(OPS[name].reference).bind(*args, **options)
            call.apply_defaults()
            self.launches.append(Launch(name, call.args, frozenset(binaries), self.batch))
        return result
