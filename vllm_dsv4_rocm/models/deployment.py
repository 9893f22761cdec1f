"""What a model checks about the engine's settings before it builds a layer."""

import os

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from dsv4_kernels.device import Target, detect
from vllm_dsv4_rocm import backends, compat, limits, settings
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, parse
from vllm_dsv4_rocm.expert_parallel import preflight
from vllm_dsv4_rocm.layers.caches import WindowCache
from vllm_dsv4_rocm.runtime import Runtime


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


def _check_expert_parallel(config: VllmConfig, spec: ModelSpec, target: Target) -> None:
    parallel = config.parallel_config
    units = memory = None
    if not target.interpreted:
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        units, memory = gpu.multi_processor_count, gpu.total_memory
    plan = preflight.Deployment(
        spec, parallel.all2all_backend, parallel.enable_expert_parallel,
        parallel.data_parallel_size, parallel.tensor_parallel_size,
        config.scheduler_config.max_num_batched_tokens, target.name, units, memory,
        config.kernel_config.monokernel, config.kernel_config.moe_backend,
    )  # fmt: skip
    preflight.check(plan, os.environ)
    preflight.check_library(plan.backend)


def _hardware() -> tuple[torch.device, Target]:
    """Where this worker's tensors live, and the GPU that its kernels are built for."""
    cpu = torch.device("cpu")
    if not current_platform.is_cuda_alike():
        return cpu, detect(cpu)
    gpu = torch.device("cuda", torch.cuda.current_device())
    # A platform that emulates its GPU keeps tensors in host memory.
    return gpu if current_platform.device_type == "cuda" else cpu, detect(gpu)


def _new_runtime(config: VllmConfig, spec: ModelSpec) -> Runtime:
    device, target = _hardware()
    _check_expert_parallel(config, spec, target)
    # vLLM builds models under other defaults.
    with set_default_torch_dtype(torch.float32), torch.device("cpu"):
        runtime = backends.build(settings.load(), device, target)
    rows = [("op", "backend", "reason"), *runtime.rows()]
    table = "\n".join(f"  {op:<12}{backend:<22}{reason}" for op, backend, reason in rows)
    compat.logger().info_once("vllm-dsv4-rocm on %s:\n%s", target.name, table)
    return runtime


def _runtime(config: VllmConfig, spec: ModelSpec) -> Runtime:
    """A draft shares the runtime of its target, whose layers vLLM has built by then."""
    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, WindowCache):
            return layer.runtime
    return _new_runtime(config, spec)


def admit(config: VllmConfig) -> tuple[ModelSpec, Runtime]:
    """Refuse what cannot work, settle the cache format, and choose the backends."""
    spec = parse(config.model_config.hf_config.to_dict())
    spec.check_tensor_parallel(config.parallel_config.tensor_parallel_size)
    limits.check(_options(config))
    # vLLM's cache modules read these.
    config.cache_config.cache_dtype = limits.CACHE_DTYPE
    config.cache_config.block_size = limits.BLOCK_SIZE
    runtime = _runtime(config, spec)
    # vLLM asks for MXFP4 index keys on gfx950 with AITER. No other backend reads them.
    with_aiter = runtime.choices["indexer"].backend == "aiter"
    if not (with_aiter and config.attention_config.indexer_kv_dtype == "mxfp4"):
        config.attention_config.indexer_kv_dtype = "fp8"
    return spec, runtime
