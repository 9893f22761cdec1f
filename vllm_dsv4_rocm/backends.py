"""Which implementation serves each op, and why. It is decided once in each process."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from dsv4_kernels.device import INTERPRETER, Target, detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import compat, self_check, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.streams import Streams

Functions = dict[str, Callable[..., Any]]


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


def _aiter_problem(target: Target) -> str | None:
    if target.name != "gfx950":
        return f"vLLM uses AITER's MXFP4 experts on gfx950, not on {target.name}"
    from vllm._aiter_ops import rocm_aiter_ops

    if importlib.util.find_spec("aiter") is None:
        return "AITER is not installed"
    if not rocm_aiter_ops.is_fused_moe_enabled():
        return "VLLM_ROCM_USE_AITER or VLLM_ROCM_USE_AITER_MOE is off"
    return None


def unavailable(family: str, backend: str, device: torch.device, target: Target) -> str | None:
    """Why `backend` cannot run here, if it cannot."""
    if backend == "aiter":
        return _aiter_problem(target)
    if backend == "triton" and device.type == "cpu" and not triton.knobs.runtime.interpret:
        return "Triton needs a GPU or TRITON_INTERPRET=1"
    return None


def own_ops(family: str, backend: str, target: Target) -> Functions:
    """The ops of `family` that `backend` implements. Triton serves those that it leaves out.

    AITER's experts rearrange their weights, so they replace a layer's method and no op.
    """
    members = {name: op for name, op in OPS.items() if op.family == family}
    if backend == "reference":
        return {name: op.reference for name, op in members.items()}
    return {name: op.on(target) for name, op in members.items()} if backend == "triton" else {}


def _candidates(family: str, flags: settings.Settings, target: Target) -> list[str]:
    if (wanted := flags.backends[family]) != "auto":
        return [wanted]
    if target.tiles is INTERPRETER.tiles:
        return ["reference"]
    with_aiter = flags.aiter and "aiter" in settings.BACKEND_CHOICES[family]
    return ["aiter"] * with_aiter + ["triton", "reference"]


def _choose(
    family: str, flags: settings.Settings, device: torch.device, target: Target
) -> tuple[Choice, Functions]:
    """The first candidate that is available and passes the self-check."""
    flag, automatic = settings.variable(family), flags.backends[family] == "auto"
    reason = "there is no GPU" if device.type == "cpu" else f"the default on {target.name}"
    for backend in _candidates(family, flags, target):
        ops = own_ops(family, "triton", target) | own_ops(family, backend, target)
        why = unavailable(family, backend, device, target)
        checked = flags.self_check and backend != "reference" and not why
        if checked and (wrong := self_check.first_problem(ops, device, target)):
            why = f"{backend} failed the self-check on {wrong}"
            compat.logger().warning("%s: %s", flag, why)
        if why is None:
            return Choice(backend, reason if automatic else f"{flag}={backend}"), ops
        reason = why
    others = ", ".join(name for name in settings.BACKEND_CHOICES[family] if name != backend)
    raise SetupError(f"{flag}={backend} cannot be used: {reason}. Choose {others}.")


def build(flags: settings.Settings, device: torch.device, target: Target) -> Runtime:
    if flags.self_check:
        wanted = [c for c in self_check.CASES if flags.backends[OPS[c.op].family] != "reference"]
        self_check.compile_ahead(wanted, device, target)
    choices, ops = {}, {}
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
