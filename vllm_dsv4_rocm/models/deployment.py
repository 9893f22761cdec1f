"""What a model checks about the engine's settings before it builds a layer."""

import torch
from vllm.config import VllmConfig

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, parse
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.layers.caches import CACHE_DTYPE

BLOCK_SIZE = 256


def _refusals(config: VllmConfig) -> dict[str, bool]:
    cache, parallel = config.cache_config, config.parallel_config
    dtype = config.model_config.dtype
    return {
        f"V4's caches need --block-size {BLOCK_SIZE}, not {cache.block_size}.": (
            cache.user_specified_block_size and cache.block_size != BLOCK_SIZE
        ),
        f"V4's caches need --kv-cache-dtype fp8, not {cache.cache_dtype}.": (
            cache.cache_dtype not in ("auto", "fp8", CACHE_DTYPE)
        ),
        f"V4's kernels need --dtype bfloat16, not {dtype}.": dtype != torch.bfloat16,
        "The plugin does not support EPLB. Drop --enable-eplb.": parallel.enable_eplb,
        "The plugin does not support dual-batch overlap. Drop --enable-dbo and --ubatch-size.": (
            parallel.use_ubatching
        ),
        "The plugin does not support context parallelism. Drop "
        "--decode-context-parallel-size and --prefill-context-parallel-size.": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
        "The plugin places experts linearly. Drop --expert-placement-strategy.": (
            parallel.expert_placement_strategy != "linear"
        ),
    }


def admit(config: VllmConfig) -> ModelSpec:
    """Refuse what cannot work, settle the cache format, and describe the model."""
    spec = parse(config.model_config.hf_config.to_dict())
    spec.check_tensor_parallel(config.parallel_config.tensor_parallel_size)
    for message, applies in _refusals(config).items():
        if applies:
            raise SetupError(message)
    # vLLM's cache modules read these.
    config.cache_config.cache_dtype = CACHE_DTYPE
    config.cache_config.block_size = BLOCK_SIZE
    return spec
