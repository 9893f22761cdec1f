"""Argument checks for launchers: a kernel given the wrong layout reads garbage silently."""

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
    fits = tensor.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if tensor.dtype != dtype or not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be {dtype} [{wanted}]; it is {tensor.dtype} {list(tensor.shape)}"
        )


def _layout(tensor: torch.Tensor) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
