"""Take a model's own `forward` through every kind of step, with no communication.

The steps are made only of padding, so they write nothing to the caches and read only block 0.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context

from dsv4_kernels.batch import MIN_PREFILL_TOKENS, Batch, Request, Run, prefill_run
from dsv4_kernels.dims import SPAN_SIZE
from dsv4_kernels.ops.sparse_mla.gathered import MAX_JOINED_TOKENS
from vllm_dsv4_rocm.models.layers.base import Model
from vllm_dsv4_rocm.models.layers.caches import Paged
from vllm_dsv4_rocm.models.layers.metadata import SpanInputs, WindowMetadata
from vllm_dsv4_rocm.runtime.collectives import Mode


class DummyRun:
    def __init__(self, config: VllmConfig, model: Model) -> None:
        self.config, self.model = config, model
        self.layers = model.decoder_layers()
        self._spec, self._runtime = model.spec, model.runtime

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._runtime.device)

    def _inputs(self, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Embeddings, positions and token ids."""
        x = self._zeros(num_tokens, self._spec.hidden_size, dtype=torch.bfloat16)
        token_ids = self._zeros(num_tokens)
        if not x.is_meta:
            # So that the tokens spread over the experts, as real ones do.
            generator = torch.Generator(x.device).manual_seed(0)
            x.normal_(generator=generator)
            token_ids.random_(self._spec.vocab_size, generator=generator)
        return x, self._zeros(num_tokens, dtype=torch.int64), token_ids

    def metadata(self, num_tokens: int, *runs: Run) -> dict[str, Any]:
        """Each cache's, as vLLM's runner would give it. With no run, attention is left out."""
        window, draft_block = self._spec.sliding_window, self.model.draft_block
        one_empty_request = SpanInputs(
            query_start_loc=self._zeros(2),
            seq_lens=self._zeros(1),
            replay_start=self._zeros(1),
            window=window,
            causal=not draft_block,
        )
        metadata = WindowMetadata(
            self._zeros(1, max((run.max_seq_len for run in runs), default=0) + 1),
            self._zeros(num_tokens, dtype=torch.int64).fill_(-1),
            Batch(self._zeros(num_tokens, SPAN_SIZE), runs, window + draft_block),
            one_empty_request,
        )
        metadata.fill_spans(self._runtime.ops)
        caches = self.config.compilation_config.static_forward_context
        return {name: metadata for name, cache in caches.items() if isinstance(cache, Paged)}

    @contextlib.contextmanager
    def step(
        self,
        num_tokens: int,
        metadata: dict[str, Any] | None,
        indices: Iterable[int] | None = None,
        is_padding: bool | None = None,
        mode: Mode = "local",
    ) -> Iterator[Callable[[], None]]:
        """Gives what runs the step through these layers, or else through one of each kind.

        With no `metadata` it is vLLM's profile run. `is_padding` fills the MoE's mask, if any.
        """
        chosen = self._spec.one_of_each_kind(self.layers) if indices is None else indices
        layers = [self.layers[index] for index in chosen]
        mask = None
        if is_padding is not None:
            mask = self._zeros(num_tokens, dtype=torch.bool).fill_(is_padding)
        context = create_forward_context(metadata, self.config, is_padding=mask)
        with override_forward_context(context), self._runtime.collectives.switched_to(mode):
            yield functools.partial(self.model.dummy_step, layers, *self._inputs(num_tokens))

    def _past(self, num_rows: int, num_tokens: int) -> set[int]:
        """For each indexer, the shortest context with more rows than that."""
        longest = self.config.model_config.max_model_len
        lengths = (ratio * (num_rows + 1) for ratio in self._spec.index_ratios)
        return {min(max(length, num_tokens), longest) for length in lengths}

    def _runs(self, num_tokens: int) -> list[Run]:
        """Decode splits its work by the context's length. A long request has other kernels."""
        spec, longest = self._spec, self.config.model_config.max_model_len
        runs = [Run(0, num_tokens, length) for length in (longest, spec.sliding_window, 1)]
        if (query_len := self.config.uniform_decode_query_len) > 1:
            runs.append(Run(0, num_tokens, longest, None, query_len))
        if num_candidates := spec.candidate_topk_blocks * spec.candidate_block_size:
            runs += [Run(0, num_tokens, length) for length in sorted(self._past(num_candidates, 1))]
        if MIN_PREFILL_TOKENS <= num_tokens <= longest and not self.model.draft_block:
            runs += self._prefill_runs(num_tokens, longest)
        return runs

    def _prefill_runs(self, num_tokens: int, longest: int) -> list[Run]:
        """Their kernel depends on whether the indexer selects all rows, most, few or very few."""
        k = self._spec.index_topk
        most, few = (self._past(rows, num_tokens) for rows in (k, k * MAX_JOINED_TOKENS))
        lengths = sorted({num_tokens, *most, *few, longest})
        steps = [[Request(0, 0, num_tokens, length)] for length in lengths]
        if (half := num_tokens // 2) >= MIN_PREFILL_TOKENS:
            # AITER's indexer leaves several prefills to Triton.
            steps.append([Request(0, 0, half, half), Request(0, half, num_tokens, num_tokens)])
        return [prefill_run(requests, self._runtime.device) for requests in steps]

    def run(self, num_tokens: int) -> None:
        """Every kind of step of this size. Only the first has tokens that reach the experts."""
        runs, sharing = self._runs(num_tokens), self._runtime.collectives.sharing
        # Start-up may yet time whether to overlap, and whether to share.
        ways = [(run, False, False) for run in runs]
        if num_tokens <= self._runtime.gpu.tiles.thresholds.max_tokens_joined:
            ways.append((runs[0], True, False))
        if sharing.may_share_tokens(num_tokens):
            ways += [(runs[0], is_apart, True) for is_apart in {way[1] for way in ways}]
        for number, (run, is_apart, is_shared) in enumerate(ways):
            metadata, is_padding = self.metadata(num_tokens, run), True if number else None
            with (
                self._runtime.streams.rehearsing(is_apart),
                sharing.tokens_forced(is_shared),
                self.step(num_tokens, metadata, is_padding=is_padding) as forward,
            ):
                forward()
