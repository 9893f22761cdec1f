"""Which implementation serves each op, and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton

from dsv4_kernels import flydsl_ops, recording
from dsv4_kernels.cases import Case, served
from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import aiter_ops, compat, self_check, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import Choice, Functions, Runtime
from vllm_dsv4_rocm.self_check import Check
from vllm_dsv4_rocm.streams import Streams

Agree = Callable[[str | None], str | None]
"""From this rank's problem, if it has one, to that of any rank."""


def compiles(target: Target) -> bool:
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


def own_checks(
    family: str, backend: str, target: Target, cases: Sequence[Case], deployed: Sequence[Case]
) -> list[Check]:
    """Those of `cases` that fall to `backend`.

    AITER takes few shapes, so it brings its own, and adds what it takes of the `deployed` ones.
    """
    if backend == "aiter":
        mine = [case for case in deployed if OPS[case.op].family == family]
        return aiter_ops.adapter(family).checks(target, mine)
    ops = own_ops(family, backend, target)
    return [(case, ops[case.op]) for case in cases if case.op in ops]


def refusal(family: str, backend: str, reason: str) -> SetupError:
    others = ", ".join(name for name in settings.BACKEND_CHOICES[family] if name != backend)
    flag = settings.variable(family)
    return SetupError(f"{flag}={backend} cannot be used: {reason}. Choose {others}.")


class _Failed(Exception):
    """A backend gave a wrong result, or none."""


@dataclass(frozen=True)
class _Chooser:
    flags: settings.Settings
    device: torch.device
    target: Target
    launches: Sequence[recording.Launch]
    agree: Agree

    def _run(self, family: str, backend: str) -> int:
        """How many cases the backend has passed."""
        deployed = [served.case_for(launch) for launch in self.launches]
        checks = own_checks(family, backend, self.target, deployed or self_check.CASES, deployed)
        if wrong := self_check.first_problem(checks, self.device, self.target):
            raise _Failed(f"{backend} failed the self-check on {wrong}")
        return len(checks)

    def _check_triton(self, family: str) -> str:
        if not self.flags.self_check:
            return f"Triton not checked, as {settings.variable('self_check')}=0"
        with recording.watching() as ran:
            count = self._run(family, "triton")
        listed = recording.binaries_of(x for x in self.launches if OPS[x.op].family == family)
        if not listed:
            return f"Triton checked on {count} fixed cases"
        return f"checked {len(listed & ran)} of {len(listed)} Triton binaries"

    def _check(self, family: str, backend: str) -> str:
        """Say what was covered. Others' kernels change under us, so no flag skips theirs."""
        if backend == "reference":
            return ""
        covered = self._check_triton(family)
        if backend != "triton" and (count := self._run(family, backend)):
            covered += f"; {backend} checked on {count} cases"
        return covered

    def _candidates(self, family: str) -> list[str]:
        if (wanted := self.flags.backends[family]) != "auto":
            return [wanted]
        with_aiter = self.flags.aiter and "aiter" in settings.BACKEND_CHOICES[family]
        return ["aiter"] * with_aiter + ["triton"] * (not self.target.interpreted) + ["reference"]

    def choose(self, family: str) -> Choice:
        """The first candidate that is available and passes the self-check on every rank."""
        flag, target = settings.variable(family), self.target
        reason = "there is no GPU" if target.interpreted else f"the default on {target.name}"
        for backend in self._candidates(family):
            why, covered = unavailable(family, backend, self.device, target), ""
            try:
                covered = "" if why else self._check(family, backend)
            except _Failed as failure:
                compat.logger().warning("%s: %s", flag, why := str(failure))
            if (why := self.agree(why)) is None:
                automatic = self.flags.backends[family] == "auto"
                return Choice(backend, reason if automatic else f"{flag}={backend}", covered)
            reason = why
        raise refusal(family, backend, reason)


def build(
    flags: settings.Settings,
    device: torch.device,
    target: Target,
    launches: Sequence[recording.Launch] = (),
    agree: Agree = lambda problem: problem,
) -> Runtime:
    """Choose each family's backend. With no `launches`, the self-check has only fixed cases."""
    if flags.self_check:
        wanted = [x for x in launches if flags.backends[OPS[x.op].family] != "reference"]
        self_check.compile_launches(wanted, target)
    chooser = _Chooser(flags, device, target, launches, agree)
    choices = {family: chooser.choose(family) for family in flags.backends}
    ops: Functions = {}
    for family, choice in choices.items():
        ops |= own_ops(family, "triton", target) | own_ops(family, choice.backend, target)
    streams = Streams(device, flags.multi_stream if compiles(target) else False)
    return Runtime(flags, device, target, choices, ops, streams, tuple(launches))
