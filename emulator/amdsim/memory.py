"""Host memory as a kernel sees it: global memory, LDS and scratch."""

import bisect
import ctypes
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amdsim.errors import Fault

Array = NDArray[Any]

POISON = 0x7FFF7FFF
"""The content of what is never written: NaN as float32, BF16 and FP16."""


class Span(NamedTuple):
    start: int
    size: int


ADDRESS_SPACE = Span(4096, 1 << 47)
"""All that a process can address, less the page of null pointers."""


@functools.cache
def _every_address(size: int) -> Array:
    """An array whose item i is the `size` bytes at address `ADDRESS_SPACE.start + i`."""
    start, length = ADDRESS_SPACE
    everything = (ctypes.c_char * (length + size)).from_address(start)
    return np.ndarray(length, f"V{size}", memoryview(everything), strides=(1,))


class Memory:
    """Host memory, of which only `spans` may be touched."""

    def __init__(self, name: str, spans: Iterable[Span]) -> None:
        self.name = name
        self._starts: list[int] = []
        self._stops: list[int] = []
        for start, size in sorted(spans):
            # Storages can overlap, and the search for an address needs spans that do not.
            if self._stops and start < self._stops[-1]:
                self._stops[-1] = max(self._stops[-1], start + size)
            elif size:
                self._starts.append(start)
                self._stops.append(start + size)

    def _indices(self, addresses: Array, size: int) -> Array:
        """Check the addresses, and give their places in `_every_address`."""
        if addresses.size:
            first = bisect.bisect_right(self._starts, int(addresses.min())) - 1
            if first < 0 or int(addresses.max()) + size > self._stops[first]:
                spans = np.searchsorted(self._starts, addresses, "right") - 1
                if first < 0 or (addresses > np.array(self._stops)[spans] - size).any():
                    raise Fault(f"an access outside {self.name}")
        return addresses - ADDRESS_SPACE.start

    def load(self, addresses: Array, size: int, live: Array | None = None) -> Array:
        """uint8 [*addresses.shape, size], zero where not `live`."""
        if live is None:
            items = _every_address(size)[self._indices(addresses, size)]
        else:
            items = np.zeros(addresses.shape, f"V{size}")
            items[live] = _every_address(size)[self._indices(addresses[live], size)]
        return items[..., None].view(np.uint8)

    def store(self, addresses: Array, data: Array, live: Array | None = None) -> None:
        """Write uint8 [*addresses.shape, size] where `live`."""
        size = data.shape[-1]
        items = np.ascontiguousarray(data).view(f"V{size}")[..., 0]
        if live is not None:
            addresses, items = addresses[live], items[live]
        _every_address(size)[self._indices(addresses, size)] = items


class Private(Memory):
    """`size` poisoned bytes for each owner in an array of `shape`: LDS, or scratch."""

    def __init__(self, name: str, shape: tuple[int, ...], size: int) -> None:
        self._words = np.full((*shape, size // 4 + 1), POISON, np.uint32)
        start, stride = self._words.ctypes.data, self._words.shape[-1] * 4
        super().__init__(name, [Span(start, self._words.nbytes)])
        self.size = size
        self.bases = np.arange(start, start + self._words.nbytes, stride).reshape(shape)

    def check(self, offsets: Array, size: int, live: Array | None) -> None:
        """No owner may reach into its neighbour's bytes. `offsets` are unsigned."""
        if int(offsets.max()) + size > self.size:
            outside = offsets.astype(np.int64) + size > self.size
            if (outside if live is None else outside & live).any():
                raise Fault(f"an access outside {self.name}")
