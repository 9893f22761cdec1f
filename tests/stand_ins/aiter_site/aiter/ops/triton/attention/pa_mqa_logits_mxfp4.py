"""The indexer's logits, read from shuffled MXFP4 pages in place."""

import torch

from aiter import _gpu, _mx, _pages

SCHED_SLOT_CAP = 1 << 16
_SCHEDULED_FROM = 4


def cache_format(num_heads, head_size, page_size):
    run = 32 if num_heads >= 32 or head_size <= 64 else 16
    tile = min(page_size, 64)
    if page_size % run or page_size % tile:
        raise ValueError(f"pages of {page_size} keys are not whole runs and tiles")
    return {"n_per_tile": run, "d_per_tile": 16, "scale_lanes": 64 // run, "block_kv": tile}


def select_config(num_heads, head_size, next_n, page_size):
    waves = 3 if next_n >= 512 or (next_n == 1 and num_heads > 32) else 2
    return {"target_wgs": 4 * waves * torch.cuda.get_device_properties(0).multi_processor_count}


@_gpu.launch
def _schedule(context_lens, out):
    _gpu.build("MXFP4 schedule", max(16, 1 << (len(context_lens) - 1).bit_length()))
    out.zero_()[: len(context_lens)] = context_lens


def build_schedule(
    context_lens, next_n, num_heads, head_size, page_size=64, *, out, row_ends=None, max_model_len
):
    """Here a schedule is the lengths that it was made for, so that a stale one shows."""
    assert max_model_len, "a schedule is cut by the longest context"
    slots = select_config(num_heads, head_size, next_n, page_size)["target_wgs"]
    if not _SCHEDULED_FROM <= len(context_lens) <= slots:
        return None
    _schedule(context_lens, out[: 4 * slots])
    return out[: 4 * slots]


def _rows_class(rows):
    """The kernel's tiles follow the rows of an average request."""
    return 1 if rows == 1 else "few" if rows <= 8 else "some" if rows < 512 else "many"


@_gpu.launch
def paged_mxfp4_mqa_logits(
    q,
    q_scales,
    kv_cache,
    weights,
    context_lens,
    block_table,
    max_model_len,
    *,
    out_logits,
    clean_logits=True,
    schedule=None,
    row_ends=None,
    query_start_loc=None,
):
    packed, requests = query_start_loc is not None, len(block_table)
    assert _gpu.architecture() == "gfx950", "no MXFP4 logits on this GPU"
    assert q.ndim == (3 if packed else 4) and q.dtype == q_scales.dtype == torch.uint8
    assert requests == (len(query_start_loc) - 1 if packed else len(q))
    heads, head = q.shape[-2], 2 * q.shape[-1]
    assert _gpu.power_of_two(heads) and _gpu.power_of_two(head), f"{heads} heads of {head}"
    assert q_scales.shape == (*q.shape[:-1], head // _mx.GROUP)
    assert all(part.stride()[-2:] == (part.shape[-1], 1) for part in (q, q_scales))
    queries = _mx.unpack_fp4(q, q_scales).flatten(0, -3)
    rows = len(queries)
    assert weights.shape == (rows, heads) and weights.stride(1) == 1
    assert block_table.dtype == torch.int32 and block_table.stride(1) == 1
    assert out_logits.shape == (rows, max_model_len)
    pages, size = _pages.flat(kv_cache, head)
    assert pages.dtype == torch.uint8 and pages.stride(0) % 16 == 0, "misaligned pages"
    _gpu.require(weights.dtype == out_logits.dtype == torch.float32, "not float32")
    _gpu.dense(torch.int32, context_lens=context_lens)
    if schedule is not None:
        _gpu.require(schedule[:requests].equal(context_lens), "the schedule is another step's")

    each = max(1, rows // requests)
    starts = query_start_loc if packed else torch.arange(requests + 1, dtype=torch.int32) * each
    _gpu.build(
        "paged_mxfp4_mqa_logits",
        heads,
        "page stride",
        pages.stride(0),
        "rows",
        _rows_class(each),
        "packed" if packed else "uniform",
        "static" if schedule is None else "scheduled",
    )
    if row_ends is None:
        _gpu.require(not packed, "the stand-in needs the ends of packed rows")
        row_ends = (context_lens[:, None] - each + 1 + torch.arange(each)).flatten().int()
    assert row_ends.shape == (rows,)
    _gpu.dense(torch.int32, row_ends=row_ends, starts=starts)

    layout = cache_format(heads, head, size)
    shuffle = tuple(layout[name] for name in ("n_per_tile", "d_per_tile", "scale_lanes"))
    if not clean_logits:
        out_logits.fill_(torch.nan)
    for request, (start, stop) in enumerate(starts.unfold(0, 2, 1).tolist()):
        count = min(int(context_lens[request]), max_model_len)
        keys = _pages.read(kv_cache, head, shuffle, block_table[request], count)
        scores = (queries[start:stop] @ keys.T).relu()
        logits, out = (weights[start:stop, :, None] * scores).sum(1), out_logits[start:stop, :count]
        out.copy_(torch.where(torch.arange(count) < row_ends[start:stop, None], logits, out))
    return out_logits
