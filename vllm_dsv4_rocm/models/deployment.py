"""What a model checks about the engine's settings before it builds a layer."""

import os
import time
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from dsv4_kernels.device import Target, detect
from dsv4_kernels.recording import Launch
from vllm_dsv4_rocm import backends, compat, limits, ranks, settings
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, parse
from vllm_dsv4_rocm.expert_parallel import mori, preflight
from vllm_dsv4_rocm.launches.record import record
from vllm_dsv4_rocm.layers.caches import WindowCache
from vllm_dsv4_rocm.models import aiter_layers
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


def _gpu() -> Any:
    return torch.cuda.get_device_properties(torch.cuda.current_device())


def _check_expert_parallel(config: VllmConfig, spec: ModelSpec, target: Target) -> None:
    parallel = config.parallel_config
    units = memory = None
    if not target.interpreted:
        units, memory = _gpu().multi_processor_count, _gpu().total_memory
    plan = preflight.Deployment(
        spec, parallel.all2all_backend, parallel.enable_expert_parallel,
        parallel.data_parallel_size, parallel.tensor_parallel_size,
        config.scheduler_config.max_num_batched_tokens, target.name, units, memory,
        config.kernel_config.monokernel, config.kernel_config.moe_backend,
    )  # fmt: skip
    preflight.check(plan, os.environ)
    preflight.check_library(plan.backend)
    mori.check(config, spec)


def _keep_high_throughput_out_of_graphs(config: VllmConfig) -> None:
    """Its dispatch waits for the host. vLLM sees to this only with torch.compile switched on."""
    graphs = config.compilation_config
    uses_it = config.parallel_config.all2all_backend == preflight.HIGH_THROUGHPUT
    if uses_it and graphs.cudagraph_mode != CUDAGraphMode.NONE:
        compat.logger().info_once("High-throughput DeepEP cannot be captured, so graphs are off.")
        graphs.cudagraph_mode, graphs.max_cudagraph_capture_size = CUDAGraphMode.NONE, 0
        graphs.cudagraph_capture_sizes = []


def _hardware() -> tuple[torch.device, Target]:
    """Where this worker's tensors live, and the GPU that its kernels are built for."""
    cpu = torch.device("cpu")
    if not current_platform.is_cuda_alike():
        return cpu, detect(cpu)
    gpu = torch.device("cuda", torch.cuda.current_device())
    # A platform that emulates its GPU keeps tensors in host memory.
    return gpu if current_platform.device_type == "cuda" else cpu, detect(gpu)


def _new_runtime(config: VllmConfig, spec: ModelSpec) -> Runtime:
    flags, (device, target) = settings.load(), _hardware()
    _check_expert_parallel(config, spec, target)
    _keep_high_throughput_out_of_graphs(config)
    ranks.require_same_flags(flags)
    started = time.monotonic()
    # vLLM builds models under other defaults.
    with set_default_torch_dtype(torch.float32), torch.device("cpu"):
        launches: tuple[Launch, ...] = ()
        if backends.compiles(target):
            launches = record(config, spec, flags, target, _gpu().total_memory)
        runtime = backends.build(flags, device, target, launches, ranks.any_problem)
        runtime = aiter_layers.settle(config, spec, runtime, ranks.any_problem)
    # The checks' memory would otherwise be cut up for weights.
    torch.cuda.empty_cache()
    seconds = time.monotonic() - started
    rows = [("op", "backend", "reason"), *runtime.rows()]
    table = "\n".join(f"  {op:<12}{backend:<22}{reason}" for op, backend, reason in rows)
    compat.logger().info_once("vllm-dsv4-rocm on %s:\n%s", target.name, table)
    compat.logger().info_once("Choosing and checking these took %.1f s.", seconds)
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
    keys = runtime.index_keys
    config.attention_config.indexer_kv_dtype = keys.backend if keys else "fp8"
    return spec, runtime
