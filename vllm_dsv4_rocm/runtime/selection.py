"""Which backend serves each family of ops, and why."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch

from dsv4_kernels.cases import QUICK_CASES
from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, Functions, Ops
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.backends.interface import Backend
from vllm_dsv4_rocm.backends.reference import REFERENCE
from vllm_dsv4_rocm.backends.triton import TRITON, is_interpreting
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.errors import SetupError, one_line
from vllm_dsv4_rocm.runtime import self_check, tuning
from vllm_dsv4_rocm.runtime.state import Choice, Runtime
from vllm_dsv4_rocm.runtime.streams import Streams

Agree = Callable[[str | None], str | None]
"""From this rank's problem, if it has one, to that of any rank."""
ListLaunches = Callable[[settings.Settings], Sequence[Launch]]


def runs_binaries(gpu: Gpu) -> bool:
    """False in the interpreter, which can follow any GPU's code path."""
    return not (gpu.interpreted or is_interpreting())


class _Refusal(SetupError):
    """A backend that was asked for by name cannot serve. All ranks raise it together."""


def refusal(family: str, backend: str, reason: str) -> SetupError:
    others = ", ".join(name for name in settings.BACKEND_CHOICES[family] if name != backend)
    flag = settings.variable(family)
    return _Refusal(f"{flag}={backend} cannot be used: {reason}. Choose {others}.")


class _Failed(Exception):
    """A backend gave a wrong result, or none."""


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
        if wrong := self_check.first_problem(checks, self.device, self.gpu):
            raise _Failed(f"{backend.name} failed the self-check on {wrong}")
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
        for backend in self._candidates(family):
            problem, covered = backend.unavailable(family, self.gpu), ""
            if problem is None:
                try:
                    covered = self._check(family, backend)
                except _Failed as failure:
                    problem = str(failure)
                    compat.logger().warning("%s: %s", flag, problem)
            problem = self.agree(problem)
            if problem is None:
                return Choice(
                    backend.name, reason if wanted == "auto" else f"{flag}={wanted}", covered
                )
            reason = problem
        raise refusal(family, wanted, reason)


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


def _lost(runtime: Runtime) -> dict[str, str]:
    """Why each family that `auto` left to its reference was left so."""
    return {
        family: choice.reason
        for family, choice in runtime.choices.items()
        if choice.backend == REFERENCE.name and runtime.flags.backends[family] == "auto"
    }


def _with_shipped_tiles(
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    list_launches: ListLaunches,
    agree: Agree,
) -> Runtime:
    """`build_runtime`, where `auto` rather gives up FP8 activations than a family's kernels."""
    runtime = build_runtime(flags, device, gpu, list_launches(flags), agree)
    lost = _lost(runtime)
    if not lost or flags.fp8_activations is not None or not runtime.fp8_activations:
        return runtime
    flags = replace(flags, fp8_activations=False)
    retried = build_runtime(flags, device, gpu, list_launches(flags), agree)
    mended = [family for family in lost if retried.choices[family].backend != REFERENCE.name]
    return replace(retried, fp8_problem=lost[mended[0]]) if mended else runtime


def _with_tuning(
    found: tuning.Tuning,
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    list_launches: ListLaunches,
    agree: Agree,
) -> Runtime:
    """Raises `_Failed` on every rank, unless all kernels pass with these tiles."""
    aiter_lost = [family for family, faster in found.faster.items() if faster == TRITON.name]
    flags = for_layers = replace(flags, tiles=found.tiles)
    if "linear" in aiter_lost and flags.backends["linear"] == "auto":
        # Layers join their products only where the flags rule AITER's linears out.
        for_layers = replace(flags, backends={**flags.backends, "linear": TRITON.name})
    launches: Sequence[Launch] = ()
    problem = None
    try:
        launches = list_launches(for_layers)
    except Exception as error:  # An edited tile can break a launcher in many ways.
        problem = f"a launch raised {one_line(error)}"
    if problem := agree(problem):
        raise _Failed(problem)
    try:
        runtime = build_runtime(flags, device, flags.tuned(gpu), launches, agree, aiter_lost)
    except _Refusal as error:
        raise _Failed(str(error).partition(". Choose ")[0]) from None
    if lost := _lost(runtime):
        raise _Failed(next(iter(lost.values())))
    return replace(runtime, flags=for_layers)


def build_deployed_runtime(
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    list_launches: ListLaunches,
    agree: Agree = lambda problem: problem,
) -> Runtime:
    """With this GPU's tuning, if every rank has the same and it passes the self-check."""
    rest = (flags, device, gpu, list_launches, agree)
    if gpu.interpreted:
        return _with_shipped_tiles(*rest)
    path = tuning.path_for(flags.tuning_folder, gpu)
    found, warning = tuning.find(flags.tuning_folder, flags.tuning_is_named, gpu)
    # `agree` gives a text back unchanged only if all ranks passed the same.
    mine = "no tuning" if found is None else found.digest()
    if agree(mine) != mine:
        found = None
        warning = warning or (
            f"{path} is not the same for every rank, so none uses it. Copy one file to all nodes."
        )
    if found is not None:
        try:
            return replace(_with_tuning(found, *rest), tiles=Choice("tuned", str(path)))
        except _Failed as failure:
            warning = f"{path} is not used, since with it {failure}."
    runtime = _with_shipped_tiles(*rest)
    if warning is not None:
        compat.logger().warning("%s", warning)
    reason = warning or f"there is no {path}, which `dsv4-rocm tune` writes"
    return replace(runtime, tiles=Choice("shipped", reason))
