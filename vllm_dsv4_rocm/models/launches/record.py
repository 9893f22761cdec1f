"""Record what a deployment's layers launch, before any of them has weights."""

import torch
from vllm.config import VllmConfig

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import Ops
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.launches.recorder import Recorder
from vllm_dsv4_rocm.models.launches.skeleton import Skeleton
from vllm_dsv4_rocm.models.layers import even_scales
from vllm_dsv4_rocm.runtime.state import Choice, Runtime
from vllm_dsv4_rocm.runtime.streams import Streams

_META = torch.device("meta")
_SMALL_CACHE, _LARGE_CACHE = 1 << 30, 1 << 32
_FEW_TOKENS = 5


def batches(max_tokens: int) -> list[int]:
    """Each tile and each number of splits serves a range that holds one of these sizes.

    The first launch of a binary becomes its self-check, so the very smallest come last.
    """
    sizes = {
        min(2**shift + more, max_tokens)
        for shift in range(max_tokens.bit_length())
        for more in (0, 1)
    }
    return sorted(sizes | {max_tokens}, key=lambda size: (size < _FEW_TOKENS, size))


def skeleton_on(
    ops: Ops, config: VllmConfig, spec: ModelSpec, flags: settings.Settings, gpu: Gpu
) -> Skeleton:
    choices = dict.fromkeys(flags.backends, Choice("triton", "a recording"))
    return Skeleton(config, spec, Runtime(flags, _META, gpu, choices, ops, Streams(_META, False)))


def cache_sizes(gpu: Gpu, memory: int) -> tuple[int, ...]:
    """`memory` is the GPU's, in bytes. AMD GPUs run other binaries on a cache of over 2 GiB."""
    return (_SMALL_CACHE, _LARGE_CACHE) if gpu.is_amd and memory > 2 << 30 else (_SMALL_CACHE,)


@torch.inference_mode()
def record(
    config: VllmConfig, spec: ModelSpec, flags: settings.Settings, gpu: Gpu, memory: int
) -> tuple[Launch, ...]:
    """A launch for each Triton binary that the model and its draft can reach on this rank.

    vLLM sizes the cache only later, so the binaries of every one of `cache_sizes` are listed.
    """
    gpu = flags.tuned(gpu)
    recorder = Recorder(gpu)
    skeleton = skeleton_on(recorder.ops, config, spec, flags, gpu)
    sizes = batches(config.scheduler_config.max_num_batched_tokens)
    for cache_bytes in cache_sizes(gpu, memory):
        skeleton.bind_caches(cache_bytes)
        for num_tokens in sizes:
            recorder.batch = num_tokens
            for dummy_run in skeleton.dummy_runs:
                dummy_run.run(num_tokens)
    # The weights, or a later update of them, may keep a layer from FP8 activations.
    for dummy_run in skeleton.dummy_runs:
        even_scales.assume(dummy_run.module, False)
        for num_tokens in sizes:
            if dummy_run.runtime.uses_fp8(num_tokens * config.parallel_config.data_parallel_size):
                recorder.batch = num_tokens
                dummy_run.run(num_tokens)
    return tuple(recorder.launches)
