"""vLLM's indexer for MXFP4 keys. It imports only on ROCm, so it stands apart from `vllm_names`."""

from vllm.models.deepseek_v4.amd.rocm import DeepseekV4RocmMxfp4Indexer

__all__ = ["DeepseekV4RocmMxfp4Indexer"]
