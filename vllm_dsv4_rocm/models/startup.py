"""What a model does before it builds a layer: check the deployment, and choose the backends."""

import functools
import os
import time
from dataclasses import replace

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.torch_utils import set_default_torch_dtype

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.checkpoint import generations, speculation
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import triton_interpreter, vllm_hooks
from vllm_dsv4_rocm.deployment import deepep, features, host_memory, replay, rules, transport
from vllm_dsv4_rocm.models.launches.record import record
from vllm_dsv4_rocm.models.layers.aiter.selection import choose_layer_swaps
from vllm_dsv4_rocm.models.layers.caches import WindowCache
from vllm_dsv4_rocm.runtime import deployed, metrics, ranks, selection, sharing
from vllm_dsv4_rocm.runtime.collectives import Collectives
from vllm_dsv4_rocm.runtime.state import Choice, Runtime


def _hardware() -> tuple[torch.device, Gpu]:
    """Where this worker's tensors live, and the GPU that its kernels are built for."""
    cpu = torch.device("cpu")
    if not current_platform.is_cuda_alike():
        return cpu, detect(cpu)
    device = torch.device("cuda", torch.cuda.current_device())
    # A platform that emulates its GPU keeps tensors in host memory.
    return device if current_platform.device_type == "cuda" else cpu, detect(device)


def _memory_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def _check_expert_parallel(config: VllmConfig, gpu: Gpu) -> None:
    """Every rank must call it."""
    if gpu.interpreted:
        transport.check_engine(config, gpu.name, None, None)
    else:
        transport.check_engine(config, gpu.name, gpu.compute_units, _memory_bytes())


def _keep_high_throughput_out_of_graphs(config: VllmConfig) -> None:
    uses_it = config.parallel_config.all2all_backend == deepep.HIGH_THROUGHPUT
    if uses_it and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
        compat.logger().info_once("High-throughput DeepEP cannot be captured, so graphs are off.")
        vllm_hooks.turn_graphs_off(config)


def _check_config_file(config: VllmConfig, spec: ModelSpec) -> None:
    """vLLM's own copy already has transformers' defaults."""
    model = config.model_config
    stored = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    if stored is not None and not callable(model.hf_overrides):
        generations.GENERATIONS[spec.model_type].check_stated(stored | model.hf_overrides)


def _approximations(config: VllmConfig, spec: ModelSpec) -> dict[str, Choice]:
    found = {"replay": Choice(*replay.choose(config, spec))} if spec.has_bounded_replay else {}
    if reusing := sum(layer.stores_indexer and not layer.has_indexer for layer in spec.layers):
        found["index cache"] = Choice(f"{reusing} layers", "approximate; the config asks for it")
    return found


def _report(runtime: Runtime) -> None:
    backends = [
        (family, backend)
        for family, choice in runtime.choices.items()
        for backend in (choice.by_size.values() if choice.by_size else [choice.backend])
    ]
    is_tuned = runtime.tiles is not None and runtime.tiles.backend == "tuned"
    metrics.report_choices(backends, selection.results(runtime), is_tuned)


def _new_runtime(config: VllmConfig, spec: ModelSpec) -> Runtime:
    _check_config_file(config, spec)
    host_memory.check(config, spec)
    flags, (device, gpu) = settings.load(), _hardware()
    if gpu.interpreted:
        triton_interpreter.patch()
    if features.dispatches(config):
        _check_expert_parallel(config, gpu)
        _keep_high_throughput_out_of_graphs(config)
    ranks.require_same_flags(flags)
    started, collectives = time.monotonic(), Collectives(sharing.for_engine(config, flags))

    def launches(runtime: Runtime) -> tuple[Launch, ...]:
        if not selection.runs_binaries(gpu):
            return ()
        return record(config, replace(runtime, collectives=collectives), _memory_bytes())

    check_layers = functools.partial(choose_layer_swaps, config, spec, ranks.any_problem)
    # vLLM builds models under other defaults.
    with set_default_torch_dtype(torch.float32), torch.device("cpu"):
        runtime = deployed.build_deployed_runtime(
            flags, device, gpu, launches, ranks.any_problem, check_layers
        )
    runtime = replace(
        runtime, collectives=collectives, approximations=_approximations(config, spec)
    )
    # The checks' memory would otherwise be cut up for weights.
    torch.cuda.empty_cache()
    rows = [("op", "backend", "reason"), *runtime.rows()]
    table = "\n".join(f"  {op:<12}{backend:<22}{reason}" for op, backend, reason in rows)
    compat.logger().info_once("vllm-dsv4-rocm on %s:\n%s", gpu.name, table)
    compat.logger().info_once(
        "Choosing and checking these took %.1f s.", time.monotonic() - started
    )
    _report(runtime)
    return runtime


def _targets_runtime(config: VllmConfig) -> Runtime | None:
    """A draft shares the runtime of its target, whose layers vLLM has built by then."""
    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, WindowCache):
            return layer.runtime
    return None


def _name_options_without_effect(config: VllmConfig, chosen: features.Chosen) -> None:
    if names := features.without_effect(config, chosen, os.environ):
        compat.logger().warning_once("No effect on vllm-dsv4-rocm's model: %s.", "; ".join(names))


def configure_draft(config: VllmConfig) -> tuple[ModelSpec, Runtime]:
    """`configure_engine`, for a draft, whose layers are split over all of its target's ranks.

    vLLM writes `draft_tensor_parallel_size` into a DSpark draft's config and nowhere else.
    """
    config.parallel_config.tensor_parallel_size = get_tensor_model_parallel_world_size()
    return configure_engine(config)


def configure_engine(config: VllmConfig) -> tuple[ModelSpec, Runtime]:
    """Refuse what cannot work, choose the backends, and write the cache formats into `config`."""
    spec = speculation.engine_spec(config)
    spec.check_tensor_parallel(config.parallel_config.tensor_parallel_size)
    cache_dtype = config.cache_config.cache_dtype
    # vLLM's cache modules read these two and `indexer_kv_dtype`, as they do for its own class.
    config.cache_config.cache_dtype = rules.CACHE_DTYPE
    config.cache_config.block_size = spec.block_size
    runtime = _targets_runtime(config) or _new_runtime(config, spec)
    chosen = features.Chosen(
        backends={family: choice.backend for family, choice in runtime.choices.items()},
        index_keys=runtime.index_format,
        has_streams=not runtime.gpu.interpreted,
        requested_cache_dtype=cache_dtype,
    )
    if _targets_runtime(config) is None:
        _name_options_without_effect(config, chosen)
    config.attention_config.indexer_kv_dtype = runtime.index_format
    return spec, runtime
