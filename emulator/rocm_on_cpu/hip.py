"""Streams and graphs that run in line on the host, and keep the rules of a capture on ROCm.

Work in a capture runs at once and is also recorded. A replay runs the record again on the same
tensors, so whatever Python decided during the capture stays decided, as in a real graph.
"""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_BLAS_OPS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "einsum", "_scaled_mm"}
_BLAS_HANDLE = "the hipBLASLt handle and workspace"
_numbers = itertools.count()
_used: set[Hashable] = set()

REPLAYS: collections.Counter[str] = collections.Counter()
"""How many "serial" graphs have been replayed, and how many "overlapped" ones."""


class CaptureError(RuntimeError):
    """On ROCm this would end the process, hang it, or leave work out of the graph."""


class Stream:
    device = torch.device("cpu")

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = next(_numbers)
        self._entered: list[contextlib.AbstractContextManager[None]] = []
        self.capture: Graph | None = None
        """The one that began on it."""
        self.unfinished: list[Callable[[], object]] = []
        """Last steps of its work, which run only once something waits for it."""

    def __repr__(self) -> str:
        return f"stream {self.cuda_stream}"

    def __enter__(self) -> None:
        self._entered.append(on_stream(self))
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def _follow(self, other: "Stream", work: list[Callable[[], object]]) -> None:
        if _thread.capture is not None:
            _thread.capture.order(other, self)
        other.finish(work)

    def finish(self, work: list[Callable[[], object]]) -> None:
        while self.unfinished and self.unfinished[0] in work:
            self.unfinished.pop(0)()

    def wait_stream(self, other: "Stream") -> None:
        self._follow(other, other.unfinished)

    def wait_event(self, event: "Event") -> None:
        if event.stream is not None:
            self._follow(event.stream, event.work)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        synchronize()
        self.finish(self.unfinished)


class Event:
    """No time passes here, so the race between serial and overlapped steps is a tie."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.stream: Stream | None = None
        self.work: list[Callable[[], object]] = []

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or current_stream()
        self.work = list(self.stream.unfinished)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        synchronize()

    def elapsed_time(self, end: "Event") -> float:
        return 1.0


class Graph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.nodes: list[Callable[[], object]] = []
        self.forks = 0
        """How often a side stream has joined the capture."""

    def capture_begin(self, *_: Any, **__: Any) -> None:
        if _thread.capture is not None:
            raise CaptureError("a capture began inside another")
        self._origin = current_stream()
        self._members, self._unjoined = {self._origin}, set[Stream]()
        # PyTorch makes the handle of the capturing stream itself, and of no other.
        first_use(_BLAS_HANDLE, per_stream=True)
        first_use("the queue", per_stream=True)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(_watched())
        _thread.capture = self._origin.capture = self

    def capture_end(self) -> None:
        _thread.capture = self._origin.capture = None
        self._watching.close()
        if self._unjoined:
            raise CaptureError(f"the capture ended before {self._unjoined.pop()} was joined")

    def order(self, first: Stream, then: Stream) -> None:
        if first not in self._members:
            raise CaptureError(f"a capture waits for {first}, which is outside it")
        self.forks += then not in self._members
        self._members.add(then)
        if then is self._origin:
            self._unjoined.discard(first)

    def add(self, node: Callable[[], object]) -> None:
        stream = current_stream()
        if stream not in self._members:
            raise CaptureError(f"{stream} got work without waiting for the capturing stream")
        if stream is not self._origin:
            self._unjoined.add(stream)
        self.nodes.append(node)

    def replay(self) -> None:
        REPLAYS["overlapped" if self.forks else "serial"] += 1
        with _disable_current_modes(), torch.inference_mode(), _inside_kernel():
            for node in self.nodes:
                node()

    def reset(self) -> None:
        self.nodes.clear()


class _Thread(threading.local):
    stream = Stream()
    capture: Graph | None = None
    watched = False
    inside_kernel = False
    until_exit: contextlib.ExitStack


_thread = _Thread()
_HIDDEN_CAPTURE_STREAM = Stream()


def current_stream(*_: Any) -> Stream:
    return _thread.stream


def set_stream(stream: Stream) -> None:
    """A capture belongs to its stream, so it also takes the work that other threads put there."""
    _thread.stream = stream
    if stream.capture is not None and _thread.capture is None:
        _thread.capture = stream.capture
        _thread.until_exit.enter_context(_watched())


def in_thread(run: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    """For `Thread.run`."""

    def wrapped(thread: threading.Thread) -> None:
        with contextlib.ExitStack() as _thread.until_exit:
            run(thread)

    return wrapped


def is_capturing() -> bool:
    return _thread.capture is not None


def synchronize(*_: Any) -> None:
    if is_capturing():
        raise CaptureError("the host waited for the GPU inside a capture")


def first_use(what: str, per_stream: bool = False) -> None:
    """Note a use of something that is made on demand, which a capture must find ready."""
    name = f"{what} of {current_stream()}" if per_stream else what
    if name not in _used and is_capturing():
        raise CaptureError(f"{name} is used for the first time inside a capture")
    _used.add(name)


@contextlib.contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    before = current_stream()
    # Through PyTorch's name, which vLLM wraps to follow the current stream.
    torch.cuda.set_stream(stream or before)  # type: ignore[arg-type]
    try:
        with _watched():
            yield
    finally:
        torch.cuda.set_stream(before)  # type: ignore[arg-type]


@contextlib.contextmanager
def capturing(
    graph: Graph, pool: Any = None, stream: Stream | None = None, **_: Any
) -> Iterator[None]:
    with on_stream(stream or _HIDDEN_CAPTURE_STREAM):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


@contextlib.contextmanager
def _inside_kernel() -> Iterator[None]:
    before, _thread.inside_kernel = _thread.inside_kernel, True
    try:
        yield
    finally:
        _thread.inside_kernel = before


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _enqueue(node: Callable[[], object]) -> None:
    first_use("the queue", per_stream=True)
    if _thread.capture is not None:
        _thread.capture.add(node)


def _again(call: Callable[[], Any], results: Any) -> Callable[[], None]:
    """A node that repeats `call` and leaves what it returns in the first `results`."""

    def node() -> None:
        for kept, new in zip(_tensors(results), _tensors(call()), strict=True):
            if kept.data_ptr() != new.data_ptr():
                kept.copy_(new)

    return node


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Python function one launch, free to read its tensors' values on the host."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, *args, **kwargs)
        if _thread.inside_kernel:
            return call()
        with _disable_current_modes(), _inside_kernel():
            results = call()
        _enqueue(_again(call, results))
        return results

    return launch


def _does_work(op: Any, arguments: Any, results: Any) -> bool:
    """Views and allocations happen on the host."""
    if "empty" in op.name() or torch.Tag.inplace_view in op.tags:
        return False
    given = {tensor.untyped_storage().data_ptr() for tensor in _tensors(arguments)}
    made = {tensor.untyped_storage().data_ptr() for tensor in _tensors(results)}
    return op._schema.is_mutable or not made <= given


class _Watcher(TorchDispatchMode):
    """Sees PyTorch's own ops. It is on only in captures and stream blocks, as it is slow."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "vllm":
            # These are Python, and a graph holds only what they launch.
            with self:
                return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        if op.overloadpacket.__name__ in _BLAS_OPS:
            first_use(_BLAS_HANDLE, per_stream=True)
        call = functools.partial(op, *args, **kwargs)
        with _inside_kernel():
            results = call()
        if _does_work(op, (args, kwargs), results):
            _enqueue(_again(call, results))
        return results


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    if _thread.watched:
        yield
        return
    _thread.watched = True
    try:
        with _Watcher():
            yield
    finally:
        _thread.watched = False
