"""What the layers of one engine share: the device, the ops, the streams and the collectives.

Start-up makes each choice once. Layers read it here, and look at no flag.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import Ops, triton_ops
from dsv4_kernels.tiles import Table, pick
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.runtime.collectives import Collectives
from vllm_dsv4_rocm.runtime.streams import Streams


class Choice(NamedTuple):
    backend: str
    reason: str
    check: str = ""
    """What the self-check covered."""
    by_size: Table[str] | None = None
    """By a call's tokens, which of it and Triton serves, if a tuning divides them."""

    def row(self, name: str) -> tuple[str, str, str]:
        return name, self.backend, "; ".join(filter(None, (self.reason, self.check)))


@dataclass(frozen=True)
class Runtime:
    flags: settings.Settings
    device: torch.device
    gpu: Gpu
    choices: dict[str, Choice]
    """By family of ops."""
    ops: Ops
    streams: Streams
    collectives: Collectives = field(default_factory=Collectives)
    launches: tuple[Launch, ...] = ()
    """One for each Triton binary that this rank can serve. The interpreter has no binaries."""
    index_keys: Choice | None = None
    """The format of the indexer's keys, where vLLM asked for another than FP8."""
    tiles: Choice | None = None
    """Whether they are tuned or shipped. The interpreter's are never tuned."""
    approximations: dict[str, Choice] = field(default_factory=dict)
    """Those that the model offers, and whether each is in use."""
    is_skeleton: bool = False
    """Whether its layers have no memory. AITER's cannot run so, and ours stand in for them."""

    def is_aiters(self, family: str) -> bool:
        """Whether a family's layers are to be built from AITER's."""
        return self.choices[family].backend == "aiter" and not self.is_skeleton

    def backend(self, family: str, num_tokens: int) -> str:
        choice = self.choices[family]
        return pick(choice.by_size, num_tokens) if choice.by_size else choice.backend

    def fuses(self, num_tokens: int, *families: str) -> bool:
        """Whether one of our ops may do the work of several from these families."""
        backends = {self.backend(family, num_tokens) for family in families}
        return len(backends) == 1 and "aiter" not in backends

    def joins(self, num_tokens: int, *families: str) -> bool:
        """Whether jobs of these families, which streams could overlap, share a launch instead."""
        is_short = num_tokens <= self.gpu.tiles.thresholds.max_tokens_joined
        is_serial = is_short and not self.streams.wants_apart(num_tokens)
        return is_serial and self.fuses(num_tokens, *families)

    @property
    def index_format(self) -> str:
        return self.index_keys.backend if self.index_keys else "fp8"

    @property
    def woa_bmm(self) -> bool:
        return self.flags.woa_bmm

    @property
    def fp8_activations(self) -> bool:
        """Whether the GEMMs of long batches round their inputs to FP8."""
        wanted = self.flags.fp8_activations
        return self.gpu.fp8_gemm is not None if wanted is None else wanted

    def uses_fp8(self, num_tokens: int) -> bool:
        """Whether a step of this length may use FP8 activations."""
        return num_tokens > self.gpu.tiles.thresholds.max_tokens_in_bf16 and self.fp8_activations

    def rows(self) -> list[tuple[str, str, str]]:
        """The op, backend and reason of each choice, as shown to users."""
        bmm = "FP8 BMM" if self.flags.woa_bmm else "BF16 einsum"
        return [
            *(choice.row(family) for family, choice in self.choices.items()),
            *([self.index_keys.row("index keys")] if self.index_keys else []),
            ("wo_a", bmm, f"{settings.variable('woa_bmm')}={self.flags.woa_bmm:d}"),
            self._activation_choice().row("activations"),
            *(choice.row(name) for name, choice in self.approximations.items()),
            self._stream_choice().row("streams"),
            *([self.tiles.row("tiles")] if self.tiles else []),
        ]

    def _activation_choice(self) -> Choice:
        wanted, name = self.flags.fp8_activations, self.gpu.name
        reason = f"{settings.variable('fp8_activations')}={bool(wanted):d}"
        if wanted is None:
            reason = f"{name} multiplies {'FP8' if self.fp8_activations else 'no FP8'}"
        form = "FP8 in long steps" if self.fp8_activations else "16 bits"
        return Choice(form, reason)

    def _stream_choice(self) -> Choice:
        wanted = self.flags.multi_stream
        if self.gpu.interpreted:
            return Choice("serial", "a CPU has no streams")
        if wanted is None:
            return Choice("the faster way", "both are timed before graphs are captured")
        reason = f"{settings.variable('multi_stream')}={wanted:d}"
        return Choice("overlapped in graphs" if wanted else "serial", reason)


def on_triton(flags: settings.Settings, device: torch.device, gpu: Gpu) -> Runtime:
    """For tools: Triton serves every op, unchecked and on one stream."""
    choices = dict.fromkeys(flags.backends, Choice("triton", "a tool's own"))
    return Runtime(flags, device, gpu, choices, triton_ops(gpu), Streams(device, False))
