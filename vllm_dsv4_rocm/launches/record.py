"""Record what a deployment's layers launch, before any of them has weights."""

import torch
from vllm.config import VllmConfig

from dsv4_kernels.device import Target
from dsv4_kernels.recording import Launch, Recorder
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.launches.skeleton import Skeleton
from vllm_dsv4_rocm.runtime import Choice, Runtime
from vllm_dsv4_rocm.streams import Streams

_META = torch.device("meta")
_SMALL_CACHE, _LARGE_CACHE = 1 << 30, 1 << 32
_FEW_TOKENS = 5


def batches(most: int) -> list[int]:
    """Each tile and each number of splits serves a range that holds one of these sizes.

    The first launch of a binary becomes its self-check, so the very smallest come last.
    """
    sizes = {min(2**shift + more, most) for shift in range(most.bit_length()) for more in (0, 1)}
    return sorted(sizes | {most}, key=lambda size: (size < _FEW_TOKENS, size))


@torch.inference_mode()
def record(
    config: VllmConfig, spec: ModelSpec, flags: settings.Settings, target: Target, memory: int
) -> tuple[Launch, ...]:
    """A launch for each Triton binary that the target and its draft can reach on this rank.

    `memory` is the GPU's, in bytes. AMD GPUs run other binaries on a cache of over 2 GiB, and
    vLLM sizes the cache only later, so both kinds are listed wherever both can occur.
    """
    recorder = Recorder(target)
    choices = dict.fromkeys(flags.backends, Choice("triton", "a recording"))
    runtime = Runtime(flags, _META, target, choices, recorder.ops, Streams(_META, False))
    skeleton = Skeleton(config, spec, runtime)
    has_both = target.name.startswith("gfx") and memory > 2 << 30
    for cache_bytes in [_SMALL_CACHE] + [_LARGE_CACHE] * has_both:
        skeleton.bind_caches(cache_bytes)
        for tokens in batches(config.scheduler_config.max_num_batched_tokens):
            recorder.batch = tokens
            for rehearsal in skeleton.rehearsals:
                rehearsal.play(tokens)
    return tuple(recorder.launches)
