"""A seeded call of one op, and the judgement of an implementation against the reference."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dsv4_kernels.ops import OPS

# Tolerances, as a share of a value's size plus its row's root mean square.
EXACT = 0.0
FLOAT32 = 2**-13
"""Sums in another order, with weights held to 16 bits."""
FP8_SUMS = 2**-9
"""FP8 matrix units add with fewer bits than float32, and heads of both signs then cancel."""
BF16 = 2**-7
"""One step of BF16: two right answers can round apart."""
FP8 = 2**-3
"""One step of FP8."""

_PAST_4_GIB = 9 << 29
_SMALL = 1 << 21


class Draw:
    """Seeded tensors on one device.

    Small ones are drawn on the CPU, so that a user's GPU is judged on the inputs that we tested.
    """

    def __init__(self, device: torch.device, fnuz_window: bool = False, seed: int = 0) -> None:
        self.device, self.fnuz_window = device, fnuz_window
        self._small, self._large = (torch.Generator(d).manual_seed(seed) for d in ("cpu", device))

    def _drawn(
        self,
        fill: Callable[..., torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        *args: int,
    ) -> torch.Tensor:
        source = self._small if math.prod(shape) <= _SMALL else self._large
        values = torch.empty(shape, dtype=dtype, device=source.device)
        return fill(values, *args, generator=source).to(self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        # The BF16 sequence differs between versions of PyTorch.
        drawn = torch.float32 if math.prod(shape) <= _SMALL else dtype
        return self._drawn(torch.Tensor.normal_, shape, drawn).to(dtype)

    def floats(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape, dtype=torch.float32)

    def heavy(self, *shape: int) -> torch.Tensor:
        """Heavy-tailed BF16: outliers beside values that round to -0 in FP8."""
        return (self.floats(*shape) * self.floats(*shape).mul(1.5).exp() / 8).bfloat16()

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32
    ) -> torch.Tensor:
        return self._drawn(torch.Tensor.random_, shape, dtype, low, high)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, device="cpu", generator=self._small).to(self.device)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def spaced(self, rows: torch.Tensor, far: bool = False) -> torch.Tensor:
        """A copy with gaps between its rows. With `far`, the last rows lie past 4 GiB."""
        if not len(rows):
            return rows
        least = _PAST_4_GIB // max(len(rows) - 1, 3) if far else rows[0].nbytes
        stride = (least // 576 + 1) * 576 // rows.itemsize
        shape, strides = rows.shape, (stride, *rows[0].contiguous().stride())
        return torch.empty_strided(shape, strides, dtype=rows.dtype, device=self.device).copy_(rows)


class Observed(NamedTuple):
    values: torch.Tensor
    tolerance: float
    outliers: float = 0.0
    """The share of values that may miss, where a last-bit difference flips a rounding."""
    scale: Callable[[], torch.Tensor] | None = None
    """For each value, what stands in for its row's root mean square."""


class Call(NamedTuple):
    args: tuple[Any, ...]
    observe: Callable[[Any], dict[str, Observed]]
    """From the op's result to everything that it defines, its writes included."""


class Case(NamedTuple):
    op: str
    name: str
    make: Callable[[Draw], Call]
    far: bool = False
    """It reserves over 4 GiB."""

    def __str__(self) -> str:
        return f"{self.op}: {self.name}"


def differences(actual: dict[str, Observed], expected: dict[str, Observed]) -> list[str]:
    """One line for each observation that misses. NaN never passes."""
    lines = []
    for name, (wanted, tolerance, outliers, scale) in expected.items():
        got = actual[name].values
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            lines.append(f"{name} is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}")
            continue
        if tolerance == EXACT:
            wrong = got != wanted
        else:
            usual = scale() if scale else wanted.float().square().mean(-1, keepdim=True).sqrt()
            size = wanted.float().abs() + usual
            wrong = ~((got.float() - wanted.float()).abs() <= tolerance * size)
        if (count := int(wrong.sum())) > outliers * wrong.numel():
            at = tuple(wrong.nonzero()[0].tolist())
            lines.append(
                f"{name}: {count} of {wrong.numel()} values differ; "
                f"{list(at)} is {got[at].item():.6g}, not {wanted[at].item():.6g}"
            )
    return lines


def check(
    case: Case, implementation: Callable[..., Any], device: torch.device, fnuz_window: bool = False
) -> list[str]:
    """How `implementation` differs from the reference on `case`; empty when it passes."""

    def observe(function: Callable[..., Any]) -> dict[str, Observed]:
        call = case.make(Draw(device, fnuz_window))
        return call.observe(function(*call.args))

    return differences(observe(implementation), observe(OPS[case.op].reference))
