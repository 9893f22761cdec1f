"""Each row's best columns, in no useful order, and then -1."""

import torch

from aiter import _gpu


def _select(logits, starts, ends, indices, rows, strides, k):
    _gpu.dense(torch.int32, starts=starts, ends=ends, indices=indices)
    _gpu.require(logits.dtype == torch.float32, f"the logits are {logits.dtype}")
    _gpu.require(strides == logits.stride() and strides[1] == 1, f"wrong strides {strides}")
    _gpu.require(indices.shape == (rows, k), f"{indices.shape} indices for {rows} rows of {k}")
    _gpu.require((ends <= logits.shape[1]).all(), "a row ends past the logits")
    _gpu.build("module_top_k_per_row")
    indices.fill_(-1)
    for row, start, end, out in zip(logits, starts.tolist(), ends.tolist(), indices, strict=True):
        best = row[start:end].topk(min(k, end - start)).indices.flip(0)
        out[: len(best)] = best + start


@_gpu.launch
def top_k_per_row_prefill(
    logits, rowStarts, rowEnds, indices, values, numRows, stride0, stride1, k=2048
):
    _select(logits, rowStarts, rowEnds, indices, numRows, (stride0, stride1), k)


@_gpu.launch
def top_k_per_row_decode(
    logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False, values=None
):
    _gpu.require(next_n == 1, "the stand-in takes one length for each row")
    _select(logits, torch.zeros_like(seqLens), seqLens, indices, numRows, (stride0, stride1), k)
