"""Argument checks for launchers: a kernel given the wrong layout reads garbage silently."""

import functools

import torch


def contiguous(**tensors: torch.Tensor | None) -> None:
    """Require contiguous tensors."""
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous; it has {_layout(tensor)}")


def contiguous_rows(**tensors: torch.Tensor | None) -> None:
    """Require tensors that are contiguous but for the distance between their rows."""
    for name, tensor in tensors.items():
        if tensor is None or tensor.is_contiguous():
            continue
        if not tensor[0].is_contiguous():
            raise ValueError(f"the rows of {name} must be contiguous; it has {_layout(tensor)}")


def shaped(name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int | None) -> None:
    """Require a type and a shape, in which None stands for any size."""
    if tensor.dtype != dtype or not _fits(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be {dtype} [{wanted}]; it is {tensor.dtype} {list(tensor.shape)}"
        )


@functools.lru_cache(maxsize=4096)  # Each layer of a step asks the same few dozen questions.
def _fits(actual: torch.Size, shape: tuple[int | None, ...]) -> bool:
    return len(actual) == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, actual, strict=True)
    )


def _layout(tensor: torch.Tensor) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
