"""Seeded tensors for the cases."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsv4_kernels import dims

_PAST_4_GIB = 9 << 29
_MAX_CPU_VALUES = 1 << 21


class Rng:
    """Random tensors on one device.

    Small ones are made on the CPU, so that a user's GPU is judged on the inputs that we tested.
    """

    def __init__(self, device: torch.device, fnuz_window: bool = False, seed: int = 0) -> None:
        self.device, self.fnuz_window = device, fnuz_window
        self._on_cpu = torch.Generator("cpu").manual_seed(seed)
        self._on_device = torch.Generator(device).manual_seed(seed)

    def _filled(
        self,
        fill: Callable[..., torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        *args: int,
    ) -> torch.Tensor:
        generator = self._on_cpu if math.prod(shape) <= _MAX_CPU_VALUES else self._on_device
        values = torch.empty(shape, dtype=dtype, device=generator.device)
        return fill(values, *args, generator=generator).to(self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        # The BF16 sequence differs between versions of PyTorch.
        made_as = torch.float32 if math.prod(shape) <= _MAX_CPU_VALUES else dtype
        return self._filled(torch.Tensor.normal_, shape, made_as).to(dtype)

    def floats(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape, dtype=torch.float32)

    def heavy_tailed(self, *shape: int) -> torch.Tensor:
        """BF16 with outliers, beside values that round to -0 in FP8."""
        return (self.floats(*shape) * self.floats(*shape).mul(1.5).exp() / 8).bfloat16()

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32
    ) -> torch.Tensor:
        return self._filled(torch.Tensor.random_, shape, dtype, low, high)

    def permutation(self, count: int) -> torch.Tensor:
        return torch.randperm(count, device="cpu", generator=self._on_cpu).to(self.device)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def strided(self, rows: torch.Tensor, past_4_gib: bool = False) -> torch.Tensor:
        """A copy with gaps between its rows, which are aligned as vLLM aligns its pages."""
        if not len(rows):
            return rows
        min_bytes = _PAST_4_GIB // max(len(rows) - 1, 3) if past_4_gib else rows[0].nbytes
        stride = (min_bytes // dims.KV_DATA_BYTES + 1) * dims.KV_DATA_BYTES // rows.itemsize
        shape, strides = rows.shape, (stride, *rows[0].contiguous().stride())
        return torch.empty_strided(shape, strides, dtype=rows.dtype, device=self.device).copy_(rows)
