"""Which implementation serves each op, and why."""

from collections.abc import Sequence

import torch
import triton

from dsv4_kernels import flydsl_ops
from dsv4_kernels.cases import Case
from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import aiter_ops, compat, self_check, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import Choice, Functions, Runtime
from vllm_dsv4_rocm.self_check import Check
from vllm_dsv4_rocm.streams import Streams


def _compiles(target: Target) -> bool:
    """Whether kernels run as a GPU's binaries. The interpreter can rehearse any target."""
    return not (target.interpreted or triton.knobs.runtime.interpret)


def unavailable(family: str, backend: str, device: torch.device, target: Target) -> str | None:
    """Why `backend` cannot run here, if it cannot."""
    if backend == "aiter":
        return aiter_ops.problem(family, target)
    if backend == "flydsl":
        return flydsl_ops.problem(target)
    if backend == "triton" and target.interpreted and not triton.knobs.runtime.interpret:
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
    return ["aiter"] * with_aiter + ["triton"] * (not target.interpreted) + ["reference"]


def _choose(
    family: str, flags: settings.Settings, device: torch.device, target: Target
) -> tuple[Choice, Functions]:
    """The first candidate that is available and passes the self-check."""
    flag, automatic = settings.variable(family), flags.backends[family] == "auto"
    reason = "there is no GPU" if target.interpreted else f"the default on {target.name}"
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
    streams = Streams(device, flags.multi_stream if _compiles(target) else False)
    return Runtime(flags, device, target, choices, ops, streams)
