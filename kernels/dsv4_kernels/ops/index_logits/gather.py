"""Copy the index keys of a run's prefills out of their pages."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks, dims, kv_cache, quant
from dsv4_kernels.batch import Prefills
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.ops.index_logits.reference import GatheredKeys, gathered_rows
from dsv4_kernels.tl_dims import (
    INDEX_HEAD_DIM,
    PREFILL_CONTEXT,
    PREFILL_REQUEST,
    PREFILL_SEQ_LEN,
    PREFILL_SIZE,
)

_BLOCK = 64  # Untuned.


@triton.jit(
    do_not_specialize=["block_table_stride"], do_not_specialize_on_alignment=["block_table_ptr"]
)
def _gather_keys_kernel(
    keys,
    block_table_ptr,
    block_table_stride,
    prefills_ptr,
    codes_ptr,
    scales_ptr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Pages to codes [rows, 128] and scales [rows]. Grid: (blocks of rows, prefills)."""
    entry_ptr = prefills_ptr + tl.program_id(1) * PREFILL_SIZE
    num_keys = tl.load(entry_ptr + PREFILL_SEQ_LEN) // RATIO
    if tl.program_id(0) * BLOCK >= num_keys:
        return
    key = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    table_ptr = (
        block_table_ptr + tl.load(entry_ptr + PREFILL_REQUEST).to(tl.int64) * block_table_stride
    )
    page_ptrs = kv_cache.page_of(keys, table_ptr, tl.minimum(key, num_keys - 1))
    row_ptrs, scale_ptrs = kv_cache.index_key_ptrs(keys, page_ptrs, key % keys.PAGE_SIZE)
    words = quant.without_negative_zeros(kv_cache.load_index_words(row_ptrs, keys.TILED))
    row = tl.load(entry_ptr + PREFILL_CONTEXT) // RATIO + key
    word = row[:, None] * (INDEX_HEAD_DIM // 4) + tl.arange(0, INDEX_HEAD_DIM // 4)[None, :]
    tl.store(codes_ptr.to(tl.pointer_type(tl.int32)) + word, words, key[:, None] < num_keys)
    tl.store(scales_ptr + row, tl.load(scale_ptrs), key < num_keys)


def gather_index_keys_triton(gpu: Gpu, keys: PagedCache, prefills: Prefills) -> GatheredKeys:
    """One launch for all of the prefills."""
    checks.shaped("the keys", keys.data, torch.uint8, None, None, dims.INDEX_ROW_BYTES)
    keys.check_layout()
    checks.contiguous(prefills=prefills.table)
    table, ratio = prefills.table, keys.compress_ratio
    rows = gathered_rows(prefills.context, ratio)
    codes = table.new_empty(rows, dims.INDEX_HEAD_DIM, dtype=torch.uint8)
    scales = table.new_empty(rows, dtype=torch.float32)
    _gather_keys_kernel[dims.cdiv(prefills.context // ratio, _BLOCK), len(table)](
        keys=keys.pages,
        block_table_ptr=keys.block_table,
        block_table_stride=keys.block_table.stride(0),
        prefills_ptr=table,
        codes_ptr=codes,
        scales_ptr=scales,
        RATIO=ratio,
        BLOCK=_BLOCK,
    )
    return GatheredKeys(codes, scales, table, ratio)
