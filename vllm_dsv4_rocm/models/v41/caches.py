"""vLLM's V4.1 cache modules with our attention backends, so specs, names and bytes stay vLLM's."""

from typing import Any

import torch
from vllm.config import VllmConfig

from dsv4_kernels import dims
from dsv4_kernels.kv_cache import CacheFormat, PagedCache
from vllm_dsv4_rocm.compat import vllm_v41
from vllm_dsv4_rocm.models.layers import caches, metadata
from vllm_dsv4_rocm.models.layers.caches import Paged, Step, WindowCache
from vllm_dsv4_rocm.runtime.state import Runtime

_WINDOW_PAGE_SIZE = 32
_PAGE_ALIGNMENT = 576


class _AnyBlock(metadata.Pinned):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        """vLLM's own kernels need another on Hopper."""
        return [128]


class _CompressedBackend(_AnyBlock, vllm_v41.DeepseekV4SparseMLABackend):
    @staticmethod
    def get_name() -> str:
        return "ROCM_FLASHMLA_SPARSE_DSV41"


class _IndexBackend(_AnyBlock, vllm_v41.DeepseekV41IndexerBackend):
    pass


class _RingBackend(metadata.Pinned, vllm_v41.CompressorBackend):
    pass


def window_cache(config: VllmConfig, runtime: Runtime, window: int, prefix: str) -> WindowCache:
    replays = config.cache_config.swa_bounded_replay
    return WindowCache(
        config, runtime, window, prefix, block_size=_WINDOW_PAGE_SIZE, bounded_replay=replays
    )


class CompressedCache(caches.CompressedCache):
    is_kv_source, compressed_bytes_per_token = True, dims.KV_ROW_BYTES
    kv_page_alignment = _PAGE_ALIGNMENT
    get_kv_cache_config = vllm_v41.DeepseekV4Attention.get_kv_cache_config
    get_compressed_kv_cache_spec = vllm_v41.DeepseekV4Attention.get_compressed_kv_cache_spec

    def get_attn_backend(self) -> type:
        return _CompressedBackend


class IndexCache(Paged, vllm_v41.DeepseekV4IndexerCache):
    def __init__(self, config: VllmConfig, runtime: Runtime, ratio: int, prefix: str) -> None:
        super().__init__(dims.INDEX_ROW_BYTES, torch.uint8, prefix, config.cache_config, ratio)
        self.tokens_per_row = ratio
        self.format = CacheFormat.TILED_INDEX_KEYS if runtime.gpu.is_amd else CacheFormat.INDEX_KEYS

    def get_attn_backend(self) -> type:
        return _IndexBackend


class RingCache(Paged, vllm_v41.CompressorStateCache):
    """A request's latest tokens, of which the last may still lack its pair."""

    format = CacheFormat.STATE

    def __init__(self, prefix: str) -> None:
        super().__init__(2 * dims.HEAD_DIM, torch.float32, prefix)

    def get_attn_backend(self) -> type:
        return _RingBackend

    def beside(self, window: WindowCache, step: Step) -> PagedCache:
        """vLLM maps no slots for a ring. The window's tell its kernels which tokens are padding."""
        return self.paged(step)._replace(slot_mapping=step[window.prefix].slot_mapping)
