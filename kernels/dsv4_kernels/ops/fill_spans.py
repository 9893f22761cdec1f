"""Turn vLLM's description of a step, request by request, into one span for each token."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import checks
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.tl_dims import SPAN_END, SPAN_FIRST, SPAN_REQUEST, SPAN_SIZE

_BLOCK = 1024  # Untuned.


def fill_spans_reference(
    spans: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    slot_mapping: torch.Tensor,
    replay_start: torch.Tensor,
    window: int,
    causal: bool,
) -> None:
    """Fill `Batch.spans`. No window reaches before its request's `replay_start`.

    Without `causal`, all of a request's tokens see one another and a full window before them.
    A token with a negative slot is padding.
    """
    token = torch.arange(len(spans), device=spans.device, dtype=query_start_loc.dtype)
    request = torch.searchsorted(query_start_loc[1:], token, right=True)
    request = request.clamp(max=len(seq_lens) - 1)
    offset = token - query_start_loc[request]
    num_cached = seq_lens[request] - (query_start_loc[request + 1] - query_start_loc[request])
    end = num_cached + offset + 1 if causal else seq_lens[request]
    first = torch.maximum((end if causal else num_cached) - window, replay_start[request])
    is_real = (token < query_start_loc[len(seq_lens)]) & (slot_mapping[: len(spans)] >= 0)
    spans.copy_(torch.stack((request, first, end, offset), 1) * is_real[:, None])


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slot_mapping_ptr"])
def _spans_kernel(
    spans_ptr,
    query_start_loc_ptr,
    seq_lens_ptr,
    slot_mapping_ptr,
    replay_start_ptr,
    num_tokens,
    window,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """spans [tokens, 4]. Grid: (requests + 1,). A program walks over one request's tokens.

    The last program clears the padding after the last request.
    """
    request = tl.program_id(0)
    exists = request < tl.num_programs(0) - 1
    start = tl.load(query_start_loc_ptr + request)
    stop = tl.minimum(tl.load(query_start_loc_ptr + request + 1, exists, num_tokens), num_tokens)
    seq_len = tl.load(seq_lens_ptr + request, exists, 0)
    replay_start = tl.load(replay_start_ptr + request, exists, 0)
    num_cached = seq_len - (stop - start)
    column = tl.arange(0, SPAN_SIZE)[None, :]
    for block_start in range(0, stop - start, BLOCK):
        offset = block_start + tl.arange(0, BLOCK)[:, None]
        mask = start + offset < stop
        is_real = tl.load(slot_mapping_ptr + start + offset, mask & exists, -1) >= 0
        end = num_cached + offset + 1 if CAUSAL else seq_len
        first = tl.maximum((end if CAUSAL else num_cached) - window, replay_start)
        span = tl.where(column == SPAN_END, end, offset)
        span = tl.where(
            column == SPAN_REQUEST, request, tl.where(column == SPAN_FIRST, first, span)
        )
        tl.store(
            spans_ptr + (start + offset) * SPAN_SIZE + column, tl.where(is_real, span, 0), mask
        )


def fill_spans_triton(
    gpu: Gpu,
    spans: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    slot_mapping: torch.Tensor,
    replay_start: torch.Tensor,
    window: int,
    causal: bool,
) -> None:
    """int32 spans [tokens, 4], from tensors by request and `slot_mapping` by token. One launch."""
    checks.contiguous(query_start_loc=query_start_loc, seq_lens=seq_lens, replay_start=replay_start)
    checks.contiguous(spans=spans, slot_mapping=slot_mapping)
    _spans_kernel[(len(seq_lens) + 1,)](
        spans_ptr=spans,
        query_start_loc_ptr=query_start_loc,
        seq_lens_ptr=seq_lens,
        slot_mapping_ptr=slot_mapping,
        replay_start_ptr=replay_start,
        num_tokens=len(spans),
        window=window,
        CAUSAL=causal,
        BLOCK=_BLOCK,
    )
