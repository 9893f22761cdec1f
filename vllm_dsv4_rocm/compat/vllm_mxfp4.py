"""vLLM's indexer for MXFP4 keys. It imports only on ROCm, so it stands apart from `vllm_names`."""

from vllm.models.deepseek_v4.amd.rocm import (
    DeepseekV4RocmMxfp4Indexer,
    DeepseekV4RocmMxfp4IndexerCache,
)
from vllm.v1.attention.backends.mla.rocm_paged_mxfp4_indexer import (
    DeepseekV4RocmMxfp4IndexerBackend,
    RocmMxfp4IndexerMetadataBuilder,
)

__all__ = [
    "DeepseekV4RocmMxfp4Indexer",
    "DeepseekV4RocmMxfp4IndexerBackend",
    "DeepseekV4RocmMxfp4IndexerCache",
    "RocmMxfp4IndexerMetadataBuilder",
]
