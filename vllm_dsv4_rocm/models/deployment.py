"""What a model checks about the engine's settings before it builds a layer."""

import os

import torch
from vllm.config import VllmConfig

from vllm_dsv4_rocm import backends, limits
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, parse
from vllm_dsv4_rocm.expert_parallel import preflight


def _options(config: VllmConfig) -> limits.Options:
    cache, parallel = config.cache_config, config.parallel_config
    contexts = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return limits.Options(
        block_size=cache.block_size if cache.user_specified_block_size else limits.BLOCK_SIZE,
        cache_dtype=cache.cache_dtype,
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        eplb=parallel.enable_eplb,
        dual_batch=parallel.use_ubatching,
        context_parallel=contexts > 1,
        placement=parallel.expert_placement_strategy,
    )


def _check_expert_parallel(config: VllmConfig, spec: ModelSpec) -> None:
    parallel, runtime = config.parallel_config, backends.runtime()
    units = memory = None
    if runtime.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(runtime.device)
        units, memory = gpu.multi_processor_count, gpu.total_memory
    plan = preflight.Deployment(
        spec, parallel.all2all_backend, parallel.enable_expert_parallel,
        parallel.data_parallel_size, parallel.tensor_parallel_size,
        config.scheduler_config.max_num_batched_tokens, runtime.target.name, units, memory,
        config.kernel_config.monokernel, config.kernel_config.moe_backend,
    )  # fmt: skip
    preflight.check(plan, os.environ)
    preflight.check_library(plan.backend)


def admit(config: VllmConfig) -> ModelSpec:
    """Refuse what cannot work, settle the cache format, and describe the model."""
    spec = parse(config.model_config.hf_config.to_dict())
    spec.check_tensor_parallel(config.parallel_config.tensor_parallel_size)
    limits.check(_options(config))
    _check_expert_parallel(config, spec)
    # vLLM's cache modules read these.
    config.cache_config.cache_dtype = limits.CACHE_DTYPE
    config.cache_config.block_size = limits.BLOCK_SIZE
    # vLLM asks for MXFP4 index keys on gfx950 with AITER. No other backend reads them.
    with_aiter = backends.runtime().choices["indexer"].backend == "aiter"
    if not (with_aiter and config.attention_config.indexer_kv_dtype == "mxfp4"):
        config.attention_config.indexer_kv_dtype = "fp8"
    return spec
