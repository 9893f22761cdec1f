"""vLLM's CPU platform, without the compiled CPU extension that its GPU wheel lacks."""

import ctypes
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_dsv4_rocm.cpu import KEEP_ASYNC_SCHEDULING

if TYPE_CHECKING:  # vLLM resolves its platform while it is importing this.
    from vllm.config import VllmConfig

_CACHE_BYTES = 1 << 30


class InterpretedPlatform(CpuPlatform):
    # Inductor would need a C++ compiler, for a few small functions such as the embedding's mask.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        parallel = config.parallel_config
        scheduler = config.scheduler_config
        cache = config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_dsv4_rocm.cpu.worker.InterpretedWorker"
        # The base class takes these away for the sake of compiled kernels that we do not use.
        kept = [
            (owner, name, getattr(owner, name))
            for owner, name in (
                (scheduler, "enable_chunked_prefill"),
                (scheduler, "max_num_batched_tokens"),
                (cache, "enable_prefix_caching"),
                (cache, "block_size"),
                (parallel, "distributed_executor_backend"),
            )
        ]
        extra = config.additional_config
        # Without async scheduling, vLLM's runner dies at the first draft after a pipeline.
        is_needed = parallel.pipeline_parallel_size > 1 and config.speculative_config is not None
        if is_needed or (isinstance(extra, dict) and extra.get(KEEP_ASYNC_SCHEDULING)):
            kept.append((scheduler, "async_scheduling", scheduler.async_scheduling))
        super().check_and_update_config(config)
        for owner, name, value in kept:
            setattr(owner, name, value)
        config.compilation_config.custom_ops[:] = ["none"]
        config.kernel_config.enable_jit_warmup = False
        if cache.kv_cache_memory_bytes is None:
            # vLLM's default is most of the machine's memory, once for each worker.
            cache.kv_cache_memory_bytes = _CACHE_BYTES

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_dsv4_rocm.cpu.communicator.GlooCommunicator"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm.triton_utils.dispatcher import register_kernels

        super().register_triton_kernel_overrides()
        register_kernels({"vllm.v1.worker.utils._zero_kv_blocks_kernel": _zero_blocks})


def _zero_blocks(
    seg_addrs_ptr: torch.Tensor,
    seg_block_strides_ptr: torch.Tensor,
    seg_page_sizes_ptr: torch.Tensor,
    block_ids_ptr: torch.Tensor,
    BLOCK_SIZE: Any,
) -> None:
    """Interpreted, vLLM's kernel takes two thirds of a run. Its sizes count 4-byte words."""
    segments = torch.stack((seg_addrs_ptr.long(), seg_block_strides_ptr, seg_page_sizes_ptr), 1)
    for address, stride, size in segments.tolist():
        for block in block_ids_ptr.tolist():
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)
