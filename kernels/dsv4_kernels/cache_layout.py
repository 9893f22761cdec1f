"""The bytes of vLLM's paged caches, and the only code that writes them.

A page of B rows holds all of its rows' data and then all of their scales:

    KV (`fp8_ds_mla`)  B x (448 FP8 + 64 BF16), then B x (7 UE8M0 bytes + a zero)
    index keys         B x 128 FP8,             then B x one float32

So `data[block, i]` is not a row. Pages of several layers share a block: the distance
between pages is `stride(0)`. A slot is block * B + i, and negative slots are skipped.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels import quant

HEAD = tl.constexpr(512)
GROUP = tl.constexpr(64)
PLAIN = tl.constexpr(448)
KV_DATA = tl.constexpr(576)
KV_SCALES = tl.constexpr(8)
INDEX_HEAD = tl.constexpr(128)
INDEX_SCALES = tl.constexpr(4)

KV_ROW_BYTES = KV_DATA.value + KV_SCALES.value
INDEX_ROW_BYTES = INDEX_HEAD.value + INDEX_SCALES.value


class Pages(NamedTuple):
    """One layer's cache, as one step sees it."""

    data: torch.Tensor
    """[blocks, rows, row width]: uint8, or float32 for a compressor's state."""
    table: torch.Tensor
    """int32 [requests, pages]: each request's blocks."""
    slots: torch.Tensor
    """int64 [tokens]: where each token is written. Compressed caches count in tokens too."""
    fnuz: bool = False

    @property
    def rows(self) -> int:
        return self.data.shape[1]

    def slots_of(self, requests: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Look request-local row numbers up in the table. Stray ones give some valid slot."""
        page = (rows // self.rows).clamp(0, self.table.shape[1] - 1)
        return self.table[requests, page].long().clamp(min=0) * self.rows + rows % self.rows


def parts(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views [blocks, rows, bytes] of the rows' data and of their scales."""
    blocks, rows, width = data.shape
    split = rows * (KV_DATA.value if width == KV_ROW_BYTES else INDEX_HEAD.value)
    page = data.view(blocks, rows * width)
    return page[:, :split].view(blocks, rows, -1), page[:, split:].view(blocks, rows, -1)


def put_rows(pages: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Scatter `rows` into [blocks, rows, width], skipping negative slots with no host wait."""
    if not len(slots):
        return
    # A skipped row repeats the write of a kept one, or else rewrites slot 0 with itself.
    kept = slots >= 0
    source = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    slots = slots[source].clamp(min=0)
    rows = torch.where(kept.any(), rows[source], pages[0, 0])
    pages[slots // pages.shape[1], slots % pages.shape[1]] = rows


def write_rows(cache: Pages, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Quantise rotated [n, 512] KV rows or [n, 128] index keys into their slots."""
    if rows.shape[1] == INDEX_HEAD.value:
        body, exponents = quant.quantize_fp8(rows)
        scales = quant.powers_of_two(exponents)[:, None].view(torch.uint8)
    else:
        groups = rows[:, : PLAIN.value].unflatten(1, (-1, GROUP.value))
        codes, exponents = quant.quantize_fp8(groups, cache.fnuz)
        rotary = rows[:, PLAIN.value :].bfloat16().contiguous().view(torch.uint8)
        body = torch.cat((codes.flatten(1), rotary), 1)
        scales = torch.nn.functional.pad(exponents, (0, 1))
    for part, values in zip(parts(cache.data), (body, scales), strict=True):
        put_rows(part, slots, values)


def read_rows(cache: Pages, slots: torch.Tensor) -> torch.Tensor:
    """The float32 KV rows or index keys in `slots`, which may have any shape."""
    body, scales = (part[slots // cache.rows, slots % cache.rows] for part in parts(cache.data))
    if body.shape[-1] == INDEX_HEAD.value:
        return quant.decode_fp8(body) * scales.view(torch.float32)
    groups = quant.decode_fp8(body[..., : PLAIN.value], cache.fnuz).unflatten(-1, (-1, GROUP.value))
    plain = groups * quant.powers_of_two(scales[..., :-1, None])
    rotary = body[..., PLAIN.value :].view(torch.bfloat16).float()
    return torch.cat((plain.flatten(-2), rotary), -1)


@triton.jit
def page_of(data_ptr, stride, table_ptr, rows, ROWS: tl.constexpr):
    """The start of the page that holds each of one request's `rows`."""
    block = tl.maximum(tl.load(table_ptr + rows // ROWS), 0)
    return data_ptr + block.to(tl.int64) * stride


@triton.jit
def store_row(
    data_ptr, stride, slot, row, ROWS: tl.constexpr, FNUZ: tl.constexpr, CASTS: tl.constexpr
):
    """`write_rows` for one float32 [1, width] row."""
    page_ptr = data_ptr + slot // ROWS * stride
    i = slot % ROWS
    if row.shape[1] == INDEX_HEAD:
        codes, exponents = quant.encode_fp8(row, False, CASTS)
        tl.store(page_ptr + i * INDEX_HEAD + tl.arange(0, INDEX_HEAD)[None, :], codes)
        scale_ptr = (page_ptr + ROWS * INDEX_HEAD).to(tl.pointer_type(tl.float32))
        tl.store(scale_ptr + i + tl.arange(0, 1), quant.power_of_two(exponents))
    else:
        groups = tl.reshape(row, (KV_SCALES, GROUP))
        codes, exponents = quant.encode_fp8(groups, FNUZ, CASTS)
        group = tl.arange(0, KV_SCALES)
        channel = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        row_ptr = page_ptr + i * KV_DATA
        tl.store(row_ptr + channel, codes, channel < PLAIN)
        rotary_ptr = (row_ptr + PLAIN).to(tl.pointer_type(tl.bfloat16))
        tl.store(rotary_ptr + (channel - PLAIN), groups.to(tl.bfloat16), channel >= PLAIN)
        exponents = tl.where(group * GROUP < PLAIN, exponents, 0).to(tl.uint8)
        tl.store(page_ptr + ROWS * KV_DATA + i * KV_SCALES + group, exponents)


@triton.jit
def load_kv(
    page_ptrs, rows, ROWS: tl.constexpr, FNUZ: tl.constexpr, CASTS: tl.constexpr,
    PINNED: tl.constexpr = False,
):  # fmt: skip
    """`read_rows` as a tuple of eight BF16 [n, 64] tiles.

    Masks are costly here, so callers point their spare lanes at some row that is written.
    `PINNED` adds a select that is always true. Triton moves no layout change above a select;
    without one, AMD GPUs shuffle single bytes through LDS and widen them for each product.
    """
    i = rows % ROWS
    row_ptrs = tl.multiple_of(page_ptrs + i * KV_DATA, 16)
    scale_ptrs = (page_ptrs + ROWS * KV_DATA + i * KV_SCALES).to(tl.pointer_type(tl.int64))
    exponents = tl.load(scale_ptrs)
    channel = tl.arange(0, GROUP)[None, :]
    tiles = ()
    for group in tl.static_range(PLAIN // GROUP):
        codes = tl.load(row_ptrs[:, None] + group * GROUP + channel)
        scale = quant.power_of_two((exponents >> (8 * group)) & 0xFF) * (0.5 if FNUZ else 1.0)
        values = quant.widen_fp8(codes, CASTS and not FNUZ) * scale[:, None]
        values = quant.exact_bf16(values)
        if PINNED:
            values = tl.where(tl.program_id(0) >= 0, values, tl.zeros_like(values))
        tiles += (values,)
    rotary_ptrs = tl.multiple_of((row_ptrs + PLAIN).to(tl.pointer_type(tl.bfloat16)), 16)
    tiles += (tl.load(rotary_ptrs[:, None] + channel),)
    return tiles
