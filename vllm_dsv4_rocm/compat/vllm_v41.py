"""The internals of vLLM's V4.1 model that we call or subclass. Only V4.1's classes import this."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.config.multimodal import MultiModalConfig
from vllm.models import deepseek_v41
from vllm.models.deepseek_v41.attention import DeepseekV4Attention, DeepseekV4IndexerCache
from vllm.models.deepseek_v41.common.engram import (
    DPSharedEngramStorage,
    build_compressed_token_map,
    compute_hash_multipliers,
)
from vllm.models.deepseek_v41.common.engram import (
    _allocate_huge_page_storage as allocate_huge_page_storage,
)
from vllm.models.deepseek_v41.common.engram import (
    _engram_head_shard_weight_loader as load_engram_heads,
)
from vllm.models.deepseek_v41.common.rope import build_deepseek_v4_rope
from vllm.models.deepseek_v41.compressor import CompressorBackend, CompressorStateCache
from vllm.models.deepseek_v41.decoder_replay_layers import DecoderReplayLayers
from vllm.models.deepseek_v41.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV41IndexerBackend

__all__ = [
    "CompressorBackend",
    "CompressorStateCache",
    "DPSharedEngramStorage",
    "DecoderReplayLayers",
    "DeepseekV4Attention",
    "DeepseekV4IndexerCache",
    "DeepseekV4SparseMLABackend",
    "DeepseekV41IndexerBackend",
    "allocate_huge_page_storage",
    "build_compressed_token_map",
    "build_deepseek_v4_rope",
    "compute_hash_multipliers",
    "deepseek_v41",
    "load_engram_heads",
]


@contextlib.contextmanager
def without_images(model_config: Any) -> Iterator[None]:
    """For building vLLM's class in an engine that was configured for ours, which takes only text.

    Remove when that class can be built with no multimodal config.
    """
    before = model_config.multimodal_config
    model_config.multimodal_config = before or MultiModalConfig(language_model_only=True)
    try:
        yield
    finally:
        model_config.multimodal_config = before
