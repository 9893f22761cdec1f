"""The indexer's choice as a mask, for tokens that read all rows together and ignore the others."""

import torch
import triton
import triton.language as tl

from dsv4_kernels import dims
from dsv4_kernels.batch import Run


@triton.jit(do_not_specialize=["first_token"])
def _mask_kernel(topk_indices_ptr, out_ptr, first_token, top_k, width, BLOCK_K: tl.constexpr):
    """topk_indices [tokens, k] to out [tokens of the run, width]. Grid: (tokens of the run,)."""
    token_in_run = tl.program_id(0).to(tl.int64)
    out_ptr += token_in_run * width
    i = tl.arange(0, BLOCK_K)
    rows = tl.load(topk_indices_ptr + (first_token + token_in_run) * top_k + i, i < top_k, -1)
    for start in range(0, width, BLOCK_K):
        tl.store(out_ptr + start + i, 0, start + i < width)
    tl.debug_barrier()  # Other lanes overwrite these zeros.
    tl.store(out_ptr + rows, 1, (rows >= 0) & (rows < width))


def topk_mask(topk_indices: torch.Tensor, run: Run, width: int) -> torch.Tensor:
    """int8 [tokens of the run, width], with a 1 for each row that a token lists. One launch."""
    num_tokens, top_k = run.stop - run.start, topk_indices.shape[1]
    mask = topk_indices.new_empty(num_tokens, width, dtype=torch.int8)
    _mask_kernel[(num_tokens,)](
        topk_indices_ptr=topk_indices,
        out_ptr=mask,
        first_token=run.start,
        top_k=top_k,
        width=width,
        BLOCK_K=dims.next_power_of_2(top_k),
    )
    return mask
