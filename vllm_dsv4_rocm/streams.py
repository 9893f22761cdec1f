"""Three auxiliary streams. Serial and overlapped steps run the same code, in the same order."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch

_COUNT = 3
_REPLAYS = 15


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


class Streams:
    def __init__(self, device: torch.device, wanted: bool | None) -> None:
        """With `wanted` as None, steps stay serial until `race` finds that overlap wins."""
        usable = device.type == "cuda" and wanted is not False
        self._streams = [torch.cuda.Stream(device) for _ in range(_COUNT * usable)]
        self._overlap = {1: bool(wanted)}
        self.wants_race = usable and wanted is None

    def overlaps(self, tokens: int) -> bool:
        """The choice made for the nearest batch size, by ratio."""
        nearest = min(self._overlap, key=lambda size: max(size / tokens, tokens / size))
        return self._overlap[nearest]

    @contextlib.contextmanager
    def fork(self, tokens: int) -> Iterator[Fork]:
        """Joins on exit. It forks only under capture: eager event waits have hung on ROCm."""
        capturing = bool(self._streams) and torch.cuda.is_current_stream_capturing()
        fork = Fork(self._streams if capturing and self.overlaps(tokens) else [])
        try:
            yield fork
        finally:
            fork.join()

    def race(self, tokens: int, step: Callable[[], object]) -> tuple[float, float]:
        """Time `step` serial and overlapped, in microseconds, and keep the faster way."""
        step()
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        for overlap, graph in enumerate(graphs):
            self._overlap[tokens] = bool(overlap)
            with torch.cuda.graph(graph):
                step()
        # Taking turns gives both the same clocks.
        times = [[_replay_time(graph) for graph in graphs] for _ in range(_REPLAYS)]
        serial, overlapped = map(statistics.median, zip(*times, strict=True))
        self._overlap[tokens] = overlapped < serial
        return serial, overlapped


def _replay_time(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # It keeps the GPU busy while the host launches the timed one.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
