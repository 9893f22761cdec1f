"""A seeded call of one op, and the judgement of an implementation against the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.registry import OPS

EPS = 1e-6

# Tolerances, as a fraction of a value's magnitude plus its row's root mean square.
EXACT = 0.0
FLOAT32 = 2**-13
"""Sums in another order, with weights held to 16 bits."""
FP8_SUMS = 2**-9
"""FP8 matrix units add with fewer bits than float32, and heads of both signs then cancel."""
BF16 = 2**-7
"""One step of BF16: two right answers can round apart."""
FP8 = 2**-3
"""One step of FP8."""
FP8_FLIPS = 1e-3
"""The fraction of FP8 bytes that may differ.

A float32's last bit moves a BF16 rounding once in 2**15 values, and FP8 sees few of those.
"""


class Observed(NamedTuple):
    values: torch.Tensor
    tolerance: float
    outliers: float = 0.0
    """The fraction of values that may miss, where a last-bit difference flips a rounding."""
    scale: Callable[[], torch.Tensor] | None = None
    """For each value, what stands in for its row's root mean square."""


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    observe: Callable[[Any], dict[str, Observed]]
    """From the op's result to everything that it defines, its writes included."""


class Case(NamedTuple):
    op: str
    name: str
    make: Callable[[Rng], Inputs]
    past_4_gib: bool = False
    """Whether it reserves that much, to put some rows beyond 32-bit offsets."""
    quick: bool = False
    """Whether it is one of the few that the self-check runs in Triton's interpreter."""

    def __str__(self) -> str:
        return f"{self.op}: {self.name}"


Served = dict[str, Callable[..., Case]]
"""By op, a function from the arguments of a recorded launch to a case."""


def tensor_case(
    builder: Callable[..., Inputs], name: str, *args: Any, quick: bool = False, **options: Any
) -> Case:
    """A case whose builder, named after its op, takes an `Rng`."""
    past_4_gib = options.get("past_4_gib", False)
    return Case(
        builder.__name__, name, lambda rng: builder(rng, *args, **options), past_4_gib, quick
    )


def one_result(tolerance: float, *args: object) -> Inputs:
    """For an op that returns one tensor and writes nothing."""
    return Inputs(args, lambda y: {"result": Observed(y, tolerance)})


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
            rms = scale() if scale else wanted.float().square().mean(-1, keepdim=True).sqrt()
            allowed = tolerance * (wanted.float().abs() + rms)
            wrong = ~((got.float() - wanted.float()).abs() <= allowed)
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
        inputs = case.make(Rng(device, fnuz_window))
        return inputs.observe(function(*inputs.args))

    return differences(observe(implementation), observe(OPS[case.op].reference))
