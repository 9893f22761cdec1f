"""Which backend serves each family of ops, and why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch

from dsv4_kernels.cases import QUICK_CASES, Case
from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, Functions, Ops, num_tokens
from dsv4_kernels.tiles import ANY, Table, pick
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.backends.interface import Backend
from vllm_dsv4_rocm.backends.reference import REFERENCE
from vllm_dsv4_rocm.backends.triton import TRITON, is_interpreting
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import crash_note, self_check
from vllm_dsv4_rocm.runtime.state import Choice, Runtime, on_triton
from vllm_dsv4_rocm.runtime.streams import Streams
from vllm_dsv4_rocm.runtime.tuning import Winner

Agree = Callable[[str | None], str | None]
"""From this rank's problem, if it has one, to that of any rank."""
ListLaunches = Callable[[Runtime], Sequence[Launch]]
"""They depend on the choices, which decide what the layers fuse."""

_TRITON_UNLESS_TUNED = ("linear",)
"""AITER's GEMM for weights as they are stored has no tuned row for half of V4's shapes on gfx942.
On gfx950 its own tables give it twice its shuffled one's time. It also cannot be fused."""
_AFTER_A_COMPILER_CRASH = "`dsv4-rocm doctor` names the kernel, and the flag that avoids it."
"""Kernels compile side by side, so start-up cannot tell which it was."""


def runs_binaries(gpu: Gpu) -> bool:
    """False in the interpreter, which can follow any GPU's code path."""
    return not (gpu.interpreted or is_interpreting())


class Fallback(Choice):
    """One that takes the place of a choice that failed the self-check."""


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


def _way_round_a_crash(family: str, backend: Backend) -> str:
    flag = settings.variable(family)
    if backend is not TRITON:
        return f"Avoid it with {flag}={TRITON.name}."
    return (
        "If `dsv4-rocm tune` wrote a file for this GPU, move it away. Otherwise "
        f"{flag}={REFERENCE.name} serves without these kernels, very slowly."
    )


class _Failed(Exception):
    """A backend gave a wrong result, or none."""

    def __init__(self, backend: Backend, case: Case, problem: str) -> None:
        super().__init__(f"{backend.name} failed the self-check on {case}: {problem}")
        self.case = case if backend is TRITON else None


@dataclass(frozen=True)
class _Checker:
    flags: settings.Settings
    device: torch.device
    gpu: Gpu
    launches: Sequence[Launch]
    agree: Agree

    def _run_checks(self, family: str, backend: Backend) -> int:
        """How many cases the backend has passed."""
        served = [case_for(launch) for launch in self.launches]
        what, problem = f"{backend.name}'s {family} kernels", None
        with crash_note.checking(what, _way_round_a_crash(family, backend)):
            checks = backend.checks(family, self.gpu, served or QUICK_CASES, served)
            for case, function in checks:
                if problem := self_check.problem(case, function, self.device, self.gpu):
                    break
        if problem:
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
        return f"checked {len(listed & ran.keys())} of {len(listed)} Triton binaries"

    def _check(self, family: str, backend: Backend) -> str:
        """Say what was covered. Others' kernels change under us, so no flag skips theirs."""
        if backend is REFERENCE:
            return ""
        # Triton serves whatever another backend leaves out.
        covered = self._check_triton(family)
        if backend is not TRITON and (count := self._run_checks(family, backend)):
            covered += f"; {backend.name} checked on {count} cases"
        return covered

    def checked(self, family: str, choice: Choice) -> Choice:
        """The choice, if it passes the self-check on every rank, or else what `auto` tries next."""
        flag, wanted = settings.variable(family), self.flags.backends[family]
        backend, failed_case, covered = BACKENDS[choice.backend], None, ""
        if (problem := backend.unavailable(family, self.gpu)) is None:
            try:
                covered = self._check(family, backend)
            except _Failed as failure:
                problem, failed_case = str(failure), failure.case
                if failed_case is None:
                    compat.logger().warning("%s: %s", flag, problem)
        if (problem := self.agree(problem)) is None:
            return choice._replace(check=covered)
        if wanted != "auto":
            raise refusal(family, wanted, problem, failed_case)
        if backend is not (last := _automatic(family, self.gpu, use_aiter=False)[-1]):
            return Fallback(last.name, problem)
        message = f"Start-up stops, since {problem}. {_triton_remedy(family, problem)}"
        raise Refusal(message, problem, failed_case)


def _automatic(family: str, gpu: Gpu, use_aiter: bool) -> list[Backend]:
    """What `auto` tries, in order."""
    found = [
        backend
        for backend in BACKENDS.values()
        if family in backend.families and backend.is_automatic(gpu, use_aiter)
    ]
    return sorted(found, key=lambda backend: backend.preference, reverse=True)


def _sizes_of(table: Table[str]) -> str:
    parts = (f"{name} {'above' if n == ANY else f'up to {n}'}" for n, name in table.items())
    return f"as tuned, by tokens: {', '.join(parts)}"


def _first_choice(
    family: str, flags: settings.Settings, gpu: Gpu, agree: Agree, faster: Winner | None
) -> Choice:
    if (wanted := flags.backends[family]) != "auto":
        return Choice(wanted, f"{settings.variable(family)}={wanted}")
    reason = "there is no GPU" if gpu.interpreted else f"the default on {gpu.name}"
    has_aiter_lost = faster == TRITON.name or (faster is None and family in _TRITON_UNLESS_TUNED)
    if flags.aiter and faster == TRITON.name:
        reason = "faster than AITER when tuned"
    *preferred, last = _automatic(family, gpu, flags.aiter and not has_aiter_lost)
    for backend in preferred:
        if (problem := agree(backend.unavailable(family, gpu))) is None:
            if backend is AITER and isinstance(faster, Mapping):
                return Choice(backend.name, _sizes_of(faster), by_size=faster)
            return Choice(backend.name, reason)
        reason = problem
    return Choice(last.name, reason)


def unchecked_runtime(
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    agree: Agree = lambda problem: problem,
    faster: Mapping[str, Winner] = MappingProxyType({}),
) -> Runtime:
    """With the choices that will hold if every check passes, and as yet with Triton's ops."""
    choices = {
        family: _first_choice(family, flags, gpu, agree, faster.get(family))
        for family in flags.backends
    }
    return replace(on_triton(flags, device, gpu), choices=choices)


def _by_size(functions: Table[Callable[..., Any]]) -> Callable[..., Any]:
    return lambda *args: pick(functions, num_tokens(args))(*args)


def _ops(runtime: Runtime) -> Ops:
    functions: Functions = {}
    for family, choice in runtime.choices.items():
        functions |= TRITON.ops(family, runtime.gpu)
        for op, function in BACKENDS[choice.backend].ops(family, runtime.gpu).items():
            if choice.by_size:
                both = {TRITON.name: functions[op], choice.backend: function}
                function = _by_size({n: both[name] for n, name in choice.by_size.items()})
            functions[op] = function
    return Ops(functions)


def _backends(runtime: Runtime) -> list[str]:
    return [choice.backend for choice in runtime.choices.values()]


def _with_fallbacks(runtime: Runtime, before: Mapping[str, Choice]) -> Runtime:
    changed = {
        family: Fallback(*choice)
        for family, choice in runtime.choices.items()
        if choice.backend != before[family].backend
    }
    return replace(runtime, choices=runtime.choices | changed)


def results(runtime: Runtime) -> dict[str, str]:
    """How each family, and whatever else was put to the self-check, came out of it."""
    unless_failed = "passed" if runtime.flags.self_check else "skipped"

    def result(choice: Choice) -> str:
        if isinstance(choice, Fallback):
            return "fell_back"
        return "skipped" if choice.backend == REFERENCE.name else unless_failed

    found = {family: result(choice) for family, choice in runtime.choices.items()}
    if runtime.index_keys is not None:
        found["index_keys"] = "fell_back" if runtime.index_format == "fp8" else "passed"
    if runtime.tiles is not None:
        found["tiles"] = result(runtime.tiles)
    return found


def build_runtime(
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    list_launches: ListLaunches = lambda runtime: (),
    agree: Agree = lambda problem: problem,
    faster: Mapping[str, Winner] = MappingProxyType({}),
    check_layers: Callable[[Runtime], Runtime] = lambda runtime: runtime,
) -> Runtime:
    """Choose each family's backend. With no launches, the self-check has only fixed cases.

    `auto` follows `faster`, from a tuning. `check_layers` may change choices
    too. After any change the launches are listed and checked again, since the layers follow it.
    """
    runtime, tried = unchecked_runtime(flags, device, gpu, agree, faster), None
    while _backends(runtime) != tried:
        tried, launches = _backends(runtime), tuple(list_launches(runtime))
        if flags.self_check:
            wanted = [x for x in launches if flags.backends[OPS[x.op].family] != REFERENCE.name]
            with crash_note.checking("Triton's compiler", _AFTER_A_COMPILER_CRASH):
                self_check.compile_ahead(wanted, (), device, gpu)
        checker = _Checker(flags, device, gpu, launches, agree)
        choices = {name: checker.checked(name, each) for name, each in runtime.choices.items()}
        runtime = replace(runtime, choices=choices, launches=launches)
        runtime = replace(runtime, ops=_ops(runtime))
        if _backends(runtime) == tried:
            runtime = _with_fallbacks(check_layers(runtime), choices)
    wants_streams = flags.multi_stream if runs_binaries(gpu) else False
    return replace(runtime, streams=Streams(device, wants_streams, gpu.forks_in_pieces))
