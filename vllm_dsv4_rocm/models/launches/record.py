"""Record what a deployment's layers launch, before any of them has weights."""

from collections.abc import Hashable, Iterable, Iterator

import torch
from vllm.config import VllmConfig

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm.models.launches.recorder import Call, Recorder
from vllm_dsv4_rocm.models.launches.skeleton import Skeleton
from vllm_dsv4_rocm.models.layers import even_scales
from vllm_dsv4_rocm.runtime.state import Runtime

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


def cache_sizes(gpu: Gpu, memory: int) -> tuple[int, ...]:
    """`memory` is the GPU's, in bytes. AMD GPUs run other binaries on a cache of over 2 GiB."""
    return (_SMALL_CACHE, _LARGE_CACHE) if gpu.is_amd and memory > 2 << 30 else (_SMALL_CACHE,)


def _with_news(calls: Iterable[Call]) -> Iterator[Launch]:
    """The first call for each binary."""
    known: set[Hashable] = set()
    for call in calls:
        binaries = frozenset(kernel.binary() for kernel in call.kernels)
        # BLAS and AITER choose their kernels by a weight's shape, where Triton may see no change.
        shapes = tuple(arg.values.shape for arg in call.args if isinstance(arg, Weight))
        traits = {*binaries, (call.op, shapes, frozenset(binary.kernel for binary in binaries))}
        if not traits <= known:
            known |= traits
            yield call.launch(binaries)


@torch.inference_mode()
def record(config: VllmConfig, runtime: Runtime, memory: int) -> tuple[Launch, ...]:
    """A launch for each Triton binary that the model and its draft can reach on this rank.

    vLLM sizes the cache only later, so the binaries of every one of `cache_sizes` are listed.
    """
    recorder = Recorder(runtime.gpu)
    skeleton = Skeleton(config, runtime, recorder.ops)
    sizes = batches(config.scheduler_config.max_num_batched_tokens)

    def run(sizes: Iterable[int]) -> None:
        for num_tokens in sizes:
            recorder.batch = num_tokens
            for dummy_run in skeleton.dummy_runs:
                dummy_run.run(num_tokens)

    for cache_bytes in cache_sizes(runtime.gpu, memory):
        skeleton.bind_caches(cache_bytes)
        run(sizes)
    # The weights, or a later update of them, may keep a layer from FP8 activations.
    for dummy_run in skeleton.dummy_runs:
        even_scales.assume(dummy_run.model, False)
    ranks = config.parallel_config.data_parallel_size
    run(size for size in sizes if runtime.uses_fp8(size * ranks))
    return tuple(_with_news(recorder.calls.values()))
