"""A batch of requests over paged caches in which every unused byte is NaN."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dsv4_kernels import dims, kv_cache
from dsv4_kernels.batch import Batch, split_runs
from dsv4_kernels.cases.case import BF16, EXACT, FP8, Case, Inputs, Observed
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.kv_cache import CacheFormat, PagedCache
from dsv4_kernels.ops.fill_spans import fill_spans_reference
from dsv4_kernels.released import FLASH

WINDOW = FLASH.sliding_window
Requests = Sequence[tuple[int, int]]
"""For each request, its tokens already cached and its tokens in this step."""

# Single tokens on either side of each boundary, a draft block, and a request with no tokens.
DECODE = [(0, 1), (3, 1), (126, 1), (127, 1), (0, 0), (128, 1), (253, 7), (700, 1)]
MIXED = [(511, 1), (190, 70), (5, 2)]
FRESH = [(0, 67)]
PREFILLS = [(0, 65), (203, 66)]
FEW = [(255, 1), (300, 4)]
NOTHING = [(9, 0)]

_FILL_ROWS = 1 << 16


class Layout(NamedTuple):
    """How a generation's caches are paged. The defaults are V4's."""

    window_page_size: int = 64
    block_size: int = dims.BLOCK_SIZE
    tiled_keys: bool = False


V4_LAYOUT, V41_LAYOUT = Layout(), Layout(32, 128)


def layout_of(window: PagedCache | None = None, compressed: PagedCache | None = None) -> Layout:
    """One in which these caches have the pages that they have."""
    layout = V4_LAYOUT if window is None else Layout(window.page_size)
    if compressed is None:
        return layout
    return layout._replace(
        block_size=compressed.page_size * compressed.compress_ratio,
        tiled_keys=compressed.format is CacheFormat.TILED_INDEX_KEYS,
    )


class RandomBatch:
    def __init__(
        self,
        rng: Rng,
        requests: Requests,
        padding: int = 0,
        causal: bool = True,
        past_4_gib: bool = False,
        layout: Layout = V4_LAYOUT,
    ) -> None:
        self.layout = layout
        self.rng, self.requests, self.past_4_gib = rng, requests, past_4_gib
        self.seq_lens = [cached + new for cached, new in requests]
        self.query_start_loc = [0, *itertools.accumulate(new for _, new in requests)]
        self.num_tokens = self.query_start_loc[-1] + padding
        pairs = [(i, cached + j) for i, (cached, new) in enumerate(requests) for j in range(new)]
        table = rng.tensor(pairs + [(0, 0)] * padding, torch.int64).view(-1, 2)
        self.token_to_request, self.positions = table[:, 0], table[:, 1].contiguous()
        self.is_real = torch.arange(self.num_tokens, device=rng.device) < self.query_start_loc[-1]
        angles = rng.floats(max(self.seq_lens) + 1, dims.ROPE_DIM // 2) * 3
        self.cos_sin_cache = torch.cat((angles.cos(), angles.sin()), 1)

        spans = rng.integers(0, 9, self.num_tokens, dims.SPAN_SIZE)
        slot_mapping, replay_start = self.is_real.long() - 1, rng.tensor([0] * len(requests))
        self.span_inputs = (
            rng.tensor(self.query_start_loc),
            rng.tensor(self.seq_lens),
            slot_mapping,
            replay_start,
            WINDOW,
            causal,
        )
        fill_spans_reference(spans, *self.span_inputs)
        window = WINDOW if causal else WINDOW + max(new for _, new in requests)
        runs = split_runs(self.query_start_loc, self.seq_lens, self.num_tokens, rng.device)
        self.batch = Batch(spans, runs, window)

    def _pages(
        self, format: CacheFormat, *, block_size: int, page_size: int, width: int, keep: int
    ) -> PagedCache:
        """Shuffled pages of `block_size` tokens, for each step and the `keep` tokens before it."""
        held = [
            range(max(cached - keep, 0) // block_size, dims.cdiv(cached + new, block_size))
            for cached, new in self.requests
        ]
        counts = [len(pages) for pages in held]
        # As in vLLM, block 0 stands for every page that is not held.
        blocks = self.rng.permutation(sum(counts)).int() + 1
        table = blocks.new_zeros(len(held), max(pages.stop for pages in held) + 1)
        for row, pages, own in zip(table, held, blocks.split(counts), strict=True):
            row[pages.start : pages.stop] = own
        dtype = torch.float32 if format is CacheFormat.STATE else torch.uint8
        shape = (len(blocks) + 1, page_size, width * dtype.itemsize)
        data = torch.full(shape, 0xFF, dtype=torch.uint8, device=table.device).view(dtype)
        slots = table[self.token_to_request, self.positions // block_size].long() * block_size
        slots = torch.where(self.is_real, slots + self.positions % block_size, -1)
        return PagedCache(self.rng.strided(data, self.past_4_gib), table, slots, format)

    def _slots(self, cache: PagedCache, ranges: Sequence[range]) -> torch.Tensor:
        """Those of a range of rows in each request."""
        rows = [torch.arange(each.start, each.stop, device=self.rng.device) for each in ranges]
        requests = [torch.full_like(each, i) for i, each in enumerate(rows)]
        return cache.slots_of(torch.cat(requests), torch.cat(rows))

    def _fill(self, cache: PagedCache, ranges: Sequence[range], head_dim: int) -> None:
        for slots in self._slots(cache, ranges).split(_FILL_ROWS):
            kv_cache.write_rows(cache, slots, self.rng.heavy_tailed(len(slots), head_dim))

    def window(self, filled: bool = True) -> PagedCache:
        format, size = kv_cache.window_format(self.rng.fnuz_window), self.layout.window_page_size
        cache = self._pages(
            format, block_size=size, page_size=size, width=dims.KV_ROW_BYTES, keep=WINDOW
        )
        if filled:
            held = [range(max(cached - WINDOW, 0), cached + new) for cached, new in self.requests]
            self._fill(cache, held, dims.HEAD_DIM)
        return cache

    def compressed(self, ratio: int, index_keys: bool = False, filled: bool = True) -> PagedCache:
        _, block_size, is_tiled = self.layout
        key_format = CacheFormat.TILED_INDEX_KEYS if is_tiled else CacheFormat.INDEX_KEYS
        cache = self._pages(
            key_format if index_keys else CacheFormat.KV,
            block_size=block_size,
            page_size=block_size // ratio,
            width=dims.INDEX_ROW_BYTES if index_keys else dims.KV_ROW_BYTES,
            keep=max(self.seq_lens),
        )._replace(compress_ratio=ratio)
        if filled:
            head_dim = dims.INDEX_HEAD_DIM if index_keys else dims.HEAD_DIM
            self._fill(cache, [range(length // ratio) for length in self.seq_lens], head_dim)
        return cache

    def state(self, ratio: int, head_dim: int, overlap: bool) -> PagedCache:
        """A compressor's state, holding the tokens before this step. The page sizes are vLLM's."""
        size, keep = (4, 2 * ratio - 1) if overlap else (8, ratio - 1)
        width = 2 * dims.state_dim(head_dim, overlap)
        cache = self._pages(
            CacheFormat.STATE, block_size=size, page_size=size, width=width, keep=keep
        )
        held = [range(max(cached - keep, 0), cached) for cached, _ in self.requests]
        slots = self._slots(cache, held)
        kv_cache.scatter_rows(cache.data, slots, self.rng.floats(len(slots), width))
        return cache

    def ring(self, rows: int) -> PagedCache:
        """The state of V4.1's compressor: a block for each request, full of earlier tokens."""
        rng, count = self.rng, len(self.requests)
        data = rng.strided(rng.floats(count + 1, rows, 2 * dims.HEAD_DIM), self.past_4_gib)
        table = torch.nn.functional.pad(rng.permutation(count).int()[:, None] + 1, (0, 1))
        return PagedCache(data, table, self.is_real.long() - 1, CacheFormat.STATE)


def batch_case(
    builder: Callable[..., Inputs],
    name: str,
    requests: Requests,
    *args: Any,
    padding: int = 0,
    causal: bool = True,
    past_4_gib: bool = False,
    layout: Layout = V4_LAYOUT,
    quick: bool = False,
    **options: Any,
) -> Case:
    """A case whose builder, named after its op, takes a `RandomBatch`."""

    def make(rng: Rng) -> Inputs:
        step = RandomBatch(rng, requests, padding, causal, past_4_gib, layout)
        return builder(step, *args, **options)

    return Case(builder.__name__, name, make, past_4_gib, quick)


def spread(num_tokens: int, max_seq_len: int = 512) -> Requests:
    """A few requests that share the tokens. The first ends at `max_seq_len`, and the rest earlier.

    The default ends a row of each compressor.
    """
    count = max(min(num_tokens, 4), dims.cdiv(num_tokens, max_seq_len))
    news = [num_tokens // count + (i < num_tokens % count) for i in range(count)]
    return [((max_seq_len - new) * (count - i) // count, new) for i, new in enumerate(news)]


def observe_rows(cache: PagedCache, slots: torch.Tensor, flips: float) -> dict[str, Observed]:
    """The rows written to `slots`, of whose bytes a fraction `flips` may differ, and all else."""
    slots = slots[slots >= 0]
    rest = cache._replace(data=cache.data.contiguous().clone())
    rows = kv_cache.read_rows(cache, slots)
    data, scales = cache.gather_bytes(slots)
    kv_cache.write_rows(rest, slots, torch.zeros_like(rows))
    observed = {
        "cached rows": Observed(rows, FP8),
        "cached FP8 bytes": Observed(
            torch.cat((data[:, : dims.NOPE_DIM], scales), 1), EXACT, flips
        ),
        "other cache bytes": Observed(rest.data, EXACT),
    }
    if not cache.format.is_index:
        observed["cached rotary values"] = Observed(rows[:, dims.NOPE_DIM :], BF16)
    return observed
