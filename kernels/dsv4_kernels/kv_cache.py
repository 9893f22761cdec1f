"""The bytes of vLLM's paged caches, and the only code that writes them.

A page of B rows holds all of its rows' data and then all of their scales:

    KV (`fp8_ds_mla`)  B x (448 FP8 + 64 BF16), then B x (7 UE8M0 bytes + a zero)
    index keys         B x 128 FP8,             then B x one float32

In V4.1's index keys on ROCm, the codes are tiled: 16 bytes of each of 16 rows, then their next 16.

So `data[block, i]` is not a row. Pages of several layers share a block: the distance
between pages is `stride(0)`. A slot is block * B + i, and negative slots are skipped.
"""

import enum
import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, quant
from dsv4_kernels.groups import constant
from dsv4_kernels.tl_dims import (
    INDEX_HEAD_DIM,
    KV_DATA_BYTES,
    KV_GROUP,
    KV_SCALE_BYTES,
    NOPE_DIM,
)


class CacheFormat(enum.Enum):
    KV = enum.auto()
    KV_FNUZ = enum.auto()
    """The same layout, in gfx942's FP8. vLLM uses it for the window there."""
    INDEX_KEYS = enum.auto()
    TILED_INDEX_KEYS = enum.auto()
    STATE = enum.auto()
    """A compressor's plain float32 rows."""

    @property
    def is_index(self) -> bool:
        return self in (CacheFormat.INDEX_KEYS, CacheFormat.TILED_INDEX_KEYS)


_TILE = constant(16)
"""The rows and bytes in a tile of index keys."""


def window_format(fnuz: bool) -> CacheFormat:
    return CacheFormat.KV_FNUZ if fnuz else CacheFormat.KV


class Pages(NamedTuple):
    """A cache's data, as a kernel takes it.

    The block table and the slots are not here: `do_not_specialize` does not reach into a tuple.
    """

    ptr: torch.Tensor
    stride: int
    """The distance between pages."""
    PAGE_SIZE: tl.constexpr
    FNUZ: tl.constexpr
    FP8_SCALE: tl.constexpr
    """What one of its FP8 bytes is worth, against the same byte as OCP."""
    TILED: tl.constexpr


@functools.cache
def _page_constants(page_size: int, format: CacheFormat) -> tuple[tl.constexpr, ...]:
    fnuz, tiled = format is CacheFormat.KV_FNUZ, format is CacheFormat.TILED_INDEX_KEYS
    return tuple(map(constant, (page_size, fnuz, 0.5 if fnuz else 1.0, tiled)))


class PagedCache(NamedTuple):
    """One layer's cache, as one step sees it."""

    data: torch.Tensor
    """uint8 [blocks, page size, bytes in a row], or for a state float32 [..., channels]."""
    block_table: torch.Tensor
    """int32 [requests, pages]."""
    slot_mapping: torch.Tensor
    """int64 [tokens]: where each token is written. Compressed caches count in tokens too."""
    format: CacheFormat
    compress_ratio: int = 1
    """The tokens that a row stands for."""

    @property
    def page_size(self) -> int:
        """The rows in a page."""
        return self.data.shape[1]

    @property
    def fnuz(self) -> bool:
        return self.format is CacheFormat.KV_FNUZ

    @property
    def pages(self) -> Pages:
        return Pages(self.data, self.data.stride(0), *_page_constants(self.page_size, self.format))

    def check_layout(self) -> None:
        """Kernels take the distance between pages and between requests, and no other stride."""
        checks.contiguous_rows(cache=self.data, block_table=self.block_table)
        checks.contiguous(slot_mapping=self.slot_mapping)

    def slots_of(self, requests: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Look request-local row numbers up in the block table. Stray ones give some valid slot."""
        page = (rows // self.page_size).clamp(0, self.block_table.shape[1] - 1)
        block = self.block_table[requests, page].long().clamp(min=0)
        return block * self.page_size + rows % self.page_size

    def data_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two views [blocks, page size, bytes] of a quantized cache."""
        blocks, page_size, row_bytes = self.data.shape
        split = page_size * (dims.INDEX_HEAD_DIM if self.format.is_index else dims.KV_DATA_BYTES)
        pages = self.data.view(blocks, page_size * row_bytes)
        data, scales = pages[:, :split], pages[:, split:]
        return data.view(blocks, page_size, -1), scales.view(blocks, page_size, -1)

    def gather_bytes(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The data bytes and the scale bytes of the rows in `slots`, which may have any shape."""
        data, scales = self.data_and_scales()
        block, row = slots // self.page_size, slots % self.page_size
        if self.format is not CacheFormat.TILED_INDEX_KEYS:
            return data[block, row], scales[block, row]
        pieces, places = _pieces(data, slots)
        codes = pieces[places // pieces.shape[1], places % pieces.shape[1]]
        return codes.flatten(-2), scales[block, row]


def _pieces(codes: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Tiled codes as pages of 16-byte pieces, and the slots of the eight that make up each row."""
    side = _TILE.value
    count = dims.INDEX_HEAD_DIM // side
    first = slots // side * side * count + slots % side
    places = first[..., None] + side * torch.arange(count, device=slots.device)
    return codes.view(len(codes), -1, side), places


def scatter_rows(pages: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Write `rows` into [blocks, page size, width], skipping negative slots with no host wait."""
    if not len(slots):
        return
    # A skipped row repeats the write of a kept one, or else rewrites slot 0 with itself.
    kept = slots >= 0
    source = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    slots = slots[source].clamp(min=0)
    rows = torch.where(kept.any(), rows[source], pages[0, 0])
    pages[slots // pages.shape[1], slots % pages.shape[1]] = rows


def write_rows(cache: PagedCache, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Quantize rotated [n, 512] KV rows or [n, 128] index keys into their slots."""
    if cache.format.is_index:
        data, exponents = quant.quantize_fp8(rows)
        scales = quant.decode_ue8m0(exponents)[:, None].view(torch.uint8)
    else:
        groups = rows[:, : dims.NOPE_DIM].unflatten(1, (-1, dims.KV_GROUP))
        codes, exponents = quant.quantize_fp8(groups, cache.fnuz)
        rope_bytes = rows[:, dims.NOPE_DIM :].bfloat16().contiguous().view(torch.uint8)
        data = torch.cat((codes.flatten(1), rope_bytes), 1)
        scales = torch.nn.functional.pad(exponents, (0, 1))
    data_pages, scale_pages = cache.data_and_scales()
    scatter_rows(scale_pages, slots, scales)
    if cache.format is CacheFormat.TILED_INDEX_KEYS:
        data_pages, places = _pieces(data_pages, slots)
        slots, data = places.flatten(), data.reshape(-1, _TILE.value)
    scatter_rows(data_pages, slots, data)


def read_rows(cache: PagedCache, slots: torch.Tensor) -> torch.Tensor:
    """The float32 KV rows or index keys in `slots`, which may have any shape."""
    data, scales = cache.gather_bytes(slots)
    if cache.format.is_index:
        return quant.decode_fp8(data) * scales.view(torch.float32)
    codes = quant.decode_fp8(data[..., : dims.NOPE_DIM], cache.fnuz)
    nope = codes.unflatten(-1, (-1, dims.KV_GROUP)) * quant.decode_ue8m0(scales[..., :-1, None])
    rope = data[..., dims.NOPE_DIM :].view(torch.bfloat16).float()
    return torch.cat((nope.flatten(-2), rope), -1)


@triton.jit
def page_of(pages, block_table_ptr, rows):
    """The start of the page that holds each of one request's `rows`."""
    block = tl.maximum(tl.load(block_table_ptr + rows // pages.PAGE_SIZE), 0)
    return pages.ptr + block.to(tl.int64) * pages.stride


@triton.jit
def index_key_ptrs(pages, page_ptrs, i):
    """The first code and the scale of row `i` in each of these pages of index keys."""
    scale_ptrs = (page_ptrs + pages.PAGE_SIZE * INDEX_HEAD_DIM).to(tl.pointer_type(tl.float32))
    if pages.TILED:
        row_ptrs = page_ptrs + i // _TILE * (_TILE * INDEX_HEAD_DIM) + i % _TILE * _TILE
    else:
        row_ptrs = page_ptrs + i * INDEX_HEAD_DIM
    return row_ptrs, scale_ptrs + i


@triton.jit
def index_key_offsets(TILED: tl.constexpr, ITEM_BYTES: tl.constexpr = 1):
    """From a key's first code to each of its items, in items."""
    item = tl.arange(0, INDEX_HEAD_DIM // ITEM_BYTES)
    if TILED:
        PIECE: tl.constexpr = _TILE // ITEM_BYTES
        item = item // PIECE * (_TILE * PIECE) + item % PIECE
    return item


@triton.jit
def load_index_words(row_ptrs, TILED: tl.constexpr):
    """[keys, 32]: their codes, four to an int32."""
    word_ptrs = tl.multiple_of(row_ptrs[:, None].to(tl.pointer_type(tl.int32)), (16, 16))
    return tl.load(word_ptrs + index_key_offsets(TILED, 4))


@triton.jit
def store_index_key(pages, slot, key, FP8_CASTS: tl.constexpr):
    """`write_rows` for one float32 [1, 128] index key."""
    PAGE_SIZE: tl.constexpr = pages.PAGE_SIZE
    page_ptr = pages.ptr + slot // PAGE_SIZE * pages.stride
    row_ptr, scale_ptr = index_key_ptrs(pages, page_ptr, slot % PAGE_SIZE)
    codes, exponents = quant.quantize_fp8_tile(key, False, FP8_CASTS)
    tl.store(row_ptr + index_key_offsets(pages.TILED)[None, :], codes)
    tl.store(scale_ptr + tl.arange(0, 1), quant.ue8m0_to_fp32(exponents))


@triton.jit
def store_kv_row(pages, slot, row, FP8_CASTS: tl.constexpr):
    """`write_rows` for one float32 [1, 512] KV row. The last of its eight groups stays BF16."""
    PAGE_SIZE: tl.constexpr = pages.PAGE_SIZE
    page_ptr = pages.ptr + slot // PAGE_SIZE * pages.stride
    i = slot % PAGE_SIZE
    groups = tl.reshape(row, (KV_SCALE_BYTES, KV_GROUP))
    codes, exponents = quant.quantize_fp8_tile(groups, pages.FNUZ, FP8_CASTS)
    group = tl.arange(0, KV_SCALE_BYTES)
    channel = group[:, None] * KV_GROUP + tl.arange(0, KV_GROUP)[None, :]
    row_ptr = page_ptr + i * KV_DATA_BYTES
    tl.store(row_ptr + channel, codes, channel < NOPE_DIM)
    rope_ptr = (row_ptr + NOPE_DIM).to(tl.pointer_type(tl.bfloat16))
    tl.store(rope_ptr + (channel - NOPE_DIM), groups.to(tl.bfloat16), channel >= NOPE_DIM)
    exponents = tl.where(group * KV_GROUP < NOPE_DIM, exponents, 0).to(tl.uint8)
    tl.store(page_ptr + PAGE_SIZE * KV_DATA_BYTES + i * KV_SCALE_BYTES + group, exponents)


@triton.jit
def _joined(tiles):
    """Half as many tiles of twice the width. No value leaves its register."""
    joined = ()
    for i in tl.static_range(len(tiles) // 2):
        pair = tl.permute(tl.join(tiles[2 * i], tiles[2 * i + 1]), (0, 2, 1))
        joined += (tl.reshape(pair, (pair.shape[0], 2 * pair.shape[2])),)
    return joined


@triton.jit
def _pinned(tile):
    """`tile` itself, as the maximum over an axis of one.

    Triton 3.6 and 3.8 choose the matrix unit's layout from the narrowest type that led to an
    operand, and then move single bytes through LDS. They do not look past a reduction. Remove this
    when the decode kernel's loop has the same LDS instructions without it.
    """
    bits = tl.reshape(tile.to(tl.int16, bitcast=True), (tile.shape[0], tile.shape[1], 1))
    return tl.max(bits, 2).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def fetch_kv_rows(page_ptrs, i, page_size, AS_WORDS: tl.constexpr, SHORT_LOADS: tl.constexpr):
    """Row `i` of each page as it is stored: its scales, each group's FP8, and its BF16.

    Masks are costly here, so callers point their spare lanes at some row that is written.
    """
    row_ptrs = tl.multiple_of(page_ptrs + i * KV_DATA_BYTES, 16)
    scale_ptrs = page_ptrs + page_size * KV_DATA_BYTES + i * KV_SCALE_BYTES
    # One load brings a row's eight scales.
    exponents = tl.load(scale_ptrs.to(tl.pointer_type(tl.int64)))
    channel = tl.arange(0, KV_GROUP)[None, :]
    groups = ()
    for group in tl.static_range(NOPE_DIM // KV_GROUP):
        group_ptrs = row_ptrs[:, None] + group * KV_GROUP
        if AS_WORDS:
            groups += (quant.load_words(group_ptrs, KV_GROUP, SHORT_LOADS=SHORT_LOADS),)
        else:
            groups += (tl.load(group_ptrs + channel),)
    rope_ptrs = tl.multiple_of((row_ptrs + NOPE_DIM).to(tl.pointer_type(tl.bfloat16)), 16)
    return exponents, groups, tl.load(rope_ptrs[:, None] + channel)


@triton.jit
def dequantize_kv_rows(
    fetched, fp8_scale, FP8_CASTS: tl.constexpr, FNUZ_CASTS: tl.constexpr, BLOCK_D: tl.constexpr
):
    """`read_rows` from `fetch_kv_rows`, as a tuple of BF16 [n, BLOCK_D] tiles.

    `fp8_scale` is what an OCP byte is worth: 0.5 in a fnuz cache, which `FP8_CASTS` cannot read.
    `FNUZ_CASTS` reads either kind, from words.
    """
    exponents, groups, rope = fetched
    tiles = ()
    for group in tl.static_range(len(groups)):
        scale = quant.ue8m0_to_fp32((exponents >> (8 * group)) & 0xFF)
        codes = groups[group]
        if FNUZ_CASTS:
            values = quant.words_as_fnuz(codes).to(tl.float32) * (scale * (2 * fp8_scale))[:, None]
        else:
            if codes.dtype == tl.int32:
                codes = quant.words_as_bytes(codes)
            values = quant.fp8_to_fp32(codes, FP8_CASTS) * (scale * fp8_scale)[:, None]
        tiles += (quant.truncate_to_bf16(values),)  # Exact: FP8 times a power of two.
    tiles += (rope,)
    for doubling in tl.static_range(3):
        if KV_GROUP * 2**doubling < BLOCK_D:
            tiles = _joined(tiles)
    pinned = ()
    for j in tl.static_range(len(tiles)):
        pinned += (_pinned(tiles[j]),)
    return pinned


@triton.jit
def load_kv_rows(pages, block_table_ptr, rows, FP8_CASTS: tl.constexpr, BLOCK_D: tl.constexpr):
    """Fetch and dequantize some of one request's `rows`."""
    page_ptrs, i = page_of(pages, block_table_ptr, rows), rows % pages.PAGE_SIZE
    fetched = fetch_kv_rows(page_ptrs, i, pages.PAGE_SIZE, AS_WORDS=False, SHORT_LOADS=False)
    OCP_CASTS: tl.constexpr = FP8_CASTS and not pages.FNUZ
    return dequantize_kv_rows(fetched, pages.FP8_SCALE, OCP_CASTS, False, BLOCK_D)
