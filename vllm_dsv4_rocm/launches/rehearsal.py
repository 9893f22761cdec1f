"""Take a model's layers through every kind of step, with no communication.

The steps are made only of padding, so they read and write nothing in the caches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context

from dsv4_kernels.batch import LONG_RUN, SPAN, Batch, Run
from dsv4_kernels.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import STREAMS, ModelSpec
from vllm_dsv4_rocm.layers.caches import Paged
from vllm_dsv4_rocm.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.layers.drafts import DSparkStages, MtpLayer
from vllm_dsv4_rocm.layers.metadata import WindowMetadata
from vllm_dsv4_rocm.layers.mhc import Connection
from vllm_dsv4_rocm.runtime import Runtime


@dataclass(frozen=True)
class Rehearsal:
    config: VllmConfig
    spec: ModelSpec
    runtime: Runtime
    layers: Sequence[DecoderLayer]
    outside: Callable[[torch.Tensor, torch.Tensor, Residual], object]
    """Runs the model's ops outside its layers, on hidden states, positions and streams."""
    block: int = 0
    """For a draft whose tokens all see one another, how many a request has."""

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.runtime.device)

    def inputs(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Hidden states, positions and token ids."""
        x, ids = self._zeros(tokens, self.spec.width, dtype=torch.bfloat16), self._zeros(tokens)
        if not x.is_meta:
            # So that the tokens spread over the experts, as real ones do.
            random = torch.Generator(x.device).manual_seed(0)
            x.normal_(generator=random)
            ids.random_(self.spec.vocabulary, generator=random)
        return x, self._zeros(tokens, dtype=torch.int64), ids

    @contextlib.contextmanager
    def step(self, run: Run) -> Iterator[WindowMetadata]:
        slots = self._zeros(run.stop, dtype=torch.int64).fill_(-1)
        batch = Batch(self._zeros(run.stop, SPAN.value), (run,), self.spec.window + self.block)
        # No request has any token.
        span_inputs = (
            self._zeros(2), self._zeros(1), slots, self._zeros(1), self.spec.window, not self.block,
        )  # fmt: skip
        metadata = WindowMetadata(self._zeros(1, run.context + 1), slots, batch, span_inputs)
        caches = self.config.compilation_config.static_forward_context
        step = {name: metadata for name, cache in caches.items() if isinstance(cache, Paged)}
        with override_forward_context(create_forward_context(step, self.config)):
            yield metadata

    def _runs(self, tokens: int) -> list[Run]:
        """Decode splits its work by the context's length. A long request has other kernels."""
        longest = self.config.model_config.max_model_len
        decodes = [Run(0, tokens, context) for context in (longest, self.spec.window, 1)]
        prefills = LONG_RUN <= tokens <= longest and not self.block
        return decodes + [Run(0, tokens, longest, 0)] * prefills

    def _attention(self, layer: DecoderLayer, x: torch.Tensor, positions: torch.Tensor) -> None:
        with self.step(Run(0, len(x), 0)) as metadata:
            self.runtime.ops["fill_spans"](metadata.batch.spans, *metadata.span_inputs)
            q, index_query = layer.attn.prepare(x, positions)
        out = torch.empty_like(q)
        for run in self._runs(len(x)):
            with self.step(run):
                layer.attn.attend(q, positions, out, *index_query)
        layer.attn.output(out)

    def play(self, tokens: int) -> None:
        x, positions, token_ids = self.inputs(tokens)
        ops, weights = self.runtime.ops, self.layers[0].into_attn.weights
        _, residual = ops["mhc_step"](None, Residual(x[:, None].repeat(1, STREAMS, 1)), weights)
        ops["mhc_step"](x, residual, weights)
        ops["mhc_post"](x, residual)
        self.outside(x, positions, residual)
        for layer in {layer.attn.ratio: layer for layer in self.layers}.values():
            self._attention(layer, x, positions)
        for layer in {layer.ffn.gate.tid2eid is None: layer for layer in self.layers}.values():
            with self.step(Run(0, tokens, 0)):
                for padding in (None, self._zeros(tokens, dtype=torch.bool).fill_(True)):
                    layer.ffn.warm_up(x, token_ids, padding)


def of_target(
    config: VllmConfig,
    spec: ModelSpec,
    runtime: Runtime,
    layers: Sequence[DecoderLayer],
    head: Connection,
) -> Rehearsal:
    def outside(x: torch.Tensor, _: torch.Tensor, residual: Residual) -> None:
        runtime.ops["mhc_step"](x, residual, head.weights)

    return Rehearsal(config, spec, runtime, layers, outside)


def of_mtp(config: VllmConfig, spec: ModelSpec, runtime: Runtime, layer: MtpLayer) -> Rehearsal:
    return Rehearsal(config, spec, runtime, [layer], layer.warm_up)


def of_dspark(
    config: VllmConfig, spec: ModelSpec, runtime: Runtime, stages: DSparkStages
) -> Rehearsal:
    block = config.speculative_config.num_speculative_tokens
    return Rehearsal(config, spec, runtime, list(stages.layers), stages.warm_up, block)
