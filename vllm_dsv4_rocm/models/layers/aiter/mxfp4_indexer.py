"""vLLM's own indexer for gfx950, whose MXFP4 cache only AITER can write and read."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.dims import INDEX_HEAD_DIM
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat.vllm_mxfp4 import DeepseekV4RocmMxfp4Indexer
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.aiter import mxfp4_metadata, mxfp4_sharing
from vllm_dsv4_rocm.models.layers.caches import LateHitStateCache
from vllm_dsv4_rocm.models.layers.metadata import WindowMetadata
from vllm_dsv4_rocm.runtime.state import Runtime

Step = dict[str, Any] | None


@functools.cache
def _topk_indices_buffer(num_tokens: int, k: int, device: torch.device) -> torch.Tensor:
    """One buffer serves every layer."""
    return torch.empty(num_tokens, k, dtype=torch.int32, device=device)


class Mxfp4Indexer(DeepseekV4RocmMxfp4Indexer):
    """With the methods of our `Indexer`. Its parameters and caches have the same names."""

    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, ratio: int, prefix: str
    ) -> None:
        max_tokens = config.scheduler_config.max_num_batched_tokens
        # vLLM later lowers the block size in its own, from which the warm-up would cut pages.
        cache_config = copy.copy(config.cache_config)
        super().__init__(
            config,
            config.model_config.hf_config,
            spec.hidden_size,
            spec.q_lora_rank,
            linear.FixedMethod(lambda _: linear.method(spec, runtime)),
            cache_config,
            topk_indices_buffer=_topk_indices_buffer(max_tokens, spec.index_topk, runtime.device),
            compress_ratio=ratio,
            prefix=prefix,
        )
        self.k_cache.collectives = self._collectives = runtime.collectives
        self._ratio, self._top_k = ratio, spec.index_topk
        # A split step's other half would overwrite the one buffer before a later layer reads it.
        is_lent = any(map(spec.lends_top_k, spec.layers))
        self._copies_top_k = is_lent and config.parallel_config.use_ubatching
        # vLLM packs only caches with equal rules into one block, so this one follows ours.
        state = config.compilation_config.static_forward_context.pop(self.caches()[1].prefix)
        self.compressor.state_cache = LateHitStateCache(
            state.state_dim, state.dtype, ratio, state.prefix
        )
        # These run on side streams, so they take our GEMM. vLLM's may pick AITER's split-K,
        # which makes a semaphore for each stream on first use: here, inside a capture.
        self.weights_proj = linear.replicated(
            spec.hidden_size,
            [spec.index_n_heads],
            linear.Dsv4LinearMethod(runtime, "bf16"),
            f"{prefix}.weights_proj",
        )
        self.compressor.fused_wkv_wgate = linear.replicated(
            spec.hidden_size,
            [2 * INDEX_HEAD_DIM, 2 * INDEX_HEAD_DIM],
            linear.Dsv4LinearMethod(runtime, "bf16", out_dtype=torch.float32),
            f"{prefix}.compressor.fused_wkv_wgate",
        )

    def _get_cache_cls(self) -> type:
        return mxfp4_sharing.SharedMxfp4Cache

    def caches(self) -> tuple[Any, Any]:
        """The keys, and the compressor's state."""
        return self.k_cache, self.compressor.state_cache

    def _add_metadata(self, step: Step) -> None:
        """Add this layer's caches to a step of our warm-up, which describes only our own.

        The timing of the streams runs each step once before it captures it, so this is never timed.
        """
        if step is None or self.k_cache.prefix in step:
            return
        window = next(each for each in step.values() if isinstance(each, WindowMetadata))
        (run,) = window.batch.runs or (Run(0, len(window.batch.spans), 0),)
        for cache in self.caches():
            step[cache.prefix] = mxfp4_metadata.padding(self.vllm_config, cache, run)

    def write_keys(
        self, kv_score: torch.Tensor, positions: torch.Tensor, rotary: nn.Module, _: Any, step: Step
    ) -> None:
        self._add_metadata(step)
        self.compressor(kv_score, positions, rotary)

    def query(
        self, weights: torch.Tensor, q: torch.Tensor, positions: torch.Tensor, rotary: nn.Module
    ) -> tuple[torch.Tensor, ...]:
        q = q.unflatten(1, (-1, INDEX_HEAD_DIM))
        (values, scales), weights = self._q_rope_quant(positions, q, rotary, weights)
        return values, scales, weights

    def _select(self, query: tuple[torch.Tensor, ...]) -> torch.Tensor:
        values, scales, weights = query
        # Of its first argument, the op reads only the length and the device.
        self.indexer_op(weights, (values, scales), None, weights)
        if self._copies_top_k:
            return self.topk_indices_buffer[: len(weights)].clone()
        return self.topk_indices_buffer

    def select_rows(
        self, query: tuple[torch.Tensor, ...], batch: Batch | None, step: Step
    ) -> torch.Tensor:
        self._add_metadata(step)
        if batch is None or step is None or not (peers := self._collectives.indexer_peers()):
            return self._select(query)
        shared = [run.prefills and peers.share(run, self._ratio, self._top_k) for run in batch.runs]
        if not any(shared):
            return self._select(query)
        runs, whole = list(zip(batch.runs, shared, strict=True)), step[self.k_cache.prefix]
        wanted = [peers.own(run) if split else range(run.start, run.stop) for run, split in runs]
        step[self.k_cache.prefix] = mxfp4_sharing.narrowed(whole, wanted)
        topk_indices, step[self.k_cache.prefix] = self._select(query), whole
        for run in (run for run, split in runs if split):
            picks, own = peers.empty(topk_indices, run, self._top_k), peers.own(run)
            picks[: len(own)] = topk_indices[own.start : own.stop]
            topk_indices[run.start : run.stop] = peers.all_gather(picks)[: run.stop - run.start]
        return topk_indices

    def reserve(self, query: tuple[torch.Tensor, ...]) -> None:
        """vLLM's workspace cannot grow after the profile run."""
        self.select_rows(query, None, None)
