"""Which backend serves each family of ops, and why."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from dsv4_kernels.cases import QUICK_CASES, Case
from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, Functions, Ops
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.backends.interface import Backend
from vllm_dsv4_rocm.backends.reference import REFERENCE
from vllm_dsv4_rocm.backends.triton import TRITON, is_interpreting
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.runtime.state import Choice, Runtime
from vllm_dsv4_rocm.runtime.streams import Streams

Agree = Callable[[str | None], str | None]
"""From this rank's problem, if it has one, to that of any rank."""


def runs_binaries(gpu: Gpu) -> bool:
    """False in the interpreter, which can follow any GPU's code path."""
    return not (gpu.interpreted or is_interpreting())


class Refusal(SetupError):
    """No backend that may serve a family can. All ranks raise it together."""

    def __init__(self, message: str, reason: str = "", case: Case | None = None) -> None:
        super().__init__(message)
        self.reason, self.case = reason, case
        """The case is the one that Triton failed on this rank, if it did."""


def refusal(family: str, backend: str, reason: str, case: Case | None = None) -> Refusal:
    others = ", ".join(name for name in settings.BACKEND_CHOICES[family] if name != backend)
    flag = settings.variable(family)
    return Refusal(f"{flag}={backend} cannot be used: {reason}. Choose {others}.", reason, case)


def _triton_remedy(family: str, reason: str) -> str:
    if folder := self_check.unwritable_cache():
        return f"Triton cannot write its cache in {folder}. Set TRITON_CACHE_DIR to another folder."
    way_round = f"{settings.variable(family)}=reference serves without these kernels, very slowly"
    if "FP8 activations" in reason:
        way_round = f"{settings.variable('fp8_activations')}=0 serves without these kernels"
    return f"Run `dsv4-rocm doctor`, and please report its output. {way_round}."


class _Failed(Exception):
    """A backend gave a wrong result, or none."""

    def __init__(self, backend: Backend, case: Case, problem: str) -> None:
        super().__init__(f"{backend.name} failed the self-check on {case}: {problem}")
        self.case = case if backend is TRITON else None


@dataclass(frozen=True)
class _Chooser:
    flags: settings.Settings
    device: torch.device
    gpu: Gpu
    launches: Sequence[Launch]
    agree: Agree
    aiter_lost: Collection[str]

    def _run_checks(self, family: str, backend: Backend) -> int:
        """How many cases the backend has passed."""
        served = [case_for(launch) for launch in self.launches]
        checks = backend.checks(family, self.gpu, served or QUICK_CASES, served)
        for case, function in checks:
            if problem := self_check.problem(case, function, self.device, self.gpu):
                raise _Failed(backend, case, problem)
        return len(checks)

    def _check_triton(self, family: str) -> str:
        if not self.flags.self_check:
            return f"Triton not checked, as {settings.variable('self_check')}=0"
        with triton_jit.watching() as ran:
            count = self._run_checks(family, TRITON)
        listed = self_check.binaries_of(x for x in self.launches if OPS[x.op].family == family)
        if not listed:
            return f"Triton checked on {count} fixed cases"
        return f"checked {len(listed & ran)} of {len(listed)} Triton binaries"

    def _check(self, family: str, backend: Backend) -> str:
        """Say what was covered. Others' kernels change under us, so no flag skips theirs."""
        if backend is REFERENCE:
            return ""
        # Triton serves whatever another backend leaves out.
        covered = self._check_triton(family)
        if backend is not TRITON and (count := self._run_checks(family, backend)):
            covered += f"; {backend.name} checked on {count} cases"
        return covered

    def _candidates(self, family: str) -> list[Backend]:
        if (wanted := self.flags.backends[family]) != "auto":
            return [BACKENDS[wanted]]
        use_aiter = self.flags.aiter and family not in self.aiter_lost
        automatic = [
            backend
            for backend in BACKENDS.values()
            if family in backend.families and backend.is_automatic(self.gpu, use_aiter)
        ]
        return sorted(automatic, key=lambda backend: backend.preference, reverse=True)

    def choose(self, family: str) -> Choice:
        """The first candidate that is available and passes the self-check on every rank."""
        flag, wanted = settings.variable(family), self.flags.backends[family]
        reason = "there is no GPU" if self.gpu.interpreted else f"the default on {self.gpu.name}"
        if self.flags.aiter and family in self.aiter_lost:
            reason = "faster than AITER when tuned"
        failed_case = None
        for backend in self._candidates(family):
            problem, covered = backend.unavailable(family, self.gpu), ""
            if problem is None:
                try:
                    covered = self._check(family, backend)
                except _Failed as failure:
                    problem, failed_case = str(failure), failure.case
                    if failed_case is None:
                        compat.logger().warning("%s: %s", flag, problem)
            problem = self.agree(problem)
            if problem is None:
                return Choice(
                    backend.name, reason if wanted == "auto" else f"{flag}={wanted}", covered
                )
            reason = problem
        if wanted != "auto":
            raise refusal(family, wanted, reason, failed_case)
        message = f"Start-up stops, since {reason}. {_triton_remedy(family, reason)}"
        raise Refusal(message, reason, failed_case)


def build_runtime(
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    launches: Sequence[Launch] = (),
    agree: Agree = lambda problem: problem,
    aiter_lost: Collection[str] = (),
) -> Runtime:
    """Choose each family's backend. With no `launches`, the self-check has only fixed cases.

    For the families in `aiter_lost`, `auto` passes AITER over.
    """
    if flags.self_check:
        wanted = [x for x in launches if flags.backends[OPS[x.op].family] != REFERENCE.name]
        self_check.compile_ahead(wanted, (), device, gpu)
    chooser = _Chooser(flags, device, gpu, launches, agree, aiter_lost)
    choices = {family: chooser.choose(family) for family in flags.backends}
    functions: Functions = {}
    for family, choice in choices.items():
        functions |= TRITON.ops(family, gpu) | BACKENDS[choice.backend].ops(family, gpu)
    streams = Streams(device, flags.multi_stream if runs_binaries(gpu) else False)
    return Runtime(flags, device, gpu, choices, Ops(functions), streams, tuple(launches))
