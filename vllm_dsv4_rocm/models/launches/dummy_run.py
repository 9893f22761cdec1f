"""Take a model's layers through every kind of step, with no communication.

The steps are made only of padding, so they write nothing to the caches and read only block 0.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context

from dsv4_kernels.batch import MIN_PREFILL_TOKENS, Batch, Request, Run, prefill_run
from dsv4_kernels.dims import HC_MULT, INDEX_RATIO, SPAN_SIZE
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.caches import Paged
from vllm_dsv4_rocm.models.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.models.layers.drafts import DSparkStages, MtpLayer
from vllm_dsv4_rocm.models.layers.metadata import SpanInputs, WindowMetadata
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.runtime.state import Runtime


@dataclass(frozen=True)
class DummyRun:
    config: VllmConfig
    spec: ModelSpec
    runtime: Runtime
    layers: Sequence[DecoderLayer]
    module: nn.Module
    """It holds the layers, and whatever else has weights to multiply."""
    other_ops: Callable[[torch.Tensor, torch.Tensor, Residual], object]
    """Runs the model's ops outside its layers, on hidden states, positions and a residual."""
    draft_block: int = 0
    """For a draft whose tokens all see one another, how many a request has."""

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.runtime.device)

    def inputs(self, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Hidden states, positions and token ids."""
        x = self._zeros(num_tokens, self.spec.hidden_size, dtype=torch.bfloat16)
        token_ids = self._zeros(num_tokens)
        if not x.is_meta:
            # So that the tokens spread over the experts, as real ones do.
            generator = torch.Generator(x.device).manual_seed(0)
            x.normal_(generator=generator)
            token_ids.random_(self.spec.vocab_size, generator=generator)
        return x, self._zeros(num_tokens, dtype=torch.int64), token_ids

    @contextlib.contextmanager
    def step(self, run: Run, is_padding: torch.Tensor | None = None) -> Iterator[WindowMetadata]:
        slot_mapping = self._zeros(run.stop, dtype=torch.int64).fill_(-1)
        window = self.spec.sliding_window
        batch = Batch(self._zeros(run.stop, SPAN_SIZE), (run,), window + self.draft_block)
        one_empty_request = SpanInputs(
            query_start_loc=self._zeros(2),
            seq_lens=self._zeros(1),
            replay_start=self._zeros(1),
            window=window,
            causal=not self.draft_block,
        )
        block_table = self._zeros(1, run.max_seq_len + 1)
        metadata = WindowMetadata(block_table, slot_mapping, batch, one_empty_request)
        caches = self.config.compilation_config.static_forward_context
        by_cache = {name: metadata for name, cache in caches.items() if isinstance(cache, Paged)}
        context = create_forward_context(by_cache, self.config, is_padding=is_padding)
        with override_forward_context(context):
            yield metadata

    def _runs(self, num_tokens: int) -> list[Run]:
        """Decode splits its work by the context's length. A long request has other kernels."""
        longest = self.config.model_config.max_model_len
        runs = [Run(0, num_tokens, length) for length in (longest, self.spec.sliding_window, 1)]
        if MIN_PREFILL_TOKENS <= num_tokens <= longest and not self.draft_block:
            runs += self._prefill_runs(num_tokens, longest)
        return runs

    def _prefill_runs(self, num_tokens: int, longest: int) -> list[Run]:
        """Their kernel depends on whether the indexer selects all rows, most of them, or few."""
        past_top_k = min(max(INDEX_RATIO * (self.spec.index_topk + 1), num_tokens), longest)
        lengths = sorted({num_tokens, past_top_k, longest})
        steps = [[Request(0, 0, num_tokens, length)] for length in lengths]
        if (half := num_tokens // 2) >= MIN_PREFILL_TOKENS:
            # AITER's indexer leaves several prefills to Triton.
            steps.append([Request(0, 0, half, half), Request(0, half, num_tokens, num_tokens)])
        return [prefill_run(requests, self.runtime.device) for requests in steps]

    def _attention(
        self, layer: DecoderLayer, x: torch.Tensor, positions: torch.Tensor, runs: Sequence[Run]
    ) -> None:
        with self.step(Run(0, len(x), 0)) as metadata:
            metadata.fill_spans(self.runtime.ops)
            q, index_query = layer.attn.write_caches(x, positions)
        out = torch.empty_like(q)
        for run in runs:
            with self.step(run):
                layer.attn.attend(q, positions, out, *index_query)
        layer.attn.project_output(out)

    def run_layer(self, layer: DecoderLayer, run: Run) -> None:
        """Each launch of one layer in one step, once."""
        x, positions, token_ids = self.inputs(run.stop)
        mix = x.new_empty(run.stop, HC_MULT, HC_MULT, dtype=torch.float32)
        residual = Residual(x[:, None].repeat(1, HC_MULT, 1), mix[:, 0].contiguous(), mix)
        for connection in (layer.attn_hc, layer.ffn_hc):
            self.runtime.ops.mhc_step(x, residual, connection.weights)
        self._attention(layer, x, positions, [run])
        with self.step(run, self._zeros(run.stop, dtype=torch.bool)):
            layer.ffn.warm_up(x, token_ids)

    def run(self, num_tokens: int) -> None:
        x, positions, token_ids = self.inputs(num_tokens)
        ops, weights = self.runtime.ops, self.layers[0].attn_hc.weights
        _, residual = ops.mhc_step(None, Residual(x[:, None].repeat(1, HC_MULT, 1)), weights)
        ops.mhc_step(x, residual, weights)
        ops.mhc_post(x, residual)
        self.other_ops(x, positions, residual)
        # One layer of each kind is enough.
        for layer in {layer.layer_spec.compress_ratio: layer for layer in self.layers}.values():
            self._attention(layer, x, positions, self._runs(num_tokens))
        for layer in {layer.layer_spec.hash_routed: layer for layer in self.layers}.values():
            for is_padding in (None, self._zeros(num_tokens, dtype=torch.bool).fill_(True)):
                with self.step(Run(0, num_tokens, 0), is_padding):
                    layer.ffn.warm_up(x, token_ids)


def of_target(
    config: VllmConfig,
    spec: ModelSpec,
    runtime: Runtime,
    layers: Sequence[DecoderLayer],
    head: HyperConnection,
) -> DummyRun:
    def other_ops(x: torch.Tensor, _: torch.Tensor, residual: Residual) -> None:
        runtime.ops.mhc_step(x, residual, head.weights)

    return DummyRun(config, spec, runtime, layers, nn.ModuleList(layers), other_ops)


def of_mtp(config: VllmConfig, spec: ModelSpec, runtime: Runtime, layer: MtpLayer) -> DummyRun:
    return DummyRun(config, spec, runtime, [layer], layer, layer.warm_up)


def of_dspark(
    config: VllmConfig, spec: ModelSpec, runtime: Runtime, stages: DSparkStages
) -> DummyRun:
    draft_block = config.speculative_config.num_speculative_tokens
    return DummyRun(config, spec, runtime, list(stages.layers), stages, stages.warm_up, draft_block)
