"""The list of row tiles that the grouped GEMMs work through.

Rows are sorted by expert, and each expert's are cut into tiles of up to `tile_rows`. An entry of
the list is (expert, first sorted row, rows). So that each expert can write its own entries with no
prefix sum over tiles, their place follows from the rows of lower experts alone. That leaves some
entries spare, and those have no rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsv4_kernels.dims import next_power_of_2
from dsv4_kernels.groups import constant

_EXPERT, _FIRST_ROW, _NUM_ROWS = (constant(column) for column in range(3))
_ENTRY_SIZE = constant(4)
_BLOCK = constant(64)  # Untuned.


class Entry(NamedTuple):
    """One tile of the list, as a kernel reads it."""

    expert: tl.tensor
    first_row: tl.tensor
    num_rows: tl.tensor
    """In a spare entry this is not positive."""


class SortedOutputs(NamedTuple):
    """`SortedRows`, as the kernels that write them take them."""

    staged_ptr: torch.Tensor
    scales_ptr: torch.Tensor | None
    list_ptr: torch.Tensor
    places_ptr: torch.Tensor
    K: tl.constexpr
    BLOCK_K: tl.constexpr
    """This block holds a whole row of K channels."""
    PLANE_SIZE: tl.constexpr


class SortedRows(NamedTuple):
    """The input of the grouped GEMMs."""

    staged: torch.Tensor
    """[tokens or sorted rows, hidden size]."""
    scales: torch.Tensor | None
    """With FP8 activations, a float32 for each staged row."""
    tile_list: torch.Tensor
    places: torch.Tensor
    """int32: the row of the output that each sorted row goes to."""
    top_k: int | None
    """A sorted row reads `staged[place // top_k]`. With None, `staged` is sorted itself."""

    def as_outputs(self, plane_size: int) -> SortedOutputs:
        k = self.staged.shape[1]
        return SortedOutputs(
            staged_ptr=self.staged,
            scales_ptr=self.scales,
            list_ptr=self.tile_list,
            places_ptr=self.places,
            K=constant(k),
            BLOCK_K=constant(next_power_of_2(k)),
            PLANE_SIZE=constant(plane_size),
        )


def max_entries(num_rows: int, num_experts: int, tile_rows: int) -> int:
    """`_first_entry` for one expert past the last."""
    return min(num_rows, num_experts + num_rows // tile_rows)


def empty(like: torch.Tensor, num_rows: int, num_experts: int, tile_rows: int) -> torch.Tensor:
    """Room for the numbers of entries and of rows, and then for the entries."""
    size = 1 + max_entries(num_rows, num_experts, tile_rows)
    return like.new_empty(size, _ENTRY_SIZE.value, dtype=torch.int32)


@triton.jit
def _first_entry(expert, first_row, tile_rows):
    """From one expert to the next, both terms grow by at least its number of tiles."""
    return tl.minimum(first_row, expert + first_row // tile_rows)


@triton.jit
def store(list_ptr, expert, num_experts, first_row, num_rows, tile_rows):
    """Write one expert's entries."""
    start = _first_entry(expert, first_row, tile_rows)
    stop = _first_entry(expert + 1, first_row + num_rows, tile_rows)
    for block_start in range(start, stop, _BLOCK):
        entry = block_start + tl.arange(0, _BLOCK)
        done = (entry - start) * tile_rows
        entry_ptrs = list_ptr + (1 + entry) * _ENTRY_SIZE
        tl.store(entry_ptrs + _EXPERT, expert, entry < stop)
        tl.store(entry_ptrs + _FIRST_ROW, first_row + done, entry < stop)
        tl.store(entry_ptrs + _NUM_ROWS, tl.minimum(num_rows - done, tile_rows), entry < stop)
    if expert == num_experts - 1:
        tl.store(list_ptr, stop)
        tl.store(list_ptr + 1, first_row + num_rows)


@triton.jit
def count(list_ptr):
    return tl.load(list_ptr)


@triton.jit
def count_rows(list_ptr):
    return tl.load(list_ptr + 1)


@triton.jit
def load(list_ptr, entry, mask):
    entry_ptr = list_ptr + (1 + entry) * _ENTRY_SIZE
    return Entry(
        expert=tl.load(entry_ptr + _EXPERT, mask, 0),
        first_row=tl.load(entry_ptr + _FIRST_ROW, mask, 0),
        num_rows=tl.load(entry_ptr + _NUM_ROWS, mask, 0),
    )
