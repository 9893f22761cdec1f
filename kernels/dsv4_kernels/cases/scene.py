"""A batch of requests over paged caches in which every unused byte is NaN."""

import itertools
from collections.abc import Sequence

import torch

from dsv4_kernels import cache_layout
from dsv4_kernels.batch import Batch, fill_spans_reference, split_runs
from dsv4_kernels.cache_layout import HEAD, INDEX_HEAD, Pages
from dsv4_kernels.cases.case import BF16, EXACT, FP8, Draw, Observed

WINDOW = 128
Requests = Sequence[tuple[int, int]]
"""For each request, its tokens already cached and its tokens in this step."""

_BLOCK_TOKENS = 256
_FILL_ROWS = 1 << 16


class Scene:
    def __init__(
        self,
        draw: Draw,
        requests: Requests,
        padding: int = 0,
        causal: bool = True,
        far: bool = False,
    ) -> None:
        self.draw, self.requests, self.far = draw, requests, far
        self.lengths = [past + new for past, new in requests]
        self.starts = [0, *itertools.accumulate(new for _, new in requests)]
        self.tokens = self.starts[-1] + padding
        pairs = [(i, past + j) for i, (past, new) in enumerate(requests) for j in range(new)]
        table = draw.tensor(pairs + [(0, 0)] * padding, torch.int64).view(-1, 2)
        self.owners, self.positions = table[:, 0], table[:, 1].contiguous()
        self.real = torch.arange(self.tokens, device=draw.device) < self.starts[-1]
        angles = draw.floats(max(self.lengths) + 1, 32) * 3
        self.angles = torch.cat((angles.cos(), angles.sin()), 1)

        spans = draw.integers(0, 9, self.tokens, 4)
        window = WINDOW if causal else WINDOW + max(new for _, new in requests)
        self.span_inputs = (
            draw.tensor(self.starts), draw.tensor(self.lengths), self.real.long() - 1,
            draw.tensor([0] * len(requests)), WINDOW, causal,
        )  # fmt: skip
        fill_spans_reference(spans, *self.span_inputs)
        self.batch = Batch(spans, split_runs(self.starts, self.lengths, self.tokens), window)

    def _pages(self, tokens: int, rows: int, width: int, dtype: torch.dtype, keep: int) -> Pages:
        """Shuffled pages for each request's step and the `keep` tokens before it."""
        ranges = [
            range(max(past - keep, 0) // tokens, -(-(past + new) // tokens))
            for past, new in self.requests
        ]
        # As in vLLM, block 0 stands for every page that is not held.
        blocks = self.draw.shuffled(sum(map(len, ranges))).int() + 1
        table = blocks.new_zeros(len(ranges), max(held.stop for held in ranges) + 1)
        for row, held, some in zip(table, ranges, blocks.split([*map(len, ranges)]), strict=True):
            row[held.start : held.stop] = some
        shape = (len(blocks) + 1, rows, width * dtype.itemsize)
        data = torch.full(shape, 0xFF, dtype=torch.uint8, device=table.device).view(dtype)
        slots = table[self.owners, self.positions // tokens].long() * tokens
        slots = torch.where(self.real, slots + self.positions % tokens, -1)
        return Pages(self.draw.spaced(data, self.far), table, slots)

    def _slots(self, cache: Pages, ranges: Sequence[range]) -> torch.Tensor:
        device = self.draw.device
        rows = [torch.arange(some.start, some.stop, device=device) for some in ranges]
        owners = [torch.full_like(some, i) for i, some in enumerate(rows)]
        return cache.slots_of(torch.cat(owners), torch.cat(rows))

    def _fill(self, cache: Pages, ranges: Sequence[range], width: int) -> None:
        for slots in self._slots(cache, ranges).split(_FILL_ROWS):
            cache_layout.write_rows(cache, slots, self.draw.heavy(len(slots), width))

    def window(self, filled: bool = True) -> Pages:
        cache = self._pages(64, 64, cache_layout.KV_ROW_BYTES, torch.uint8, WINDOW)
        cache = cache._replace(fnuz=self.draw.fnuz_window)
        if filled:
            held = [range(max(past - WINDOW, 0), past + new) for past, new in self.requests]
            self._fill(cache, held, HEAD.value)
        return cache

    def compressed(self, ratio: int, width: int = HEAD.value, filled: bool = True) -> Pages:
        index = width == INDEX_HEAD.value
        size = cache_layout.INDEX_ROW_BYTES if index else cache_layout.KV_ROW_BYTES
        rows = _BLOCK_TOKENS // ratio
        cache = self._pages(_BLOCK_TOKENS, rows, size, torch.uint8, max(self.lengths))
        if filled:
            self._fill(cache, [range(length // ratio) for length in self.lengths], width)
        return cache

    def state(self, ratio: int, width: int) -> Pages:
        """A compressor's state, holding the tokens before this step."""
        rows, keep = (4, 7) if ratio == 4 else (8, ratio - 1)
        cache = self._pages(rows, rows, width, torch.float32, keep)
        slots = self._slots(cache, [range(max(past - keep, 0), past) for past, _ in self.requests])
        cache_layout.put_rows(cache.data, slots, self.draw.floats(len(slots), width))
        return cache


def observe_rows(cache: Pages, slots: torch.Tensor, flips: float) -> dict[str, Observed]:
    """The rows written to `slots`, of whose bytes a share `flips` may differ, and all else."""
    slots = slots[slots >= 0]
    rest = cache._replace(data=cache.data.contiguous().clone())
    rows = cache_layout.read_rows(cache, slots)
    body, scales = (
        part[slots // cache.rows, slots % cache.rows] for part in cache_layout.parts(cache.data)
    )
    cache_layout.write_rows(rest, slots, torch.zeros_like(rows))
    plain = cache_layout.PLAIN.value
    observed = {
        "cached rows": Observed(rows, FP8),
        "cached FP8 bytes": Observed(torch.cat((body[:, :plain], scales), 1), EXACT, flips),
        "other cache bytes": Observed(rest.data, EXACT),
    }
    if rows.shape[1] == HEAD.value:
        observed["cached rotary values"] = Observed(rows[:, plain:], BF16)
    return observed
