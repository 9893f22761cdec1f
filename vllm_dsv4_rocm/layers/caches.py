"""vLLM's V4 cache modules with our backends pinned, so specs, names and bytes stay vLLM's."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.compressor import CompressorStateCache, dsv4_swa_replay_enabled
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

from dsv4_kernels.cache_layout import Pages
from vllm_dsv4_rocm.checkpoint.spec import HEAD
from vllm_dsv4_rocm.layers import metadata
from vllm_dsv4_rocm.limits import CACHE_DTYPE
from vllm_dsv4_rocm.runtime import Runtime


def step_metadata() -> dict[str, Any] | None:
    """Each cache's metadata by prefix, or None while vLLM profiles memory with no caches."""
    step = get_forward_context().attn_metadata
    return step if isinstance(step, dict) else None


class Paged:
    prefix: str
    kv_cache: torch.Tensor
    fnuz = False

    def pages(self, step: dict[str, Any]) -> Pages:
        mine = step[self.prefix]
        return Pages(self.kv_cache, mine.block_table, mine.slot_mapping, self.fnuz)


class WindowCache(Paged, DeepseekV4SWACache):
    def __init__(self, config: VllmConfig, runtime: Runtime, window: int, prefix: str) -> None:
        super().__init__(
            HEAD, window, torch.uint8, prefix, config.cache_config, metadata.WindowBackend,
            bounded_replay=dsv4_swa_replay_enabled(config),
        )  # fmt: skip
        self.runtime, self.fnuz = runtime, runtime.target.fnuz_window


class CompressedCache(Paged, nn.Module, AttentionLayerBase):
    """vLLM keeps this cache on its attention layer, whose constructor we cannot use."""

    head_dim, kv_cache_dtype = HEAD, CACHE_DTYPE
    get_kv_cache_config = DeepseekV4Attention.get_kv_cache_config
    bind_kv_cache = DeepseekV4Attention.bind_kv_cache

    def __init__(self, config: VllmConfig, ratio: int, prefix: str) -> None:
        super().__init__()
        self.prefix, self.compress_ratio, self.kv_cache = prefix, ratio, torch.empty(0)
        config.compilation_config.static_forward_context[prefix] = self

    def get_attn_backend(self) -> type:
        return metadata.CompressedBackend


class IndexCache(Paged, DeepseekV4IndexerCache):
    def get_attn_backend(self) -> type:
        return metadata.IndexBackend


class StateCache(Paged, CompressorStateCache):
    def get_attn_backend(self) -> type:
        return metadata.StateBackend
