"""AITER's OPUS attention for long prefills on gfx950. Everything shorter stays with Triton."""

import functools
from collections.abc import Sequence

import torch
from vllm.utils.math_utils import round_up
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

from dsv4_kernels import rope
from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.cache_layout import HEAD
from dsv4_kernels.cases import Case, attention, staged
from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from dsv4_kernels.sparse_mla import Keys, Queries
from dsv4_kernels.sparse_mla.gathered import gather
from vllm_dsv4_rocm.runtime import Functions
from vllm_dsv4_rocm.self_check import Check

_FEWEST = rocm._GFX950_AITER_SPARSE_PREFILL_OPUS_MIN_QUERIES
_LIST_ENTRIES = 1 << 23
# vLLM's ragged kernels are compiled for each power of two of widths up to this one,
_WIDEST_BLOCK = 1024
# and again for each size that is not a multiple of this.
_SIZE_STEP = 16


def _row_lists(keys: Keys, batch: Batch, run: Run, some: slice, near: int) -> torch.Tensor:
    """The gathered rows that each token sees, with -1 for the others."""
    _, first, end, _ = batch.spans[some, :, None].unbind(1)
    steps = functools.partial(torch.arange, dtype=torch.int32, device=end.device)
    window = first + steps(batch.window)
    far = steps(keys.most_compressed(run)) if keys.picks is None else keys.picks[some]
    window = torch.where(window < end, window - (run.context - near), -1)
    far = torch.where((far >= 0) & (far < end // keys.ratio), far + near, -1)
    return torch.cat((window, far), 1)


def _padded_width(width: int) -> int:
    return max(round_up(width, _SIZE_STEP), _WIDEST_BLOCK)


def _ragged(lists: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The lists without their -1, and where each starts. Padded, all sizes share one binary."""
    tokens, width = lists.shape
    margins = (0, _padded_width(width) - width, 0, -tokens % _SIZE_STEP)
    lists = torch.nn.functional.pad(lists, margins, value=-1)
    rows, starts = rocm.build_ragged_indices_from_dense(lists, lists.new_full((len(lists),), width))
    return rows, starts[: tokens + 1]


def _attend(
    queries: Queries, keys: Keys, batch: Batch, run: Run, out: torch.Tensor, target: Target
) -> None:
    rows, near = gather(keys, batch, run, target)
    step = max(1, _LIST_ENTRIES // _padded_width(batch.window + keys.most_compressed(run)))
    for start in range(run.start, run.stop, step):
        some = slice(start, min(start + step, run.stop))
        ragged = _ragged(_row_lists(keys, batch, run, some, near))
        if not rocm._rocm_sparse_attn_prefill_ragged_aiter_opus(
            queries.q[some], rows, *ragged, HEAD.value**-0.5, queries.sinks, out[some]
        ):
            raise ImportError("this AITER has no pa_sparse_prefill_opus")
        # A slice that starts at an odd token is misaligned, which would take another binary.
        positions = queries.positions[some].clone()
        rocm.rocm_inverse_rope_rows_(out[some], positions, queries.angles, rope.ROTARY.value)


def sparse_mla(
    queries: Queries, keys: Keys, batch: Batch, out: torch.Tensor, *, target: Target
) -> None:
    for run in batch.runs:
        if run.request is not None and run.stop - run.start >= _FEWEST:
            _attend(queries, keys, batch, run, out, target)
        else:
            OPS["sparse_mla"].triton(queries, keys, batch._replace(runs=(run,)), out, target=target)


def ops(target: Target) -> Functions:
    return {"sparse_mla": functools.partial(sparse_mla, target=target)}


def checks(target: Target, served: Sequence[Case] = ()) -> list[Check]:
    """OPUS is one module for every shape, so `served` is not needed."""
    requests = [(300, 1), (500, _FEWEST)]
    cases = [
        staged(attention.sparse_mla, "C4, a long prefill", requests, 8, 4, 64),
        staged(attention.sparse_mla, "C128, a long prefill", requests, 8, 128),
    ]
    return [(case, ops(target)[case.op]) for case in cases]
