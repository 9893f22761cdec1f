"""Turn a recorded launch into a case that runs the same binaries on random values.

A case keeps whatever selects a binary, such as widths, types and the batch's size. It cuts
whatever only costs time, such as the length of a context.
"""

from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from dsv4_kernels.cases import MODULES
from dsv4_kernels.cases.case import Case, Inputs
from dsv4_kernels.cases.rng import Rng

MAX_SMALL_STORAGE = 2**31 - 1
"""Up to this many bytes, AMD GPUs reach a storage with other instructions."""

_SERVED = {op: make for module in MODULES for op, make in module.SERVED.items()}


class Binary(NamedTuple):
    """Triton compiles a kernel anew for each combination of constants, types and alignments."""

    kernel: str
    specialization: str


class Launch(NamedTuple):
    """One call of an op, on tensors that have shapes and no memory."""

    op: str
    args: tuple[Any, ...]
    """In the order of the op's parameters, with its defaults."""
    binaries: frozenset[Binary]
    batch: int
    """The tokens in the step that made the call."""


def _is_large(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.untyped_storage().nbytes() > MAX_SMALL_STORAGE


def _move_to_large_storage(tensor: torch.Tensor) -> None:
    """In place, since the case that made the tensor will observe it."""
    storage = tensor.new_empty(MAX_SMALL_STORAGE + 1, dtype=torch.uint8).untyped_storage()
    values = tensor.clone()
    tensor.set_(storage, 0, tensor.shape, tensor.stride()).copy_(values)


def case_for(launch: Launch) -> Case:
    case = _SERVED[launch.op](*launch.args)
    large = {path for path, leaf in pytree.tree_leaves_with_path(launch.args) if _is_large(leaf)}

    def make(rng: Rng) -> Inputs:
        inputs = case.make(rng)
        for path, leaf in pytree.tree_leaves_with_path(inputs.args):
            if path in large and isinstance(leaf, torch.Tensor) and not _is_large(leaf):
                _move_to_large_storage(leaf)
        return inputs

    name = f"{case.name}, batch of {launch.batch}"
    return Case(launch.op, f"{name}, over 2 GiB" if large else name, make)
