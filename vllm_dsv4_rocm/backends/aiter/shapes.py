"""The arguments of a served case, as shapes and types, without the cost of making them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsv4_kernels.cases import Case, Rng


class _Shapes(Rng):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.device = torch.device("meta")

    def _filled(
        self, fill: Callable[..., torch.Tensor], shape: Sequence[int], dtype: torch.dtype, *_: int
    ) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def arguments(case: Case) -> tuple[Any, ...]:
    """For the ops that need no cache. The tensors hold no values."""
    return case.make(_Shapes()).args
