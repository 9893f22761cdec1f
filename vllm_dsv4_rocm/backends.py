"""Which implementation serves each op, and why. It is decided once in each process."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from dsv4_kernels.device import Target, detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.errors import SetupError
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
    ops: dict[str, Callable[..., Any]]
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


def _choose(family: str, wanted: str, device: torch.device, target: Target) -> Choice:
    on_cpu, flag = device.type == "cpu", settings.variable(family)
    if wanted == "auto":
        if on_cpu:
            return Choice("reference", "there is no GPU")
        return Choice("triton", f"the default on {target.name}")
    if wanted == "triton" and on_cpu:
        if not triton.knobs.runtime.interpret:
            raise SetupError(
                f"{flag}=triton needs a GPU or TRITON_INTERPRET=1. Choose auto or reference."
            )
        return Choice(wanted, f"{flag}={wanted}, in Triton's interpreter")
    return Choice(wanted, f"{flag}={wanted}")


def build(flags: settings.Settings, device: torch.device) -> Runtime:
    target = detect(device)
    choices = {
        family: _choose(family, wanted, device, target) for family, wanted in flags.backends.items()
    }
    ops = {
        name: op.reference if choices[op.family].backend == "reference" else op.on(target)
        for name, op in OPS.items()
    }
    return Runtime(flags, device, target, choices, ops, Streams(device, flags.multi_stream))


@functools.cache
def runtime() -> Runtime:
    """The runtime of this vLLM worker, logged when it is first asked for."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        device = torch.device("cpu")
    else:
        device = torch.device("cuda", torch.cuda.current_device())
    chosen = build(settings.load(), device)
    rows = [("op", "backend", "reason"), *chosen.rows()]
    table = "\n".join(f"  {op:<12}{backend:<22}{reason}" for op, backend, reason in rows)
    compat.logger().info_once("vllm-dsv4-rocm on %s:\n%s", chosen.target.name, table)
    return chosen
