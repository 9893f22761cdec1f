"""What the layers of one engine share: the device, the chosen ops and the side streams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsv4_kernels.device import Target
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.streams import Streams

Functions = dict[str, Callable[..., Any]]


class Choice(NamedTuple):
    backend: str
    reason: str


@dataclass(frozen=True)
class Runtime:
    flags: settings.Settings
    device: torch.device
    target: Target
    choices: dict[str, Choice]
    """By family of ops."""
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
        if self.target.interpreted:
            return Choice("serial", "a CPU has no streams")
        if wanted is None:
            return Choice("the faster way", "both are timed before graphs are captured")
        reason = f"{settings.variable('multi_stream')}={wanted:d}"
        return Choice("overlapped in graphs" if wanted else "serial", reason)
