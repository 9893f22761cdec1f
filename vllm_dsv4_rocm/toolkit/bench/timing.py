"""Time calls as a decode step runs them: replayed from a graph, with cold caches."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from vllm_dsv4_rocm.runtime.streams import replay_microseconds

_REPLAYS = 9
# More than any last-level cache: MI300X has 256 MiB.
_FLUSH_BYTES = 512 << 20


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")


def release_memory() -> None:
    """Leave the GPU's memory to other processes."""
    _flush_buffer.cache_clear()
    torch.cuda.empty_cache()


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of one call. Calls should read different memory from one another."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(_REPLAYS):
        # Reading leaves no dirty lines to be written back during the timed part.
        _flush_buffer().sum()
        times.append(replay_microseconds(graph) / len(calls))
    return statistics.median(times)


class Ceilings(NamedTuple):
    """What this GPU reaches on a large copy and on a large BF16 GEMM."""

    bytes_per_us: float
    flop_per_us: float

    def roofline(self, moved: float, flop: float) -> float:
        """The least microseconds for that many bytes and operations. Reports call it the floor."""
        return max(moved / self.bytes_per_us, flop / self.flop_per_us)


def ceilings() -> Ceilings:
    source = torch.randn(1 << 28, device="cuda")
    # A kernel, since a graph gives plain copies to a slower engine.
    copy = functools.partial(torch.neg, source, out=torch.empty_like(source))
    side = 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    gemm = functools.partial(torch.mm, matrix, matrix.T)
    return Ceilings(2 * source.nbytes / microseconds([copy]), 2 * side**3 / microseconds([gemm]))
