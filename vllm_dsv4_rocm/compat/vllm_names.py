"""The internals of vLLM's models and MLA backends that we call or subclass.

Any release may move them, so the rest of the plugin takes them from here. Those of its ROCm port
are in `vllm_rocm` and `vllm_mxfp4`. Importing this module takes seconds.
"""

from vllm.model_executor.models.qwen3_dspark import DSparkConfidenceHead, DSparkMarkovHead
from vllm.models import deepseek_v4
from vllm.models.common.ops.sequence_parallel import sp_all_gather, sp_padding_mask, sp_shard
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.common.ops.cache_utils import dequantize_and_gather_k_cache
from vllm.models.deepseek_v4.common.rope import build_deepseek_v4_rope
from vllm.models.deepseek_v4.common.spec_decode import needs_mtp_hidden_buffer
from vllm.models.deepseek_v4.compressor import (
    CompressorBackend,
    CompressorStateCache,
    dsv4_swa_replay_enabled,
)
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.attention.backends.mla.sparse_swa import (
    DeepseekSparseSWABackend,
    DeepseekSparseSWAMetadataBuilder,
    DeepseekV4SWACache,
)

__all__ = [
    "CompressorBackend",
    "CompressorStateCache",
    "DSparkConfidenceHead",
    "DSparkMarkovHead",
    "DeepseekSparseSWABackend",
    "DeepseekSparseSWAMetadataBuilder",
    "DeepseekV4Attention",
    "DeepseekV4IndexerBackend",
    "DeepseekV4IndexerCache",
    "DeepseekV4SWACache",
    "DeepseekV4SparseMLABackend",
    "build_deepseek_v4_rope",
    "deepseek_v4",
    "dequantize_and_gather_k_cache",
    "dsv4_swa_replay_enabled",
    "needs_mtp_hidden_buffer",
    "sp_all_gather",
    "sp_padding_mask",
    "sp_shard",
]


def replaying_model_state() -> type:
    """The runner's state that replays a window. It imports all of V4.1, so ask only if needed."""
    from vllm_dsv4_rocm.compat.vllm_overlap import ModelState

    return ModelState
