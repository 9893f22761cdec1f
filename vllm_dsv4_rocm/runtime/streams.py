"""Three auxiliary streams. A step either overlaps its independent jobs on them, or joins those."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch

_COUNT = 3
_MIN_READINGS, _MAX_READINGS = 3, 15
_STEADY = 1.005
"""Readings within this ratio of one another end a timing early."""


class Fork:
    """Sends blocks of code to side streams, or leaves them in line if it has none."""

    def __init__(self, streams: list[torch.cuda.Stream]) -> None:
        self._streams = streams
        self._used: set[int] = set()

    def side(self, index: int) -> AbstractContextManager[None]:
        """The block starts after the main stream's work so far.

        Its inputs must stay referenced until the join, or their memory may be reused under it.
        """
        if not self._streams:
            return contextlib.nullcontext()
        self._used.add(index)
        self._streams[index].wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._streams[index])

    def join(self) -> None:
        for index in sorted(self._used):
            torch.cuda.current_stream().wait_stream(self._streams[index])


def _start_blas(stream: torch.cuda.Stream, device: torch.device) -> None:
    """Have PyTorch make the BLAS handle and workspace of a side stream, outside any capture.

    On ROCm each stream gets its own on first use, and making them during a capture ends the
    process. The waits are on the host, since eager event waits have hung there.
    """
    with torch.cuda.stream(stream):
        matrix = torch.zeros(64, 64, dtype=torch.bfloat16, device=device)
        torch.mm(matrix, matrix.T)
        torch.mm(matrix, matrix.T, out_dtype=torch.float32)
    stream.synchronize()


def _is_piecewise() -> bool:
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context, is_forward_context_available

    has_context = is_forward_context_available()
    return has_context and get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE


def _is_half() -> bool:
    """Dual-batch overlap runs a half in a new thread, whose side streams have no BLAS handle.

    It also swaps halves inside a fork, which would then join the other half's work.
    """
    from vllm.v1.worker.ubatching import dbo_enabled

    return dbo_enabled()


class Streams:
    def __init__(self, device: torch.device, wanted: bool | None, in_pieces: bool = True) -> None:
        """With `wanted` as None, steps stay serial until a timing finds that overlap wins.

        Without `in_pieces`, only the graphs of whole steps overlap.
        """
        self._in_pieces, self._is_rehearsing = in_pieces, False
        count = 0 if wanted is False else _COUNT
        self._streams = [torch.cuda.Stream(device) for _ in range(count)]
        self._overlap = {1: bool(wanted)}
        self.needs_timing = wanted is None
        self._timing_stream = torch.cuda.Stream(device) if self.needs_timing else None
        for stream in self._streams:
            _start_blas(stream, device)

    def overlaps(self, num_tokens: int) -> bool:
        """The choice made for the nearest batch size, by ratio."""
        nearest = min(self._overlap, key=lambda size: max(size / num_tokens, num_tokens / size))
        return self._overlap[nearest]

    def _may_fork(self, in_pieces: bool) -> bool:
        """Only under capture: eager event waits have hung on ROCm."""
        capturing = bool(self._streams) and torch.cuda.is_current_stream_capturing()
        return capturing and (in_pieces or not _is_piecewise()) and not _is_half()

    def _forks(self, num_tokens: int) -> bool:
        return self._may_fork(self._in_pieces) and self.overlaps(num_tokens)

    def wants_apart(self, num_tokens: int, across_breaks: bool = False) -> bool:
        """Whether independent jobs need launches of their own. On one stream they can share one.

        No fork can stay open `across_breaks` in a piecewise graph.
        """
        forks = self._forks(num_tokens) and not (across_breaks and _is_piecewise())
        return self._is_rehearsing or forks

    @contextlib.contextmanager
    def rehearsing(self, is_on: bool) -> Iterator[None]:
        """In the block, steps make the launches of overlapped ones, but on the main stream."""
        self._is_rehearsing = is_on
        try:
            yield
        finally:
            self._is_rehearsing = False

    @contextlib.contextmanager
    def fork(self, num_tokens: int) -> Iterator[Fork]:
        """Joins on exit."""
        fork = Fork(self._streams if self._forks(num_tokens) else [])
        try:
            yield fork
        finally:
            fork.join()

    @contextlib.contextmanager
    def prefetching(self) -> Iterator[Fork]:
        """A fork that stays open while whole layers run, for reads from host memory.

        So only the graph of a whole step has it. Those reads wait whatever the race found.
        """
        fork = Fork(self._streams if self._may_fork(in_pieces=False) else [])
        try:
            yield fork
        finally:
            fork.join()

    def time_and_choose(self, num_tokens: int, step: Callable[[], object]) -> tuple[float, float]:
        """Time `step` serial and overlapped, in microseconds, and keep the faster way."""
        # Libraries keep state for each stream, which has to exist before a capture on it.
        torch.cuda.synchronize()
        for is_apart in (False, True):
            with torch.cuda.stream(self._timing_stream), self.rehearsing(is_apart):
                step()
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        for overlap, graph in enumerate(graphs):
            self._overlap[num_tokens] = bool(overlap)
            with torch.cuda.graph(graph, stream=self._timing_stream):
                step()
        times: list[list[float]] = [[], []]
        while not all(map(_settled, times)):
            # Taking turns gives both the same clocks.
            for readings, graph in zip(times, graphs, strict=True):
                graph.replay()  # It keeps the GPU busy while the host launches the timed one.
                readings.append(replay_microseconds(graph))
        serial, overlapped = map(statistics.median, times)
        self._overlap[num_tokens] = overlapped < serial
        return serial, overlapped


def _settled(readings: list[float]) -> bool:
    steady = len(readings) >= _MIN_READINGS and max(readings) <= _STEADY * min(readings)
    return steady or len(readings) >= _MAX_READINGS


def gpu_microseconds(call: Callable[[], object]) -> float:
    """The time of what `call` puts on the current stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    return gpu_microseconds(graph.replay)
