"""Which implementation serves each op, and why. It is decided once in each process."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from dsv4_kernels import flydsl_ops
from dsv4_kernels.cases import Case
from dsv4_kernels.device import INTERPRETER, Target, detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import aiter_ops, compat, self_check, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.self_check import Check, Functions
from vllm_dsv4_rocm.streams import Streams


class Choice(NamedTuple):
    backend: str
    reason: str


@dataclass(frozen=True)
class Runtime:
    """What the layers of every model in a process share."""

    flags: settings.Settings
    device: torch.device
    target: Target
    choices: dict[str, Choice]
    ops: Functions
    streams: Streams

    def rows(self) -> list[tuple[str, str, str]]:
        """The op, backend and reason of each choice, as shown to users."""
        bmm = "FP8 BMM" if self.flags.woa_bmm else "BF16 einsum"
        return [
            *((family, *choice) for family, choice in self.choices.items()),
            ("wo_a", bmm, f"{settings.variable('woa_bmm')}={self.flags.woa_bmm:d}"),
            ("streams", *self._stream_choice()),
        ]

    def _stream_choice(self) -> Choice:
        wanted = self.flags.multi_stream
        if self.device.type == "cpu":
            return Choice("serial", "a CPU has no streams")
        if wanted is None:
            return Choice("the faster way", "both are timed before graphs are captured")
        reason = f"{settings.variable('multi_stream')}={wanted:d}"
        return Choice("overlapped in graphs" if wanted else "serial", reason)


def unavailable(family: str, backend: str, device: torch.device, target: Target) -> str | None:
    """Why `backend` cannot run here, if it cannot."""
    if backend == "aiter":
        return aiter_ops.problem(family, target)
    if backend == "flydsl":
        return flydsl_ops.problem(target)
    if backend == "triton" and device.type == "cpu" and not triton.knobs.runtime.interpret:
        return "Triton needs a GPU or TRITON_INTERPRET=1"
    return None


def own_ops(family: str, backend: str, target: Target) -> Functions:
    """The ops of `family` that `backend` implements. Triton serves those that it leaves out."""
    if backend == "aiter":
        return aiter_ops.adapter(family).ops(target)
    if backend == "flydsl":
        return flydsl_ops.ops(target)
    return {
        name: op.reference if backend == "reference" else op.on(target)
        for name, op in OPS.items()
        if op.family == family
    }


def own_checks(family: str, backend: str, target: Target, cases: Sequence[Case]) -> list[Check]:
    """Those of `cases` that fall to `backend`. AITER takes few shapes, so it brings its own."""
    if backend == "aiter":
        return aiter_ops.adapter(family).checks(target)
    ops = own_ops(family, backend, target)
    return [(case, ops[case.op]) for case in cases if case.op in ops]


def _failure(
    family: str, backend: str, flags: settings.Settings, device: torch.device, target: Target
) -> str | None:
    """Other projects' kernels change under us, so they are checked whatever the flag says."""
    checked = ["triton"] * flags.self_check + [backend] * (backend != "triton")
    for name in checked if backend != "reference" else ():
        checks = own_checks(family, name, target, self_check.CASES)
        if wrong := self_check.first_problem(checks, device, target):
            return f"{name} failed the self-check on {wrong}"
    return None


def _candidates(family: str, flags: settings.Settings, target: Target) -> list[str]:
    if (wanted := flags.backends[family]) != "auto":
        return [wanted]
    with_aiter = flags.aiter and "aiter" in settings.BACKEND_CHOICES[family]
    return (
        ["aiter"] * with_aiter
        + ["triton"] * (target.tiles is not INTERPRETER.tiles)
        + ["reference"]
    )


def _choose(
    family: str, flags: settings.Settings, device: torch.device, target: Target
) -> tuple[Choice, Functions]:
    """The first candidate that is available and passes the self-check."""
    flag, automatic = settings.variable(family), flags.backends[family] == "auto"
    reason = "there is no GPU" if device.type == "cpu" else f"the default on {target.name}"
    for backend in _candidates(family, flags, target):
        why = unavailable(family, backend, device, target)
        if why is None and (why := _failure(family, backend, flags, device, target)):
            compat.logger().warning("%s: %s", flag, why)
        if why is None:
            ops = own_ops(family, "triton", target) | own_ops(family, backend, target)
            return Choice(backend, reason if automatic else f"{flag}={backend}"), ops
        reason = why
    others = ", ".join(name for name in settings.BACKEND_CHOICES[family] if name != backend)
    raise SetupError(f"{flag}={backend} cannot be used: {reason}. Choose {others}.")


def build(flags: settings.Settings, device: torch.device, target: Target) -> Runtime:
    if flags.self_check:
        wanted = [c for c in self_check.CASES if flags.backends[OPS[c.op].family] != "reference"]
        self_check.compile_ahead(wanted, device, target)
    choices: dict[str, Choice] = {}
    ops: Functions = {}
    for family in flags.backends:
        choices[family], chosen = _choose(family, flags, device, target)
        ops |= chosen
    return Runtime(flags, device, target, choices, ops, Streams(device, flags.multi_stream))


@functools.cache
def runtime() -> Runtime:
    """The runtime of this vLLM worker, logged when it is first asked for."""
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    if current_platform.is_cpu():
        device = torch.device("cpu")
    else:
        device = torch.device("cuda", torch.cuda.current_device())
    # vLLM builds models under other defaults.
    with set_default_torch_dtype(torch.float32), torch.device("cpu"):
        chosen = build(settings.load(), device, detect(device))
    rows = [("op", "backend", "reason"), *chosen.rows()]
    table = "\n".join(f"  {op:<12}{backend:<22}{reason}" for op, backend, reason in rows)
    compat.logger().info_once("vllm-dsv4-rocm on %s:\n%s", chosen.target.name, table)
    return chosen
