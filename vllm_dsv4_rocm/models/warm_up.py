"""Before graphs are captured: compile every launch, and time the streams.

Both use steps made only of padding, which read and write nothing in the real caches.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context

from dsv4_kernels import offline
from dsv4_kernels.batch import SPAN, Batch, Run
from dsv4_kernels.mhc import Residual
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint.spec import STREAMS, ModelSpec
from vllm_dsv4_rocm.layers.caches import Paged
from vllm_dsv4_rocm.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.layers.metadata import WindowMetadata
from vllm_dsv4_rocm.layers.mhc import Connection
from vllm_dsv4_rocm.runtime import Runtime

_RACED_BATCHES = (1, 8, 64, 256)
# Enough layers that their weights do not stay in the GPU's cache between replays.
_RACED_LAYERS = 6


class WarmUp:
    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        runtime: Runtime,
        layers: Sequence[DecoderLayer],
        head: Connection,
        extra: Callable[[torch.Tensor, torch.Tensor], None] | None = None,
    ) -> None:
        """`extra` runs a draft's other ops on some hidden states and their positions."""
        self.extra = extra
        self.config, self.spec, self.layers, self.head = config, spec, layers, head
        self.runtime = runtime
        self.device = self.runtime.device

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _inputs(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Hidden states, positions and token ids."""
        random = torch.Generator(self.device).manual_seed(0)
        x = self._zeros(tokens, self.spec.width, dtype=torch.bfloat16).normal_(generator=random)
        positions = torch.zeros(tokens, dtype=torch.int64, device=self.device)
        return x, positions, self._zeros(tokens).random_(self.spec.vocabulary, generator=random)

    @contextlib.contextmanager
    def _step(self, run: Run) -> Iterator[None]:
        slots = self._zeros(run.stop, dtype=torch.int64) - 1
        batch = Batch(self._zeros(run.stop, SPAN.value), (run,), self.spec.window)
        metadata = WindowMetadata(self._zeros(1, run.context + 1), slots, batch, ())
        caches = self.config.compilation_config.static_forward_context
        step = {name: metadata for name, cache in caches.items() if isinstance(cache, Paged)}
        with override_forward_context(create_forward_context(step, self.config)):
            yield

    def _compile_layer(self, layer: DecoderLayer, tokens: int) -> None:
        x, positions, token_ids = self._inputs(tokens)
        longest = self.config.model_config.max_model_len
        for run in (Run(0, tokens, 0), Run(0, tokens, longest), Run(0, tokens, longest, 0)):
            with self._step(run):
                layer.attn.on_this_rank(x, positions)
        for padding in (None, self._zeros(tokens, dtype=torch.bool)):
            layer.ffn.warm_up(x, token_ids, padding)

    def _compile_connections(self, tokens: int) -> None:
        x, ops = self._inputs(tokens)[0], self.runtime.ops
        first = Residual(x[:, None].repeat(1, STREAMS, 1))
        _, later = ops["mhc_step"](None, first, self.layers[0].into_attn.weights)
        ops["mhc_step"](x, later, self.layers[0].into_attn.weights)
        ops["mhc_step"](x, later, self.head.weights)
        ops["mhc_step"](None, first, self.head.weights)
        ops["mhc_post"](x, later)

    def _decode_work(self, x: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor) -> None:
        for layer in self.layers[-_RACED_LAYERS:]:
            layer.attn.prepare(x, positions)
            if not layer.ffn.dispatches:
                layer.ffn.on_this_rank(x, ids, None)

    def _race_streams(self) -> None:
        largest = self.config.compilation_config.max_cudagraph_capture_size or 0
        for tokens in (size for size in _RACED_BATCHES if size <= largest):
            with self._step(Run(0, tokens, 0)):
                work = functools.partial(self._decode_work, *self._inputs(tokens))
                serial, overlapped = self.runtime.streams.race(tokens, work)
            compat.logger().info(
                "Streams at batch %d: serial %.0f us, overlapped %.0f us; keeping %s.",
                tokens, serial, overlapped, "overlapped" if overlapped < serial else "serial",
            )  # fmt: skip
        self.runtime.streams.wants_race = False

    def _launch_all(self) -> None:
        # Each tile and each number of splits serves a range that holds a power of two.
        most = self.config.scheduler_config.max_num_batched_tokens
        kinds = {(layer.attn.ratio, layer.ffn.gate.tid2eid is None): layer for layer in self.layers}
        for tokens in sorted({min(1 << shift, most) for shift in range(most.bit_length() + 1)}):
            self._compile_connections(tokens)
            if self.extra is not None:
                self.extra(*self._inputs(tokens)[:2])
            for layer in kinds.values():
                self._compile_layer(layer, tokens)

    @torch.inference_mode()
    def __call__(self) -> None:
        # Another backend's op could take a skipped kernel's garbage for indices.
        if all(choice.backend == "triton" for choice in self.runtime.choices.values()):
            with offline.compiling_only():
                self._launch_all()
        self._launch_all()
        if self.runtime.streams.wants_race:
            self._race_streams()
